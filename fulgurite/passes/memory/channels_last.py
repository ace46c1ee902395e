"""Puts the channels last around the CPU's convolutions, whichever layout eager would use there.

In any other layout, a convolution reorders its operands and its result at each call. Kernels
take their layouts from these calls, so a whole network stays in the one order.
"""

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fulgurite.dialects.torch.library import Fact, facts_of
from fulgurite.ir import functions, layouts
from fulgurite.ir.layouts import Strides
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.op import Op
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value

# oneDNN has no doubles, and ATen's own convolutions do not all keep this layout.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# With fewer, a pooling's loop over the channels would not fill a vector.
_MIN_CHANNELS = 8


def calls_to_reorder(module: ModuleOp) -> list[Op]:
    """The convolutions, and with them the poolings and resamplings that could stand in between."""
    calls = [op for op in functions.bodies(module) if Fact.CHANNELS_LAST in facts_of(op.operator)]
    calls = [op for op in calls if _suits(op, ShapeEnv(module))]
    return calls if any(map(_is_convolution, calls)) else []


def _is_convolution(op: Op) -> bool:
    return Fact.CONVOLUTION in facts_of(op.operator)


def _suits(op: Op, shape_env: ShapeEnv) -> bool:
    x, tensors = Value(op.operands[0]), [y for y in op.values if y.is_tensor]
    if x.device.type != "cpu" or x.dtype not in _DTYPES or shape_env.is_empty(x.type):
        return False
    if not tensors or any(y.grad or shape_env.is_empty(y.type) for y in tensors):
        return False
    if _is_convolution(op):
        return x.ndim in (4, 5)
    return x.ndim == 4 and shape_env.hint(x.shape[1]) >= _MIN_CHANNELS


def reorder(op: Op, eager: dict[SSAValue, Strides]) -> None:
    """State the new strides. A weight and its gradient keep those that they have in `eager`."""
    rank, is_convolution = Value(op.operands[0]).ndim, _is_convolution(op)

    def strides_of(value: SSAValue, is_weight: bool) -> Strides | None:
        x = Value(value)
        if is_weight or not x.is_tensor or x.ndim != rank:
            return eager.get(value)
        return layouts.dense_strides(x.shape, layouts.channels_last(rank))

    weight = op.argument("weight").ssa if is_convolution else None
    operands = (strides_of(x, x is weight) for x in op.operands)
    op.attributes[layouts.STRIDES] = LiteralAttr.of(tuple(operands))
    results = (strides_of(y, is_convolution and y.index == 1) for y in op.results)
    op.attributes[layouts.RESULT_STRIDES] = LiteralAttr.of(tuple(results))
