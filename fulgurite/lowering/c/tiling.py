"""Cuts loops into pieces for the sake of the cache."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from fulgurite.analysis.indexing import Index, Remainder
from fulgurite.dialects import loop, low
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.loop import indices
from fulgurite.dialects.low import LowOp
from fulgurite.ir import sizes
from fulgurite.lowering.loops.accesses import buffers_of, find, loops_in, offset_of, variable
from fulgurite.lowering.loops.emitter import Emitter, loop_body

# In elements: the side of a square tile, and the length of a strip between prefetches.
_TILE, _STRIP = 32, 256


def tile(kernel: Kernel) -> None:
    """Square tiles for the last two loops, if an access runs along one and across the other."""
    for spawn in find(low.implementation(kernel, loop.kernel), loop.spawn):
        chain = [spawn]
        while len(inner := loops_in(chain[-1])) == 1:
            chain += inner
        loops = chain[1:]
        is_free = all(op.operator is loop.parallel and not op.results for op in loops)
        if len(loops) < 2 or inner or not is_free or len(low.ops_in(loops[-2].body)) > 1:
            continue
        outer, last = loops[-2:]
        offsets = map(offset_of, find(last, loop.load, loop.store))
        transposes = any(_step(x, outer) == 1 and _step(x, last) not in (0, 1) for x in offsets)
        if transposes and not last.operands and not sizes.provably_le(last.literals[0], _TILE):
            _strip_mine(outer, _TILE, outer)
            _strip_mine(last, _TILE, outer)


def _step(offset: Index, along: LowOp) -> sizes.Size:
    """How far the offset moves with a loop's variable, other than where a remainder wraps."""
    own = variable(along.body.args[0])
    return sum(
        factor
        for atom, factor in offset.terms.items()
        if own == (atom.of.sole_atom if isinstance(atom, Remainder) else atom)
    )


def _strip_mine(op: LowOp, side: int, around: LowOp) -> SSAValue:
    """Puts a loop over the pieces of `op` around `around`, and returns its variable."""
    (extent, start, stops, reductions, *_), (body, first) = op.args, loop_body("tile")
    arguments = extent, start, stops, reductions, side
    pieces = Emitter(around).op(loop.for_, *arguments, types=op.result_types, body=body)
    Emitter(body).insert(around)
    if op.results:
        for result, whole in zip(op.results, pieces.results, strict=True):
            result.replace_all_uses_with(whole)
        Emitter(body).op(loop.yield_, op.results)
    op.update(start=indices.of(first), stops=[indices.of(first, side), *stops])
    return first


def prefetch(kernel: Kernel) -> None:
    """The busiest later loop over a row fetches the next row of what the first one loads.

    That loop works in cache, so memory would otherwise stand idle meanwhile.
    """
    for spawn in find(low.implementation(kernel, loop.kernel), loop.spawn):
        for rows in loops_in(spawn):
            if rows.literals[0] != 1 and len(passes := _whole_passes(rows)) > 1:
                _prefetch(rows, passes)


def _whole_passes(rows: LowOp) -> list[LowOp]:
    """Loops that store to one buffer each cover only a part of the row."""
    stored = {op: buffers_of(find(op, loop.store)) for op in loops_in(rows)}
    return [
        op
        for op, own in stored.items()
        if not loops_in(op) and not any(own & stored[other] for other in stored if other is not op)
    ]


def _prefetch(rows: LowOp, passes: Sequence[LowOp]) -> None:
    first, busiest = passes[0], max(passes[1:], key=_work)
    width, row, column = first.literals[0], rows.body.args[0], first.body.args[0]
    if width != busiest.literals[0] or sizes.provably_le(width, _STRIP):
        return
    stored, starts = buffers_of(find(rows, loop.store)), []
    for load in find(first, loop.load):
        buffer, (constant, *terms), _ = load.args
        steps = dict(terms)
        if steps.keys() == {row, column} and steps[column] == 1 and buffer not in stored:
            starts.append((buffer, (sizes.normalize(constant + steps[row]), (row, steps[row]))))
    if starts and busiest.operator is loop.parallel and not busiest.operands:
        strip = _strip_mine(busiest, _STRIP, busiest)
        for buffer, start in starts:
            Emitter(busiest).op(loop.prefetch, buffer, (*start, (strip, 1)), _STRIP)


def _work(op: LowOp) -> int:
    return sum(bool(inner.results) for inner in low.ops_in(op.body))
