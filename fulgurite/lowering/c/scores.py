"""The loops over one tile of scores: pointwise ops, and every sink that is no matmul."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

import torch
from xdsl.ir import Block, SSAValue

from fulgurite.analysis.indexing import ZERO
from fulgurite.analysis.masks import masks_of
from fulgurite.analysis.tiles import Kept, Online, Sink, Tiling, row_value
from fulgurite.dialects import loop, prim
from fulgurite.dialects.loop import value_type
from fulgurite.dialects.torch.decompositions.base import compute_dtype
from fulgurite.ir import functions
from fulgurite.ir.interfaces import may_fail
from fulgurite.ir.op import producer
from fulgurite.ir.value import Value
from fulgurite.lowering.c.scratch import Matrix
from fulgurite.lowering.c.spans import Row, Span, Terms
from fulgurite.lowering.loops.elements import Position
from fulgurite.lowering.loops.writer import Writer


class TileScores:
    """`tiles` receive the matmuls' results. `reduce` puts in `terms` what further ones take."""

    def __init__(
        self,
        code: Writer,
        body: Block,
        tiling: Tiling,
        batch: Position,
        totals: Mapping[Sink, Matrix],
        sides: tuple[int, int],
    ) -> None:
        self._code, self._tiling, self._batch, self._totals = code, tiling, batch, totals
        self._masks, width = masks_of(body, tiling), sides[1]
        self.tiles = {x: Matrix.new(code, *sides, Value(x).dtype) for x, _, _ in tiling.matmuls}
        # The last loop over a row loads before it stores, so the terms can replace the scores.
        spare, self.terms = list(self.tiles.values()), dict[SSAValue, Matrix]()
        for x in dict.fromkeys(sink.scores for sink in tiling.sinks if sink.factor):
            dtype = compute_dtype(Value(x).dtype)
            fits = spare and spare[0].dtype == dtype
            self.terms[x] = spare.pop(0) if fits else Matrix.new(code, *sides, dtype)
        ops = [op for op in functions.ops_of(body) if op.results[0] in tiling.scores]
        read = (x for op in ops if op.operator is not prim.dot_general for x in op.operands)
        beside = [x for x in dict.fromkeys(read) if x not in tiling.scores and Value(x).is_tensor]
        shifts = {use.operation.results[0] for o in tiling.online for use in o.shift.uses}
        self._failing = [x for x in beside if x not in shifts and _may_fail(x)]
        self._scatters = [sink for sink in tiling.sinks if sink.index]
        # A loop of their own keeps integers and lookups from spoiling the vectors of the others.
        self._staged = [x for x in beside if _is_worth_staging(Value(x))]
        kept = (
            *self._staged,
            *(online.maximum.scores for online in tiling.online),
            *(sink.scores for sink in self._scatters),
        )
        self._lines = {x: Matrix.new(code, 1, width, _in_lanes(x)) for x in dict.fromkeys(kept)}
        # The indices of a row, and the least and the greatest of them.
        self._places = {
            sink: [Matrix.new(code, 1, length, torch.int64) for length in (width, 2)]
            for sink in self._scatters
        }

    @contextlib.contextmanager
    def unless_masked(self, rows: Span, columns: Span) -> Iterator[None]:
        code = self._code

        def is_live(i: SSAValue, j: SSAValue) -> Terms:
            position = (*self._batch, rows.coordinate(i), columns.coordinate(j))
            found = code.elements([x for x, _ in self._masks], position, checked=self._failing)
            for sink in self._scatters:
                self._index(sink, position)
            differs = [
                code.apply("ne", x, code.constant(number, loop.dtype_of(x)), dtype=torch.bool)
                for x, (_, number) in zip(found, self._masks, strict=True)
            ]
            return [("amax", functools.reduce(functools.partial(code.apply, "and"), differs))]

        def row_is_live(i: SSAValue) -> Terms:
            return [("amax", columns.reduced(functools.partial(is_live, i))[0])]

        with contextlib.ExitStack() as inside:
            is_loose = bool(self._masks)
            # Eager finds a bad index also where the score is masked.
            if self._masks and not self._failing and not self._scatters:
                live, is_loose = code.may_differ(self._masks, *self._corners(rows, columns))
                inside.enter_context(code.when(positive=code.cast(live, torch.int64)))
            if is_loose:
                (live,) = rows.reduced(row_is_live)
                inside.enter_context(code.when(positive=code.cast(live, torch.int64)))
            yield

    def _corners(self, rows: Span, columns: Span) -> tuple[Position, Position]:
        (top, bottom), (left, right) = rows.ends(), columns.ends()
        return (*self._batch, top, left), (*self._batch, bottom, right)

    def reduce(self, rows: Span, columns: Span) -> None:
        code, corners = self._code, self._corners(rows, columns)
        indexes = [sink.index for sink in self._scatters if sink.index]
        is_same = {x: code.is_same_in_all_rows(x, *corners) for x in (*self._staged, *indexes)}
        with rows.each() as i:
            row = Row(code, i, (*self._batch, rows.coordinate(i)), columns, self.tiles)
            for x in self._staged:
                with row.unless_repeated(is_same[x]):
                    row.keep(x, self._lines[x])
            for online in self._tiling.online:
                self._advance(online, row)
            maxima = [online.maximum for online in self._tiling.online]
            sinks = [sink for sink in self._tiling.sinks if sink not in maxima]
            reduced = [s for s in sinks if s.index or (s.kept is Kept.ROWS and not s.factor)]
            found = columns.reduced(functools.partial(self._last_loop, row, sinks))
            for sink, total in zip(reduced, found, strict=True):
                if sink.index:
                    self._scatter(sink, row, total, is_same[sink.index])
                else:
                    self._totals[sink].combine(i, None, sink.reduction, total)

    def _advance(self, online: Online, row: Row) -> None:
        """Takes the row's part of this tile into the maximum, and rescales what has been summed."""
        code, maximum, running = self._code, online.maximum, self._totals[online.maximum]

        def shift() -> SSAValue:
            given = {maximum.value: functools.partial(running.load, row.number)}
            return code.elements([online.shift], (*row.position, ZERO), given)[0]

        old = shift()
        (largest,) = row.keep(maximum.scores, self._lines[maximum.scores], "amax")
        running.combine(row.number, None, "amax", largest)
        new = row.constants[online.shift] = shift()
        scale = code.apply("exp", code.apply("sub", old, new))
        for total in map(self._totals.__getitem__, online.rescaled):
            with code.each(total.width, loop.parallel) as d:
                factors = total.load(row.number, d), code.cast(scale, total.dtype)
                total.store(row.number, d, code.apply("mul", *factors))

    def _last_loop(self, row: Row, sinks: Sequence[Sink], j: SSAValue) -> Terms:
        code, terms = self._code, list[tuple[str, SSAValue]]()
        wanted = list(dict.fromkeys(sink.scores for sink in sinks))
        found = dict(zip(wanted, row.elements(wanted, j), strict=True))
        for x, tile in self.terms.items():
            tile.store(row.number, j, found[x])
        for sink in (sink for sink in sinks if not sink.factor):
            if sink.kept is Kept.ROWS:
                terms.append((sink.reduction, found[sink.scores]))
            elif sink.kept is Kept.COLUMNS:
                column = row.columns.in_whole(j)
                self._totals[sink].combine(None, column, sink.reduction, found[sink.scores])
            elif sink.kept is Kept.BOTH:
                code.op(loop.store, *code.in_result(sink.value, row.at(j)), found[sink.scores])
            else:
                self._lines[sink.scores].store(None, j, found[sink.scores])
                terms.append((sink.reduction, found[sink.scores]))
        return terms

    def _index(self, sink: Sink, position: Position) -> SSAValue:
        code = self._code
        assert sink.index is not None
        (index,) = code.elements([sink.index], position)
        length = code.index((Value(sink.value).shape[-1],), torch.int64)
        bounds = ("ge", code.constant(0, torch.int64)), ("lt", length)
        holds = code.all_of([code.apply(name, index, x, dtype=torch.bool) for name, x in bounds])
        return code.value(loop.check, index, holds, type=value_type(torch.int64))

    def _scatter(self, sink: Sink, row: Row, total: SSAValue, is_same: SSAValue | None) -> None:
        """Additions to one element wait for each other, so where all go there, `total` does."""
        code, table = self._code, self._totals[sink]
        (places, ends), terms = self._places[sink], self._lines[sink.scores]
        last = code.index((1,))

        def survey(j: SSAValue) -> Terms:
            places.store(None, j, index := self._index(sink, row.at(j)))
            return [("amin", index), ("amax", index)]

        with row.unless_repeated(is_same):
            for column, end in zip((None, last), row.columns.reduced(survey), strict=True):
                ends.store(None, column, end)
        spread = code.apply("sub", ends.load(None, last), low := ends.load())
        with code.when(zero=spread):
            table.combine(None, low, "sum", total)
        with code.when(positive=spread), row.columns.each() as j:
            table.combine(None, places.load(None, j), "sum", terms.load(None, j))


def _in_lanes(x: SSAValue) -> torch.dtype:
    return torch.int32 if Value(x).dtype == torch.bool else Value(x).dtype


def _is_worth_staging(x: Value) -> bool:
    source = producer(functions.storage_root(x.ssa))
    is_computed = source is not None and source.operator is not prim.full
    return row_value(x) is None and (is_computed or x.dtype == torch.bool)


def _may_fail(x: SSAValue) -> bool:
    return any(map(may_fail, functions.ancestors(x)))
