"""Converts a tiled region to loops.

A thread takes one matrix of scores, or some of its rows where there are few matrices. It packs what
the matmuls read of the columns once, and then visits the tiles, one row of them after another.
"""

from collections.abc import Iterator, Mapping

import torch
from xdsl.ir import Block, SSAValue

from fulgurite.analysis.indexing import Index
from fulgurite.analysis.tiles import Kept, Sink, tiling_of
from fulgurite.dialects import loop
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.loop import COMBINERS, INDEX, indices
from fulgurite.dialects.torch.decompositions.base import compute_dtype
from fulgurite.ir import sizes
from fulgurite.ir.sizes import Size
from fulgurite.ir.value import Value
from fulgurite.lowering.c.scores import TileScores
from fulgurite.lowering.c.scratch import Matrix, padded, parts_of
from fulgurite.lowering.c.spans import Span
from fulgurite.lowering.loops.description import CPU
from fulgurite.lowering.loops.elements import Position
from fulgurite.lowering.loops.emitter import identity, loop_body, named
from fulgurite.lowering.loops.loop_fusion import PARALLEL_WORK
from fulgurite.lowering.loops.writer import Writer

# A few tiles of this size, and their factors, fit into the second cache.
_HEIGHT, _WIDTH = 64, 128
# The threads of one matrix together keep at most as many elements as it has, and these.
_SPARE_ELEMENTS = 1 << 24


def convert(kernel: Kernel) -> None:
    kernel.implement(loop.kernel.build(body=_Conversion(kernel).run()))


def _running_dtype(sink: Sink) -> torch.dtype:
    """A sum that takes its terms one by one would lose several digits in float32."""
    return (
        torch.float64
        if sink.reduction == "sum" and not sink.factor
        else compute_dtype(Value(sink.value).dtype)
    )


def _depth(value: SSAValue) -> Size:
    return Value(value).shape[-1]


