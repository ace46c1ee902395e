"""Finds the ops that PyTorch expands an attention to when none of its kernels takes the mask."""

from typing import Any, NamedTuple

from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import functions
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value

# These keep the elements and their order, wherever they keep their number.
_RESHAPES = (aten("view"), aten("expand"), aten("clone"))
LAST_OPS = (aten("view"), aten("_to_copy"))
_AFTER_SOFTMAX = (*_RESHAPES, *LAST_OPS, aten("bmm"), aten("native_dropout"))
_MAX_STEPS = 16


class Attention(NamedTuple):
    q: Value
    k: Value
    v: Value
    mask: Value
    dropout_p: float
    scale: float
    # From the softmax to the result. Each is the only user of the one before.
    ops: list[Op]


class _NoMatch(Exception):
    pass


def attention_ending_in(last: Op) -> Attention | None:
    """It has a `_safe_softmax`, which nothing but that expansion emits."""
    op: Op | None = last
    for _ in range(_MAX_STEPS):
        if op is None or op.operator not in _AFTER_SOFTMAX:
            break
        op = producer(op.operands[0])
    try:
        found = _match(op) if op and op.operator is aten("_safe_softmax") else None
    except _NoMatch:
        return None
    return found if found and found.ops[-1] is last else None


def _match(softmax: Op) -> Attention:
    scores, mask, alpha = _arguments(softmax.arguments[0], "add.Tensor")
    scaled_q, scaled_k = _arguments(_unshaped(scores), "bmm")
    q, q_scale = _arguments(_unshaped(scaled_q), "mul.Scalar")
    transposed_k, k_scale = _arguments(_unshaped(scaled_k), "mul.Scalar")
    k, *swapped = _arguments(transposed_k, "transpose.int")
    ops, dropout_p = [softmax, _user(softmax)], 0.0
    if ops[-1].operator is aten("native_dropout") and ops[-1].results[1].first_use is None:
        dropout_p = ops[-1].arguments[1]
        ops.append(_user(ops[-1]))
    while ops[-1].operator in _RESHAPES:
        ops.append(_user(ops[-1]))
    _require(ops[-1].operator is aten("bmm"))
    v = _unshaped(ops[-1].arguments[1], rank=4)
    ops.append(_user(ops[-1]))
    _require(ops[-1].operator is aten("view"))
    # The expansion computes in f32. The mask is left in the dtype that the caller's tensors had.
    if mask.dtype != q.dtype:
        q, k, v = (_arguments(x, "_to_copy")[0] for x in (q, k, v))
        ops.append(_user(ops[-1]))
        _require(ops[-1].operator is aten("_to_copy"))
    numbers = (q_scale, k_scale, dropout_p)
    _require(alpha == 1 and swapped == [-2, -1] and all(isinstance(x, float) for x in numbers))
    _require(all(x.dtype == mask.dtype for x in (q, k, v)))
    _require(q.ndim == k.ndim == v.ndim == 4 and q.shape[:2] == k.shape[:2] == v.shape[:2])
    _require(softmax.values[0].shape == (*q.shape[:3], k.shape[2]))
    return Attention(q, k, v, mask, dropout_p, q_scale * k_scale, ops)


def _require(holds: bool) -> None:
    if not holds:
        raise _NoMatch


def _arguments(value: Value, name: str) -> Any:
    if (op := producer(value)) is None or op.operator is not aten(name):
        raise _NoMatch
    return op.arguments


def _user(op: Op) -> Op:
    users = list(functions.users(op.results[0]))
    if len(users) != 1 or not isinstance(users[0], Op):
        raise _NoMatch
    return users[0]


def _unshaped(x: Value, rank: int | None = None) -> Value:
    """Before any reshapes, or before the last ones that lead from a tensor of `rank`."""
    while (op := producer(x)) and op.operator in _RESHAPES and op.arguments[0].numel == x.numel:
        if x.ndim == rank and op.arguments[0].shape != x.shape:
            break
        x = op.arguments[0]
    return x
