"""Computes the values of a kernel at all positions of a tile at once."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs
import torch
from xdsl.ir import Attribute, Block, SSAValue

from fulgurite.analysis.indexing import Variable
from fulgurite.dialects import loop
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.loop import Affine, common_shape, dtype_of, indices, shape_of, value_type
from fulgurite.dialects.low import LowOperator
from fulgurite.ir import sizes
from fulgurite.ir.sizes import Size
from fulgurite.ir.value import Value
from fulgurite.lowering.loops.body import Body
from fulgurite.lowering.loops.elements import Elements, Mask, Position, address
from fulgurite.lowering.loops.emitter import named
from fulgurite.lowering.loops.form import Buffer, Scalar, ScalarOperand, interface_of
from fulgurite.lowering.triton.description import GPU


@attrs.frozen
class Scope:
    """What code can use at some place in a kernel."""

    operands: Mapping[SSAValue, Buffer | ScalarOperand]
    results: Mapping[SSAValue, Buffer]
    # For each buffer, scalar operand and variable, and each `prim` value that is in registers.
    values: Mapping[Any, SSAValue]

    @staticmethod
    def of(kernel: Kernel) -> "tuple[Block, Scope]":
        """An empty block for its `loop.kernel`, and the scope there."""
        (operands, results), inputs = interface_of(kernel), kernel.body.args
        block = Block(arg_types=map(loop.parameter_type, (*inputs, *kernel.results)))
        passed = zip((*operands, *results), block.args, strict=True)
        return block, Scope(
            dict(zip(inputs, operands, strict=True)),
            dict(zip(kernel.results, results, strict=True)),
            {given: named(arg, given.name) for given, arg in passed},
        )

    def given(self, values: Mapping[Any, SSAValue]) -> "Scope":
        return attrs.evolve(self, values={**self.values, **values})


class Span(NamedTuple):
    """The `side` values of a variable from `first` on. The last ones may lie past its end."""

    variable: Variable
    side: int
    first: Affine = indices.ZERO


class _Elements(Elements):
    def __init__(self, scope: Scope, values: Mapping[Any, SSAValue]) -> None:
        super().__init__(scope.operands)
        self._values = values

    def read(self, value: SSAValue, position: Position, mask: Mask = None) -> Scalar:
        if value in self._values:
            return self._make("operand", Value(value).dtype, detail=value)
        return super().read(value, position, mask)

    def checked(self, index: Scalar, extent: Size) -> Scalar:
        bounds = (
            self._test(name, index, self._number(n)) for name, n in (("ge", 0), ("lt", extent))
        )
        return self._check(index, self._both(*bounds), None)


class Tile(Body):
    """A value has the side 1 along a span on which it does not depend.

    Past the end of a span nothing is loaded or checked, and values are unspecified.
    """

    def __init__(self, block: Block, scope: Scope, *spans: Span) -> None:
        self._known, self._results = dict(scope.values), scope.results
        super().__init__(block, self._known, GPU)
        self._elements, self._masks = _Elements(scope, self._known), dict[int, SSAValue]()
        self.shape = tuple(span.side for span in spans)
        for dim, (variable, side, first) in enumerate(spans):
            shape = (1, side) if dim else (side, 1)
            steps = self.value(loop.range_, dim, type=value_type(None, shape))
            positions = steps if first == indices.ZERO else self.index((*first, (steps, 1)))
            self._known[variable] = named(positions, "column" if dim else "row")
            if sizes.quotient(variable.extent, side) is None:
                test = value_type(torch.bool, shape)
                mask = self.value(loop.below, indices.of(positions), variable.extent, type=test)
                self._masks[dim] = named(mask, "mask")

    def give(self, value: SSAValue, tile: SSAValue) -> None:
        """Has `tile` stand for a value that does not follow from its position."""
        self._known[value] = tile

    def read(self, value: SSAValue, position: Position) -> SSAValue:
        return self._computed(self._elements.read(value, position))

    def read_index(self, value: SSAValue, position: Position, extent: Size) -> SSAValue:
        return self._computed(self._elements.checked(self._elements.read(value, position), extent))

    def check(self, value: SSAValue, position: Position) -> None:
        """Emits only the checks that reading the value would make."""
        self._elements.read(value, position)
        self.compute(self._elements.scalars, ())

    def read_factor(self, value: SSAValue, position: Position) -> SSAValue:
        """An operand of a matmul: a whole tile, with zeros past the ends."""
        scalar = self._elements.read(value, position)
        if scalar.op == "load" and not list(scalar.inputs()):
            # Triton can copy this straight into shared memory, ahead of its use.
            index, mask = self.affine(scalar.detail[1]), self.inside(self.shape)
            shape = common_shape((*indices.values_in(index), *filter(None, [mask])))
            buffer, type = self._known[scalar.detail[0]], value_type(scalar.dtype, shape)
            return self.whole(self.value(loop.padded_load, buffer, index, mask, type=type))
        return self.whole(self.filled(self._computed(scalar), 0, self.shape))

    def write(self, value: SSAValue, position: Position, tile: SSAValue) -> None:
        """Stores a result of the kernel."""
        buffer = self._results[value]
        index = self.affine(address(buffer, position))
        self.op(loop.store, self._known[buffer], index, tile, self.inside(shape_of(tile)))

    def inside(self, shape: tuple[int, ...], *tests: SSAValue | None) -> SSAValue | None:
        """Whether the elements of a tile of this shape exist, and the tests hold."""
        masks = (mask for dim, mask in self._masks.items() if shape and shape[dim] > 1)
        return self.all_of([*masks, *filter(None, tests)])

    def filled(self, x: SSAValue, number: float, along: tuple[int, ...]) -> SSAValue:
        """`x`, with `number` past the end of each span in which the shape `along` is long."""
        mask = self.inside(along)
        return self.apply("where", mask, x, self.constant(number, dtype_of(x))) if mask else x

    def whole(self, x: SSAValue) -> SSAValue:
        type = value_type(dtype_of(x), self.shape)
        return x if x.type == type else self.value(loop.broadcast, x, type=type)

    def load(self, buffer: SSAValue, index: Affine, mask: SSAValue | None = None) -> SSAValue:
        return super().load(
            buffer, index, self.inside(common_shape(indices.values_in(index)), mask)
        )

    def value(self, operator: LowOperator, *arguments: Any, type: Attribute) -> SSAValue:
        """`Body` states the types of these ops as those of numbers."""
        if operator in (loop.cast, loop.uniform, loop.check):
            shape = common_shape(arguments[:2])
            type = value_type(type.data.dtype, shape)  # pyright: ignore[reportAttributeAccessIssue]
            if operator is loop.check:
                arguments = *arguments[:2], self.inside(shape, *arguments[2:])
        return super().value(operator, *arguments, type=type)

    def _computed(self, scalar: Scalar) -> SSAValue:
        self.compute(self._elements.scalars, [scalar])
        return self.computed[scalar]

    def _emit(self, scalar: Scalar) -> SSAValue:
        return self.computed.get(scalar) or super()._emit(scalar)
