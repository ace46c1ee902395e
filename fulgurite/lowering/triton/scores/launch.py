"""The programs of one launch, each of which reduces the tiles of its strip."""

from collections.abc import Sequence

from xdsl.ir import Block, SSAValue

from fulgurite.analysis.indexing import Variable
from fulgurite.analysis.tiles import Kept, Online, Sink, Tiling
from fulgurite.dialects import loop
from fulgurite.dialects.loop import COMBINERS, dtype_of, indices, shape_of, value_type
from fulgurite.ir import sizes
from fulgurite.ir.value import Value
from fulgurite.lowering.loops.emitter import Emitter, identity, loop_body, named
from fulgurite.lowering.loops.hoisting import hoist_in
from fulgurite.lowering.triton.scores.scatters import Table, count_copies
from fulgurite.lowering.triton.scores.skipping import TileLists
from fulgurite.lowering.triton.scores.strips import WARPS, Strips, numbered
from fulgurite.lowering.triton.scores.values import Scope, Span, Tile


class Launch:
    """The first dimension of each of its tiles is the side that the strips own."""

    def __init__(
        self,
        block: Block,
        scope: Scope,
        strips: Strips,
        tiling: Tiling,
        sinks: Sequence[Sink],
        lists: TileLists | None,
    ) -> None:
        self._block, self._scope, self._strips = block, scope, strips
        self._matmuls, self._sinks = tiling.matmuls, sinks
        self._online = [online for online in tiling.online if online.maximum in sinks]
        self._carried = [sink for sink in sinks if sink.kept in (Kept.ROWS, Kept.COLUMNS)]
        self._lists = lists
        self._tables = {sink: Table(block, sink, strips) for sink in sinks if sink.index}
        self._body, self._program = loop_body("program")

    def emit(self) -> None:
        strips, body = self._strips, self._body
        part = Variable("part", count_copies(strips) if self._tables else strips.count)
        # Neighbours share a matrix, and so find its factors in the cache.
        values = numbered(body, self._program, *strips.batch, part)
        self._scope = self._scope.given(values)
        for table in self._tables.values():
            table.clear(body, self._scope, self._program)
        if part.extent == strips.count:
            self._strip(body, values[part])
        else:
            inner, strip = loop_body()
            self._strip(inner, strip)
            start = indices.of(values[part])
            Emitter(body).loop(loop.for_, strips.count, inner, start=start, step=part.extent)
        count = sizes.product(variable.extent for variable in values)
        # What a strip owns, such as its queries, is then loaded once.
        hoist_in(Emitter(self._block).op(loop.spawn, (count,), WARPS, body=body))
        for table in self._tables.values():
            table.combine(self._block, self._scope)

    def _strip(self, block: Block, strip: SSAValue) -> None:
        strips, scope, lists = self._strips, self._scope, self._lists
        starts = [self._start(Emitter(block), sink) for sink in self._carried]
        stops = [indices.of(lists.count(block, scope, strip))] if lists else []
        body, step = loop_body("tile", starts)
        running = {
            s: named(x, "running") for s, x in zip(self._carried, body.args[1:], strict=True)
        }
        down = strips.down(strip)
        across = strips.across(lists.tile(body, scope, strip, step) if lists else step)
        self._visit(body, down, across, running)
        given = list(running.values())
        made = Emitter(block).loop(
            loop.for_, strips.tiles, body, given, stops=stops, carried=starts
        )
        for sink, total in zip(self._carried, made.results, strict=True):
            if sink.factor:
                depth = strips.depth(sink.factor)
                position = strips.at(strips.own, depth.variable)
                Tile(block, scope, down, depth).write(sink.value, position, total)
            else:
                Tile(block, scope, down).write(sink.value, strips.at_scores(is_reduced=True), total)

    def _start(self, out: Emitter, sink: Sink) -> SSAValue:
        dtype = Value(sink.value).dtype
        shape = self._strips.height, self._strips.depth(sink.factor).side if sink.factor else 1
        return out.constant(identity(sink.reduction, dtype), dtype, shape)

    def _visit(self, block: Block, down: Span, across: Span, running: dict[Sink, SSAValue]) -> None:
        """Updates `running` with one tile."""
        tile, position = Tile(block, self._scope, down, across), self._strips.at_scores()

        def add(sink: Sink) -> None:
            terms = tile.read(sink.scores, position)
            if sink.kept is Kept.BOTH:
                return tile.write(sink.value, position, terms)
            if sink.kept is Kept.NEITHER:
                return self._tables[sink].add(tile, terms, self._program)
            terms = tile.filled(terms, identity(sink.reduction, dtype_of(terms)), (1, across.side))
            if sink.factor:
                running[sink] = tile.dot(
                    terms, self._factor(block, sink.factor, across), running[sink]
                )
            else:
                total = tile.reduce(terms, sink.reduction, 1)
                running[sink] = tile.apply(COMBINERS[sink.reduction], running[sink], total)

        for value, rows, columns in self._matmuls:
            own, other = (rows, columns) if self._strips.owns_rows else (columns, rows)
            a, b = self._factor(block, own, down), self._factor(block, other, across)
            b = tile.value(loop.transpose, b, type=value_type(dtype_of(b), shape_of(b)[::-1]))
            tile.give(value, tile.dot(a, b, tile.constant(0, Value(value).dtype, tile.shape)))
        for online in self._online:
            old = self._shift(block, online, down, running[online.maximum])
            add(online.maximum)
            tile.give(online.maximum.value, running[online.maximum])
            new = tile.read(online.shift, self._strips.at_scores(is_reduced=True))
            scale = tile.apply("exp", tile.apply("sub", old, new))
            for sink in online.rescaled:
                total = running[sink]
                running[sink] = tile.apply("mul", total, tile.cast(scale, dtype_of(total)))
        for sink in self._sinks:
            if all(sink is not online.maximum for online in self._online):
                add(sink)

    def _factor(self, block: Block, value: SSAValue, span: Span) -> SSAValue:
        depth = self._strips.depth(value)
        position = self._strips.at(span.variable, depth.variable)
        return Tile(block, self._scope, span, depth).read_factor(value, position)

    def _shift(self, block: Block, online: Online, down: Span, maximum: SSAValue) -> SSAValue:
        tile = Tile(block, self._scope.given({online.maximum.value: maximum}), down)
        return tile.read(online.shift, self._strips.at_scores(is_reduced=True))
