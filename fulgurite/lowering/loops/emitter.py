"""Builds `loop` ops."""

from collections.abc import Sequence
from typing import Any

import torch
from xdsl.ir import Attribute, Block, Operation, SSAValue

from fulgurite.dialects import loop
from fulgurite.dialects.loop import INDEX, Affine, common_shape, dtype_of, shape_of, value_type
from fulgurite.dialects.low import LowOp, LowOperator
from fulgurite.dialects.prim.reductions import identity as identity
from fulgurite.ir.sizes import Size


class Emitter:
    """Inserts ops at the end of a block, or before an op."""

    def __init__(self, place: Block | Operation) -> None:
        self._place = place

    @staticmethod
    def after(op: Operation) -> "Emitter":
        assert op.parent is not None
        return Emitter(op.next_op or op.parent)

    @staticmethod
    def at_start(block: Block) -> "Emitter":
        return Emitter(block.first_op or block)

    def insert(self, op: LowOp) -> LowOp:
        """Moves it if it stands elsewhere."""
        if op.parent is not None:
            op.detach()
        if isinstance(self._place, Block):
            self._place.add_op(op)
        else:
            assert self._place.parent is not None
            self._place.parent.insert_op_before(op, self._place)
        return op

    def op(self, operator: LowOperator, *arguments: Any, **named: Any) -> LowOp:
        return self.insert(operator.build(*arguments, **named))

    def value(self, operator: LowOperator, *arguments: Any, type: Attribute) -> SSAValue:
        return self.op(operator, *arguments, types=(type,)).results[0]

    def constant(self, number: Any, dtype: torch.dtype, shape: tuple[int, ...] = ()) -> SSAValue:
        return self.value(loop.constant, number, type=value_type(dtype, shape))

    def cast(self, x: SSAValue, dtype: torch.dtype) -> SSAValue:
        if dtype_of(x) == dtype:
            return x
        return self.value(loop.cast, x, type=value_type(dtype, shape_of(x)))

    def apply(self, name: str, *operands: SSAValue, dtype: torch.dtype | None = None) -> SSAValue:
        """A pointwise op. Without `dtype`, the result has that of the last operand."""
        type = value_type(dtype or dtype_of(operands[-1]), common_shape(operands))
        return self.value(loop.pointwise(name), *operands, type=type)

    def reduce(self, x: SSAValue, reduction: str, dim: int | None = None) -> SSAValue:
        """A tile along `dim`, or to a number."""
        sides = (1 if axis == dim else side for axis, side in enumerate(shape_of(x)))
        type = value_type(dtype_of(x), () if dim is None else tuple(sides))
        return self.value(loop.reduce, x, reduction, dim, type=type)

    def dot(self, a: SSAValue, b: SSAValue, total: SSAValue) -> SSAValue:
        return self.value(loop.dot, a, b, total, type=total.type)

    def all_of(self, tests: Sequence[SSAValue]) -> SSAValue | None:
        mask = None
        for test in tests:
            mask = test if mask is None else self.apply("and", mask, test)
        return mask

    def index(self, index: Affine, dtype: torch.dtype | None = None) -> SSAValue:
        shape = common_shape(loop.indices.values_in(index))
        return self.value(loop.index, index, type=value_type(dtype, shape))

    def load(self, buffer: SSAValue, index: Affine, mask: SSAValue | None = None) -> SSAValue:
        shape = common_shape((*loop.indices.values_in(index), *([mask] if mask else ())))
        return self.value(loop.load, buffer, index, mask, type=value_type(dtype_of(buffer), shape))

    def alloc(self, count: Affine, dtype: torch.dtype, name: str = "tmp") -> SSAValue:
        return named(self.value(loop.alloc, count, type=loop.buffer_type(dtype)), name)

    def loop(
        self,
        operator: LowOperator,
        extent: Size,
        body: Block,
        given: Sequence[SSAValue] = (),
        **named: Any,
    ) -> LowOp:
        """A loop around `body`, which then yields `given`."""
        if given:
            body.add_op(loop.yield_.build(given))
        return self.op(operator, extent, types=[x.type for x in given], body=body, **named)


def named(value: SSAValue, name: str) -> SSAValue:
    value.name_hint = name
    return value


def loop_body(name: str = "i", carried: Sequence[SSAValue] = ()) -> tuple[Block, SSAValue]:
    """The block of a loop or of a spawn, and its variable."""
    block = Block(arg_types=[INDEX, *(x.type for x in carried)])
    return block, named(block.args[0], name)
