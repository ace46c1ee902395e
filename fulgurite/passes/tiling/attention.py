"""Writes out PyTorch's own flash attention for the CPU, where skipping tiles makes ours quicker.

That kernel works on blocks of 512 keys, and skips one only if `is_causal` hides all of it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.dialects import prim
from fulgurite.dialects.prim.views import broadcast_to, reshape_to
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value
from fulgurite.passes.tiling.canonical import transposed
from fulgurite.passes.tiling.finding import MAX_DEPTH

_NAME = "_scaled_dot_product_flash_attention_for_cpu"
_FORWARD, _BACKWARD = aten(_NAME), aten(f"{_NAME}_backward")
_MIN_LENGTH = 256


def gains_by_tiles(op: Op, shape_env: ShapeEnv) -> bool:
    if op.operator not in (_FORWARD, _BACKWARD) or op.values[0].grad:
        return False
    q, k, scale, is_causal = map(op.argument, ("query", "key", "scale", "is_causal"))
    rows, columns, depth = map(shape_env.hint, (q.shape[-2], *k.shape[-2:]))
    is_long = min(rows, columns) >= max(_MIN_LENGTH, 2 * depth) and depth <= MAX_DEPTH
    # A causal kernel scales the hidden scores too, which shows unless the scale is positive.
    is_plain = scale is None or (not isinstance(scale, Value) and 0 < scale < math.inf)
    is_plain = is_plain and op.argument("dropout_p") == 0 and op.argument("attn_mask") is None
    v = op.argument("value")
    has_fixed_groups = k.shape[1] == q.shape[1] or {type(k.shape[1]), type(q.shape[1])} == {int}
    fits = has_fixed_groups and k.shape == v.shape and (q.shape[0], q.shape[3]) == k.shape[::3]
    fits = fits and q.dtype == torch.float32 and shape_env.hint(q.numel) > 0
    return is_long and is_plain and fits and is_causal is True


def write_out(op: Op) -> None:
    named = dict(zip(op.operator.positions, op.arguments, strict=True))
    q = named["query"]
    with Builder.before(op) as builder:
        k, v = (_for_each_head(named[name], q) for name in ("key", "value"))
        if (scale := named["scale"]) is None:
            builder.facts.equal(q.shape[-1], depth := builder.facts.hint(q.shape[-1]))
            scale = 1 / math.sqrt(depth)
        rows, columns = (prim.iota(x.shape[-2], q.device) for x in (q, k))
        is_seen = reshape_to(rows, (*rows.shape, 1)) >= columns
        scores = prim.where(is_seen, _matmul(q, transposed(k)) * scale, -math.inf)
        if op.operator is _FORWARD:
            results = _forward(scores, v)
        else:
            by_q, *others = _backward(scores, q, k, v, scale, named)
            results = by_q, *(_for_each_group(y, named["key"]) for y in others)
    functions.replace_op(op, [y.ssa for y in results])


def _forward(scores: Value, v: Value) -> Sequence[Value]:
    peak = prim.amax(scores, [3])
    weights = prim.exp(scores - peak)
    total, is_empty = prim.sum(weights, [3]), prim.eq(peak, -math.inf)
    logsumexp = reshape_to(prim.where(is_empty, 0, peak + prim.log(total)), scores.shape[:-1])
    return prim.where(is_empty, 0, _matmul(weights, v) * (1 / total)), logsumexp


def _backward(
    scores: Value, q: Value, k: Value, v: Value, scale: float, named: dict[str, Any]
) -> Sequence[Value]:
    grad, logsumexp = named["grad_out"], named["logsumexp"]
    shares = prim.exp(scores - reshape_to(logsumexp, (*logsumexp.shape, 1)))
    slopes = shares * (_matmul(grad, transposed(v)) - prim.sum(grad * named["out"], [3])) * scale
    return _matmul(slopes, k), _matmul(transposed(slopes), q), _matmul(transposed(shares), grad)


def _matmul(a: Value, b: Value) -> Value:
    return prim.dot_general(a, b, ((3,), (2,)), ((0, 1), (0, 1)))


def _grouped(x: Value, heads: Any) -> tuple[Any, ...]:
    return x.shape[0], x.shape[1], heads // x.shape[1], *x.shape[2:]


def _for_each_head(x: Value, q: Value) -> Value:
    if x.shape[1] == q.shape[1]:
        return x
    repeated = broadcast_to(reshape_to(x, _grouped(x, x.shape[1])), _grouped(x, q.shape[1]))
    return reshape_to(repeated, (*q.shape[:2], *x.shape[2:]))


def _for_each_group(y: Value, x: Value) -> Value:
    if y.shape[1] == x.shape[1]:
        return y
    return reshape_to(prim.sum(reshape_to(y, _grouped(x, y.shape[1])), [2]), x.shape)
