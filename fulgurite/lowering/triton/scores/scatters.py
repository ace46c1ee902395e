"""Adds scores into a table, as the gradient of a learned bias does, without atomics.

Each program has a copy of the table, and takes a masked sum of a tile for each index that the tile
may hold. A further nest adds up the copies in a fixed order.
"""

import math

import torch
from xdsl.ir import Block, SSAValue

from fulgurite.analysis import indexing
from fulgurite.analysis.indexing import Variable
from fulgurite.analysis.tiles import Sink
from fulgurite.dialects import loop
from fulgurite.dialects.loop import indices, shape_of
from fulgurite.ir import sizes
from fulgurite.ir.sizes import Size
from fulgurite.ir.value import Value
from fulgurite.lowering.loops.accesses import encoded
from fulgurite.lowering.loops.elements import address
from fulgurite.lowering.loops.emitter import Emitter, loop_body, named
from fulgurite.lowering.triton.scores.strips import Strips
from fulgurite.lowering.triton.scores.values import Scope, Span, Tile
from fulgurite.lowering.triton.tiling import count_tiles

# This many programs fill a large GPU, and each further one would take another copy.
_ENOUGH_PROGRAMS = 1024
_CLEARED_AT_ONCE = 512


def count_copies(strips: Strips) -> Size:
    """How many programs share the strips of one matrix."""
    matrices = strips.shape_env.hint(sizes.product(variable.extent for variable in strips.batch))
    return sizes.call("min", strips.count, count_tiles(_ENOUGH_PROGRAMS, max(matrices, 1)))


class Table:
    """The copies of a scatter's result. They are in the order of the programs."""

    def __init__(self, block: Block, sink: Sink, strips: Strips) -> None:
        self._sink, self._strips, self._result = sink, strips, Value(sink.value)
        self._length, self._copies = self._result.shape[-1], count_copies(strips)
        count = sizes.product((self._result.numel, self._copies))
        self._buffer = Emitter(block).alloc((count,), self._result.dtype, "parts")

    def clear(self, block: Block, scope: Scope, program: SSAValue) -> None:
        body, first = loop_body("tile")
        entry = Variable("entry", self._length)
        tile = Tile(body, scope, Span(entry, _CLEARED_AT_ONCE, indices.of(first)))
        shape, index = (_CLEARED_AT_ONCE, 1), tile.affine(indexing.of(entry))
        zeros = tile.constant(0, self._result.dtype, shape)
        tile.op(
            loop.store, self._buffer, (*index, (program, self._length)), zeros, tile.inside(shape)
        )
        Emitter(block).loop(loop.for_, self._length, body, step=_CLEARED_AT_ONCE)

    def add(self, tile: Tile, terms: SSAValue, program: SSAValue) -> None:
        assert self._sink.index is not None
        chosen = tile.read_index(self._sink.index, self._strips.at_scores(), self._length)
        beyond = torch.iinfo(torch.int64).max
        least = tile.reduce(tile.filled(chosen, beyond, shape_of(chosen)), "amin")
        chosen = tile.filled(chosen, -1, tile.shape)
        most, area = tile.reduce(chosen, "amax"), math.prod(tile.shape)

        body, _ = loop_body("i", [least])
        out, at = Emitter(body), named(body.args[1], "running")
        here, zero = (
            out.apply("eq", chosen, at, dtype=torch.bool),
            out.constant(0, self._result.dtype),
        )
        total = out.reduce(out.apply("where", here, terms, zero), "sum")
        if self._strips.shape_env.hint(self._length) <= area:
            steps, exists = self._length, None
            following = out.apply("add", at, out.constant(1, torch.int64))
        else:  # The indices may lie far apart, so it goes from each to the next.
            steps, exists = area, out.apply("le", at, most, dtype=torch.bool)
            is_later = out.apply("gt", chosen, at, dtype=torch.bool)
            later = out.apply("where", is_later, chosen, out.constant(beyond, torch.int64))
            following = out.reduce(later, "amin")
        index = 0, (program, self._length), (at, 1)
        total = out.apply("add", out.load(self._buffer, index, exists), total)
        out.op(loop.store, self._buffer, index, total, exists)
        stops = [(1, (most, 1), (least, -1))]
        tile.loop(loop.for_, steps, body, [following], stops=stops, carried=[least])

    def combine(self, block: Block, scope: Scope) -> None:
        (outer, row), (inner, copy) = loop_body("row"), loop_body()
        element = indexing.of(Variable("row", self._result.numel))
        matrix, entry = element.divide(self._length)
        first = matrix * sizes.product((self._copies, self._length)) + entry
        term = Emitter(inner).load(
            self._buffer, (*encoded(first, lambda _: row), (copy, self._length))
        )
        total = Emitter(outer).loop(loop.parallel, self._copies, inner, [term], reductions=["sum"])
        result = scope.results[self._sink.value]
        place = encoded(address(result, indexing.unflatten(element, result.shape)), lambda _: row)
        Emitter(outer).op(loop.store, scope.values[result], place, named(total.results[0], "total"))
        Emitter(block).op(
            loop.nest, body=Block([loop.parallel.build(self._result.numel, body=outer)])
        )
