"""Lists the tiles of each strip that have a score which no mask removes.

That takes a launch of its own, so the heads that share a mask test it once. The loop over the
listed tiles then has no branch, which would keep Triton from loading ahead.
"""

from collections.abc import Iterator, Sequence

import torch
from xdsl.ir import Block, SSAValue

from fulgurite.analysis.indexing import Atom, Variable
from fulgurite.analysis.masks import Mask
from fulgurite.analysis.tiles import Tiling, row_value
from fulgurite.dialects import loop, prim
from fulgurite.dialects.loop import dtype_of, indices
from fulgurite.ir import functions, sizes
from fulgurite.ir.interfaces import may_fail
from fulgurite.ir.value import Value
from fulgurite.lowering.loops.elements import Elements
from fulgurite.lowering.loops.emitter import Emitter, loop_body, named
from fulgurite.lowering.triton.scores.strips import WARPS, Strips, numbered
from fulgurite.lowering.triton.scores.values import Scope, Tile


class TileLists:
    """For each strip, how many tiles it visits and then their numbers."""

    def __init__(
        self,
        block: Block,
        scope: Scope,
        strips: Strips,
        masks: Sequence[Mask],
        checked: Sequence[SSAValue],
    ) -> None:
        """Eager finds a bad index also under a mask, so `checked` is checked in every tile."""
        self._strips, self._masks, self._checked = strips, masks, checked
        self._batch = self._varying(scope)
        count = sizes.product((*(variable.extent for variable in self._batch), strips.count))
        length = sizes.product((count, strips.tiles + 1))
        self._buffer = Emitter(block).alloc((length,), torch.int64, "lists")
        body, program = loop_body("program")
        values = numbered(body, program, *self._batch, strip := Variable("strip", strips.count))
        self._fill(body, scope.given(values), values[strip])
        Emitter(block).op(loop.spawn, (count,), WARPS, body=body)

    def count(self, block: Block, scope: Scope, strip: SSAValue) -> SSAValue:
        return Emitter(block).load(self._buffer, (0, *self._start(scope, strip)))

    def tile(self, block: Block, scope: Scope, strip: SSAValue, step: SSAValue) -> SSAValue:
        return Emitter(block).load(self._buffer, (1, *self._start(scope, strip), (step, 1)))

    def _start(self, scope: Scope, strip: SSAValue) -> Iterator[tuple[SSAValue, sizes.Size]]:
        """The terms of the index at which a strip's list starts."""
        stride, extent = sizes.normalize(self._strips.tiles + 1), self._strips.count
        yield strip, stride
        for variable in reversed(self._batch):
            stride, extent = sizes.product((stride, extent)), variable.extent
            yield scope.values[variable], stride

    def _varying(self, scope: Scope) -> list[Variable]:
        """The dimensions of the batch on which the masks or the checks depend."""
        elements, position = Elements(scope.operands), self._strips.at_scores()
        live = {elements.read(mask.value, position) for mask in self._masks}
        for value in self._checked:
            elements.read(value, position)
        atoms: set[Atom] = set()
        for scalar in reversed(elements.scalars):
            if scalar in live or scalar.op == "check":
                live.update(scalar.inputs())
                atoms.update(scalar.index.atoms() if scalar.index else ())
        return [variable for variable in self._strips.batch if variable in atoms]

    def _fill(self, block: Block, scope: Scope, strip: SSAValue) -> None:
        strips, out, start = self._strips, Emitter(block), list(self._start(scope, strip))
        none = out.constant(0, torch.int64)
        body, number = loop_body("tile", [none])
        tile, position = (
            Tile(body, scope, strips.down(strip), strips.across(number)),
            strips.at_scores(),
        )
        for value in self._checked:
            tile.check(value, position)
        kept = []
        for mask in self._masks:
            x = tile.read(mask.value, position)
            kept.append(
                tile.apply("ne", x, tile.constant(mask.equal_to, dtype_of(x)), dtype=torch.bool)
            )
        test = tile.all_of(kept)
        assert test is not None
        # Threads exchange whole registers.
        flags = tile.filled(tile.cast(test, torch.int32), 0, loop.shape_of(test))
        found, count = (
            tile.cast(tile.reduce(flags, "amax"), torch.int64),
            named(body.args[1], "running"),
        )
        listed = tile.index(indices.of(number), torch.int64)
        tile.op(
            loop.store, self._buffer, (1, *start, (count, 1)), listed, tile.cast(found, torch.bool)
        )
        made = out.loop(
            loop.for_, strips.tiles, body, [tile.apply("add", count, found)], carried=[none]
        )
        out.op(loop.store, self._buffer, (0, *start), made.results[0])


def failing(body: Block, tiling: Tiling) -> list[SSAValue]:
    """The values that meet the scores, and that take a gather or a division of integers."""
    ops = (op for op in functions.ops_of(body) if prim.kind_of(op) is prim.Kind.POINTWISE)
    read = dict.fromkeys(x for op in ops if op.results[0] in tiling.scores for x in op.operands)
    beside = (x for x in read if x not in tiling.scores and Value(x).is_tensor)
    shifts = [online.shift for online in tiling.online]
    beside = (x for x in beside if not (row := row_value(Value(x))) or row.ssa not in shifts)
    return [x for x in beside if any(map(may_fail, functions.ancestors(x)))]
