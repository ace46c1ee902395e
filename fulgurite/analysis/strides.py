"""The strides that the result of a `prim` op has, or would best have, given its operands'."""

from collections.abc import Mapping, Sequence

from xdsl.ir import Block, SSAValue

from fulgurite.dialects import prim
from fulgurite.ir import functions, layouts, sizes
from fulgurite.ir.layouts import Strides
from fulgurite.ir.op import Op
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value


def natural_strides(op: Op, known: Mapping[SSAValue, Strides], shape_env: ShapeEnv) -> Strides:
    """A view's own strides. Any other op follows its operand that has the most elements."""
    shape = op.values[0].shape
    if op.operator.is_view:
        x, *arguments = op.arguments
        strides = known[x.ssa]
        if op.operator is prim.permute:
            return tuple(strides[dim] for dim in arguments[0])
        if op.operator is prim.slice:
            dim, step = arguments[0], arguments[3]
            return (*strides[:dim], sizes.normalize(strides[dim] * step), *strides[dim + 1 :])
        if op.operator is prim.broadcast:
            kept = (0 if size == 1 else step for size, step in zip(x.shape, strides, strict=True))
            return (*[0] * (len(shape) - x.ndim), *kept)
        viewed = layouts.reshaped_strides(x.shape, strides, shape)
        return layouts.dense_strides(shape) if viewed is None else viewed

    def elements(operand: SSAValue) -> int:
        pairs = zip(Value(operand).shape, known[operand], strict=True)
        return shape_env.hint(sizes.product(size for size, stride in pairs if stride != 0))

    alike = [x for x in op.operands if x in known and Value(x).ndim == len(shape)]
    if not alike:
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
