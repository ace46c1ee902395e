"""The rows and columns of a tile."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from xdsl.ir import SSAValue

from fulgurite.analysis.indexing import Index
from fulgurite.dialects.loop import Affine, indices
from fulgurite.ir import sizes
from fulgurite.ir.sizes import Size
from fulgurite.ir.value import Value
from fulgurite.lowering.c.scratch import Matrix
from fulgurite.lowering.loops.elements import Position
from fulgurite.lowering.loops.writer import Writer

Terms = Sequence[tuple[str, SSAValue]]


class Span:
    """Piece `number` of a side of `whole` elements, which is cut into pieces of `most`."""

    def __init__(self, code: Writer, whole: Size, most: Size, number: SSAValue | None) -> None:
        self._code, self._whole, self._most = code, whole, most
        self.start = code.index((0,) if number is None else (0, (number, most)))
        self.length: Affine = (most,)
        if sizes.quotient(whole, most) is None:
            left = code.index((whole, (self.start, -1)), torch.int64)
            self.length = indices.of(code.apply("minimum", left, code.constant(most, torch.int64)))
        self._stops = [self.length] if len(self.length) > 1 else []

    def each(self) -> Any:
        return self._code.each(self._most, stops=self._stops)

    def reduced(self, terms: Callable[[SSAValue], Terms]) -> Sequence[SSAValue]:
        return self._code.reduced(self._most, self._stops, terms)

    def ends(self) -> tuple[Index, Index]:
        """The coordinates of its first and its last element."""
        last = (self.length[0] - 1, (self.start, 1), *self.length[1:])
        first = indices.of(self.start)
        return self._code.coordinate(first, self._whole), self._code.coordinate(last, self._whole)

    def in_whole(self, variable: SSAValue) -> SSAValue:
        return self._code.index((0, (self.start, 1), (variable, 1)))

    def coordinate(self, variable: SSAValue) -> Index:
        return self._code.coordinate((0, (self.start, 1), (variable, 1)), self._whole)


class Row:
    """One row of a tile, and what has been computed of it so far."""

    def __init__(
        self,
        code: Writer,
        number: SSAValue,
        position: Position,
        columns: Span,
        tiles: Mapping[SSAValue, Matrix],
    ) -> None:
        self._code, self.number, self.position, self.columns = code, number, position, columns
        self._kept: dict[SSAValue, tuple[Matrix, SSAValue | None]] = {
            x: (tile, number) for x, tile in tiles.items()
        }
        self.constants: dict[SSAValue, SSAValue] = {}

    def at(self, j: SSAValue) -> Position:
        return *self.position, self.columns.coordinate(j)

    def elements(self, values: Sequence[SSAValue], j: SSAValue) -> list[SSAValue]:
        def element(x: SSAValue) -> SSAValue:
            if x in self.constants:
                return self.constants[x]
            matrix, row = self._kept[x]
            return self._code.cast(matrix.load(row, j), Value(x).dtype)

        given = {x: functools.partial(element, x) for x in (*self._kept, *self.constants)}
        return self._code.elements(values, self.at(j), given)

    def unless_repeated(self, is_same: SSAValue | None) -> Any:
        """Opens a block that, if all rows give the same, only the tile's first row runs."""
        if is_same is None:
            return contextlib.nullcontext()
        code = self._code
        factors = code.index(indices.of(self.number), torch.int64), code.cast(is_same, torch.int64)
        return code.when(zero=code.apply("mul", *factors))

    def keep(self, x: SSAValue, line: Matrix, *reductions: str) -> Sequence[SSAValue]:
        """Computes `x` into a line of its own, for the loops after this one."""

        def terms(j: SSAValue) -> Terms:
            (element,) = self.elements([x], j)
            line.store(None, j, element)
            return [(reduction, element) for reduction in reductions]

        totals = self.columns.reduced(terms)
        self._kept[x] = line, None
        return totals
