"""Which ATen ops are meant to stay calls, and which of them care about layout."""

import math

from fulgurite.dialects.torch.aten import Aten
from fulgurite.dialects.torch.head_loss import linear_cross_entropy
from fulgurite.ir.op import Effect, Op
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value

_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "linear")
_OTHER_CALLS = ("embedding_dense_backward", "cumsum", "sort", "topk")
_LAYOUT_FREE = (
    *_MATMULS,
    *("_to_copy", "clone", "copy_", "cat", "embedding", "sum", "mean", "amax", "amin"),
    *("slice_backward", "select_backward", "slice_scatter", "select_scatter", "constant_pad_nd"),
    *("zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full"),
)


def _packet(operator: Aten) -> str | None:
    overload = operator.overload
    return overload.overloadpacket.__name__ if overload.namespace == "aten" else None


def is_custom(op: Op) -> bool:
    return isinstance(op.operator, Aten) and _packet(op.operator) is None


def is_costly(operator: Aten) -> bool:
    """Whether the op does far more than read its operands once."""
    name = _packet(operator) or ""
    return name in _MATMULS or "convolution" in name or "_attention" in name


def operations_in(op: Op, shape_env: ShapeEnv) -> int:
    """The multiplications and additions of a costly op, at the example sizes. Otherwise 0."""
    if op.operator is linear_cross_entropy:
        x, weight = op.arguments[:2]
        return 2 * len(op.results) * shape_env.hint(x.shape[0] * weight.numel)
    if not isinstance(op.operator, Aten) or not is_costly(op.operator):
        return 0
    name = _packet(op.operator) or ""
    out = shape_env.hint(next(y.numel for y in op.values if y.is_tensor))
    shapes = [[shape_env.hint(n) for n in x.shape] for x in map(Value, op.operands) if x.is_tensor]
    if "_attention" in name:
        return 4 * out * shapes[1][-2]
    if "convolution" in name:
        return 2 * out * math.prod(shapes[1][1:])
    first_factor = shapes[1 if "add" in name else 0]
    return 2 * out * first_factor[-1]


def is_library_call(op: Op) -> bool:
    """Whether a tuned library does this op better than a generated kernel would."""
    if not isinstance(op.operator, Aten) or (name := _packet(op.operator)) is None:
        return op.operator is linear_cross_entropy
    draws_seed = name == "randint" and op.values[0].shape == ()
    return (
        draws_seed
        or is_costly(op.operator)
        or name in _OTHER_CALLS
        or "_pool" in name
        or "upsample" in name
    )


def takes_any_layout(operator: Aten) -> bool:
    """Whether strides cannot affect the op's values.

    Many of ATen's inner ops trust their caller to have made an operand contiguous, and custom ops
    may do so too. So any op not known to be safe gets its operands in eager's layout.
    """
    pointwise = operator.is_pointwise and operator.effect is Effect.NONE
    return pointwise or operator.is_view or _packet(operator) in _LAYOUT_FREE