class _Conversion:
    def __init__(self, kernel: Kernel) -> None:
        self._tiling = tiling = tiling_of(kernel.body)
        self._code, self._body = Writer(kernel, CPU), kernel.body
        self._count = sizes.product(tiling.batch)
        self._height = min(_HEIGHT, tiling.rows) if type(tiling.rows) is int else _HEIGHT
        self._width = min(_WIDTH, tiling.columns) if type(tiling.columns) is int else _WIDTH
        # What all rows add to, and so every thread that has some of them.
        self._shared = [s for s in tiling.sinks if s.kept in (Kept.COLUMNS, Kept.NEITHER)]
        self._by_row = [s for s in tiling.sinks if s.kept is Kept.ROWS]

    def run(self) -> Block:
        code, count, tiling = self._code, self._count, self._tiling
        strips = parts_of(tiling.rows, self._height)
        most = sizes.normalize(count * sizes.call("min", strips, self._parts_that_fit()))
        work = sizes.product(tiling.shape)
        team = named(code.value(loop.team, most, work, PARALLEL_WORK // 4, type=INDEX), "team")
        parts = code.index((0, (("div", indices.of(team, sizes.normalize(count - 1)), count), 1)))
        # The first thread of a matrix writes to the results, and any other here.
        others = code.index((sizes.normalize(-count), (parts, count)))
        spills = {
            sink: code.alloc((1, (others, sizes.product(_sides(sink)))), Value(sink.value).dtype)
            for sink in self._shared
        }
        body, thread = loop_body("thread")
        with code.inside(body):
            part = code.index((0, (("div", indices.of(thread), count), 1)))
            batch = code.coordinates(indices.of(thread), tiling.batch)
            share = code.op(loop.share, strips, part, parts, types=(INDEX, INDEX)).results
            totals = self._matrix(batch, *share)
            self._hand_in(totals, spills, batch, thread, part)
        code.op(loop.spawn, (0, (parts, count)), body=body)
        if spills:
            with code.each(most, stops=[indices.of(others)]) as other:
                self._add_spills(spills, other)
        return code.top

    def _parts_that_fit(self) -> Size:
        """Each thread of a matrix has its own copy of what there is for every column."""
        tiling = self._tiling
        packed = [m.columns for m in tiling.matmuls] + [s.factor for s in self._by_row if s.factor]
        # A running total, and the spill that it is handed in to.
        totals = [sink.value for sink in self._shared if sink.factor] * 2
        copied = tiling.columns * (1 + sum(map(_depth, packed + totals)))
        allowed = tiling.rows * tiling.columns + _SPARE_ELEMENTS
        return sizes.call("max", 1, sizes.call("floordiv", allowed, copied))

    def _matrix(self, batch: Position, first: SSAValue, last: SSAValue) -> Mapping[Sink, Matrix]:
        """Visits the strips of rows from `first` to before `last`. Returns the running totals."""
        code, tiling = self._code, self._tiling
        height, width, sinks = self._height, self._width, tiling.sinks
        totals = {
            s: Matrix.new(code, height, _depth(s.value), _running_dtype(s)) for s in self._by_row
        }
        for sink in self._shared:
            totals[sink] = Matrix.new(code, *_sides(sink), _running_dtype(sink))
            totals[sink].fill(identity(sink.reduction, totals[sink].dtype))
        of_rows = [matmul.rows for matmul in tiling.matmuls]
        of_rows += (sink.factor for sink in self._shared if sink.factor)
        rows_packed = {x: self._packed(x, height) for x in dict.fromkeys(of_rows)}
        of_columns = dict.fromkeys(sink.factor for sink in self._by_row if sink.factor)
        columns_packed = {x: self._packed(x, tiling.columns) for x in of_columns}
        for x, packed in columns_packed.items():
            self._pack(x, packed, batch, Span(code, tiling.columns, tiling.columns, None))
        turned = {x: self._pack_turned(x, batch) for x in {m.columns: 0 for m in tiling.matmuls}}
        scores = TileScores(code, self._body, tiling, batch, totals, (height, width))

        bounds = {"start": indices.of(first), "stops": [indices.of(last)]}
        with code.each(parts_of(tiling.rows, height), **bounds) as strip:
            rows = Span(code, tiling.rows, height, strip)
            for x, packed in rows_packed.items():
                self._pack(x, packed, batch, rows)
            for sink in self._by_row:
                totals[sink].fill(identity(sink.reduction, totals[sink].dtype))
            with code.each(parts_of(tiling.columns, width)) as tile:
                columns = Span(code, tiling.columns, width, tile)
                with scores.unless_masked(rows, columns):
                    for value, a, b in tiling.matmuls:
                        start = code.index((0, (tile, _depth(b))))
                        lengths = rows.length, (padded(width),), (_depth(a),)
                        _multiply(
                            scores.tiles[value], None, rows_packed[a], turned[b], start, lengths
                        )
                    scores.reduce(rows, columns)
                    for sink in (sink for sink in sinks if sink.factor):
                        factors = columns_packed if sink.kept is Kept.ROWS else rows_packed
                        self._add_product(sink, totals[sink], scores, factors, rows, columns)
            for sink in self._by_row:
                with rows.each() as i, code.each(_depth(sink.value), loop.parallel) as d:
                    position = (*batch, rows.coordinate(i), self._coordinate(d, _depth(sink.value)))
                    total = code.cast(totals[sink].load(i, d), Value(sink.value).dtype)
                    code.op(loop.store, *code.in_result(sink.value, position), total)
        return totals

    def _add_product(
        self,
        sink: Sink,
        total: Matrix,
        scores: TileScores,
        factors: Mapping[SSAValue, Matrix],
        rows: Span,
        columns: Span,
    ) -> None:
        assert sink.factor is not None
        terms, factor, depth = (
            scores.terms[sink.scores],
            factors[sink.factor],
            (padded(total.width),),
        )
        if sink.kept is Kept.ROWS:
            lengths = rows.length, depth, columns.length
            _multiply(total, None, terms, factor, columns.start, lengths, adds=True)
        else:
            lengths = columns.length, depth, rows.length
            _multiply(total, columns.start, terms, factor, None, lengths, adds=True, turned=True)

    def _coordinate(self, variable: SSAValue, extent: Size) -> Index:
        return self._code.coordinate(indices.of(variable), extent)

    def _packed(self, x: SSAValue, height: Size) -> Matrix:
        packed = Matrix.new(self._code, height, _depth(x), compute_dtype(Value(x).dtype))
        if padded(packed.width) != packed.width:
            packed.fill(0)
        return packed

    def _pack(self, x: SSAValue, packed: Matrix, batch: Position, span: Span) -> None:
        with span.each() as i, self._code.each(_depth(x), loop.parallel) as d:
            position = (*batch, span.coordinate(i), self._coordinate(d, _depth(x)))
            packed.store(i, d, *self._code.elements([x], position))

    def _pack_turned(self, x: SSAValue, batch: Position) -> Matrix:
        """For each tile's columns, `depth` rows."""
        code, depth, columns = self._code, _depth(x), self._tiling.columns
        tiles = parts_of(columns, self._width)
        packed = Matrix.new(code, tiles * depth, self._width, compute_dtype(Value(x).dtype))
        if sizes.quotient(columns, padded(self._width)) is None:
            packed.fill(0)
        with code.each(tiles) as tile:
            span = Span(code, columns, self._width, tile)
            with span.each() as j, code.each(depth) as d:
                position = (*batch, span.coordinate(j), self._coordinate(d, depth))
                row = code.index((0, (tile, depth), (d, 1)))
                packed.store(row, j, *code.elements([x], position))
        return packed

    def _elements_of(
        self, sink: Sink, batch: Position
    ) -> Iterator[tuple[SSAValue, SSAValue, Position]]:
        """Opens loops over one matrix's part of a shared result, and yields once, inside them."""
        height, width = _sides(sink)
        with self._code.each(height) as i, self._code.each(width, loop.parallel) as j:
            row, column = self._coordinate(i, height), self._coordinate(j, width)
            yield i, j, (*batch, column) if sink.index else (*batch, row, column)

    def _hand_in(
        self,
        totals: Mapping[Sink, Matrix],
        spills: Mapping[Sink, SSAValue],
        batch: Position,
        thread: SSAValue,
        part: SSAValue,
    ) -> None:
        code = self._code
        for sink, spill in spills.items():
            dtype = Value(sink.value).dtype
            with code.when(zero=part):
                for i, j, position in self._elements_of(sink, batch):
                    total = code.cast(totals[sink].load(i, j), dtype)
                    code.op(loop.store, *code.in_result(sink.value, position), total)
            with code.when(positive=part):
                other = code.index(indices.of(thread, sizes.normalize(-self._count)))
                for i, j, _ in self._elements_of(sink, batch):
                    total = code.cast(totals[sink].load(i, j), dtype)
                    code.op(loop.store, spill, _in_spill(sink, other, i, j), total)

    def _add_spills(self, spills: Mapping[Sink, SSAValue], other: SSAValue) -> None:
        code = self._code
        batch = code.coordinates(indices.of(other), self._tiling.batch)
        for sink, spill in spills.items():
            for i, j, position in self._elements_of(sink, batch):
                place = code.in_result(sink.value, position)
                terms = code.load(*place), code.load(spill, _in_spill(sink, other, i, j))
                code.op(loop.store, *place, code.apply(COMBINERS[sink.reduction], *terms))


def _sides(sink: Sink) -> tuple[Size, Size]:
    shape = Value(sink.value).shape
    return (1, shape[-1]) if sink.index else (shape[-2], shape[-1])


def _in_spill(sink: Sink, other: SSAValue, i: SSAValue, j: SSAValue) -> loop.Affine:
    height, width = _sides(sink)
    return 0, (other, sizes.normalize(height * width)), (i, width), (j, 1)


def _multiply(
    out: Matrix,
    out_row: SSAValue | None,
    a: Matrix,
    b: Matrix,
    b_row: SSAValue | None,
    lengths: tuple[loop.Affine, loop.Affine, loop.Affine],
    *,
    adds: bool = False,
    turned: bool = False,
) -> None:
    strides = out.stride, *((1, a.stride) if turned else (a.stride, 1)), b.stride
    places = out.buffer, out.at(out_row), a.buffer, b.buffer, b.at(b_row)
    out.code.op(loop.matmul, *places, lengths, strides, adds)
