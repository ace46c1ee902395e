"""Writes loops by hand, around the elements of a kernel's values."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from xdsl.ir import Block, SSAValue

from fulgurite.analysis import indexing
from fulgurite.analysis.indexing import Index, Variable
from fulgurite.dialects import loop
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.loop import Affine, indices
from fulgurite.dialects.low import LowOperator
from fulgurite.ir.sizes import Shape, Size
from fulgurite.ir.value import Value
from fulgurite.lowering.loops.body import Body
from fulgurite.lowering.loops.description import TargetDescription
from fulgurite.lowering.loops.elements import Elements, Mask, Position, address
from fulgurite.lowering.loops.emitter import Emitter, loop_body, named
from fulgurite.lowering.loops.form import Scalar, interface_of
from fulgurite.lowering.loops.intervals import Intervals

# For values that are at hand, whatever their position: what emits the element.
Given = Mapping[SSAValue, Callable[[], SSAValue]]


class _Elements(Elements):
    def __init__(self, stored: Any, given: Given) -> None:
        super().__init__(stored)
        self._given = given

    def read(self, value: SSAValue, position: Position, mask: Mask = None) -> Scalar:
        if value in self._given:
            return self._make("given", Value(value).dtype, detail=self._given[value])
        return super().read(value, position, mask)


class _Body(Body):
    def _emit(self, scalar: Scalar) -> SSAValue:
        return scalar.detail() if scalar.op == "given" else super()._emit(scalar)


class Writer(Emitter):
    """It emits at the end of the innermost block that is open. `top` is the kernel's own."""

    def __init__(self, kernel: Kernel, description: TargetDescription) -> None:
        types = map(loop.parameter_type, (*kernel.body.args, *kernel.results))
        self.top = self._block = Block(arg_types=types)
        super().__init__(self.top)
        operands, results = interface_of(kernel)
        self._description, self._names = description, itertools.count()
        self._stored = dict[SSAValue, Any](zip(kernel.body.args, operands, strict=True))
        self._results = dict(zip(kernel.results, results, strict=True))
        passed = zip((*operands, *results), self.top.args, strict=True)
        self._values: dict[Any, SSAValue] = {x: named(arg, x.name) for x, arg in passed}

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer = self._block
        self._block = self._place = block
        yield
        self._block = self._place = outer

    @contextmanager
    def each(
        self, extent: Size, operator: LowOperator = loop.for_, **bounds: Any
    ) -> Iterator[SSAValue]:
        """Opens a loop, and gives its variable."""
        body, variable = loop_body()
        with self.inside(body):
            yield variable
        self.loop(operator, extent, body, **bounds)

    def when(self, *, positive: SSAValue | None = None, zero: SSAValue | None = None) -> Any:
        """Opens a loop that runs once or never, by an index that is not negative."""
        if positive is not None:
            return self.each(1, stops=[indices.of(positive)])
        assert zero is not None
        return self.each(1, start=indices.of(zero))

    def reduced(
        self,
        extent: Size,
        stops: Sequence[Affine],
        terms: Callable[[SSAValue], Sequence[tuple[str, SSAValue]]],
    ) -> Sequence[SSAValue]:
        """A parallel loop. `terms` writes its body, and gives each reduction with its term."""
        body, variable = loop_body()
        with self.inside(body):
            found = terms(variable)
        reductions, given = [name for name, _ in found], [term for _, term in found]
        made = self.loop(loop.parallel, extent, body, given, stops=stops, reductions=reductions)
        return [named(result, "total") for result in made.results]

    def coordinate(self, index: Affine, extent: Size) -> Index:
        """An index that is known to be below `extent`, for use in positions."""
        variable = Variable(f"i{next(self._names)}", extent)
        self._values[variable] = self.index(index)
        return indexing.of(variable)

    def coordinates(self, flat: Affine, shape: Shape) -> Position:
        """The position of element number `flat`. Whatever is beyond `shape` wraps around."""
        found: list[Index] = []
        for size in reversed(shape):
            found.insert(0, self.coordinate((0, (("rem", flat, size), 1)), size))
            flat = (0, (("div", flat, size), 1))
        return tuple(found)

    def elements(
        self,
        values: Sequence[SSAValue],
        position: Position,
        given: Given | None = None,
        checked: Sequence[SSAValue] = (),
    ) -> list[SSAValue]:
        """Of `checked`, only the checks are made, as of an index."""
        elements = _Elements(self._stored, given or {})
        wanted = [elements.read(x, position) for x in (*values, *checked)][: len(values)]
        body = _Body(self._block, self._values, self._description)
        body.compute(elements.scalars, wanted)
        return [body.computed[scalar] for scalar in wanted]

    def may_differ(
        self, masks: Sequence[tuple[SSAValue, float]], first: Position, last: Position
    ) -> tuple[SSAValue, bool]:
        """Whether, between two corners, the values may all differ from their numbers somewhere.

        Also whether that is a guess, since one of them depends on more than its position.
        """
        elements, intervals = Elements(self._stored), self._intervals(first, last)
        tests = (intervals.may_differ(elements.read(x, first), number) for x, number in masks)
        return functools.reduce(functools.partial(self.apply, "and"), tests), intervals.is_loose

    def is_same_in_all_rows(self, x: SSAValue, first: Position, last: Position) -> SSAValue | None:
        """Whether that is so between two corners. None if it never is known to be."""
        scalar, row = Elements(self._stored).read(x, first), first[-2].sole_atom
        return self._intervals(first, last).ignores(scalar, row) if row else None

    def _intervals(self, first: Position, last: Position) -> Intervals:
        corners = ((a.sole_atom, b.sole_atom) for a, b in zip(first, last, strict=True) if a != b)
        moved = {a: self._values[b] for a, b in corners if a is not None}
        bodies = (
            Body(self._block, values, self._description)
            for values in (self._values, self._values | moved)
        )
        return Intervals(next(bodies), next(bodies), moved)

    def in_result(self, value: SSAValue, position: Position) -> tuple[SSAValue, Affine]:
        """The buffer of one of the kernel's results, and the index of an element."""
        buffer, body = self._results[value], Body(self._block, self._values, self._description)
        return self._values[buffer], body.affine(address(buffer, position))
