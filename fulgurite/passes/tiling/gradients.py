"""Finds the gradients whose strides follow from those of a matmul that may become a sink."""

from collections.abc import Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fulgurite.dialects import prim
from fulgurite.ir import functions
from fulgurite.ir.op import Op
from fulgurite.ir.value import Value
from fulgurite.passes.tiling import attention
from fulgurite.passes.tiling.finding import product_of


def near_sinks(backward: FuncOp, sources: Sequence[Op]) -> list[SSAValue]:
    """A model's gradients come from its layers' matmuls, which have no batch, and are not."""
    least_rank, near = min(op.values[0].ndim for op in sources), set[SSAValue]()
    for op in functions.body(backward):
        is_matmul = product_of(op) is not None and op.values[0].ndim >= min(least_rank, 3)
        follows = prim.kind_of(op) is not None and not near.isdisjoint(op.operands)
        if is_matmul or follows or attention.is_kernel(op):
            near.update(op.results)
    returned = dict.fromkeys(functions.returned(backward))
    return [x for x in returned if x in near and sum(size != 1 for size in Value(x).shape) > 1]
