"""The strides that the result of a `prim` op has, or would best have, given its operands'."""

from collections.abc import Mapping, Sequence

from xdsl.ir import Block, SSAValue

from fulgurite.dialects import prim
from fulgurite.ir import functions, layouts, sizes
from fulgurite.ir.interfaces import index_map
from fulgurite.ir.layouts import Strides
from fulgurite.ir.op import Op
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value


def natural_strides(op: Op, known: Mapping[SSAValue, Strides], shape_env: ShapeEnv) -> Strides:
    """A view's own strides. Any other op follows its operand that has the most elements."""
    shape = op.values[0].shape
    if op.operator.is_view:
        x, strides = Value(op.operands[0]), known[op.operands[0]]
        if (axes := index_map(op)) is not None:
            return axes.strides(strides, len(shape))
        viewed = layouts.reshaped_strides(x.shape, strides, shape)
        return layouts.dense_strides(shape) if viewed is None else viewed

    def elements(operand: SSAValue) -> int:
        pairs = zip(Value(operand).shape, known[operand], strict=True)
        return shape_env.hint(sizes.product(size for size, stride in pairs if stride != 0))

    alike = [x for x in op.operands if x in known and Value(x).ndim == len(shape)]
    if not alike or op.operator is prim.dot_general:
        return layouts.dense_strides(shape)
    leader = max(alike, key=elements)
    return layouts.dense_strides(
        shape, layouts.order_of(Value(leader).shape, known[leader], shape_env)
    )


def strides_inside(
    block: Block, stated: Sequence[Strides | None], shape_env: ShapeEnv
) -> dict[SSAValue, Strides]:
    """The natural strides of every tensor in a block of `prim` ops, given its arguments'."""
    known: dict[SSAValue, Strides] = {
        arg: layouts.dense_strides(arg.type.shape) if strides is None else strides
        for arg, strides in zip(block.args, stated, strict=True)
        if isinstance(arg.type, TensorType)
    }
    for op in functions.ops_of(block):
        if prim.kind_of(op) is not None:
            known[op.results[0]] = natural_strides(op, known, shape_env)
    return known
