"""Whether two threads or two iterations may reduce into one element."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from fulgurite.analysis.indexing import Index
from fulgurite.dialects import loop, low
from fulgurite.dialects.loop import COMBINERS, Affine
from fulgurite.dialects.low import LowOp
from fulgurite.lowering.c.threads import serialize
from fulgurite.lowering.loops.accesses import separates, variable
from fulgurite.lowering.loops.emitter import Emitter


def loops_around(op: LowOp) -> list[LowOp]:
    return list(filter(loop.is_loop, low.parents(op)))


def team_of(spawn: LowOp) -> LowOp:
    team = spawn.operands[0].owner if spawn.operands else None
    if not isinstance(team, LowOp) or team.operator is not loop.team:
        raise low.unsupported(spawn, "a reduction across threads that no loop.team has counted")
    return team


def is_contended(ops: Sequence[LowOp], offsets: Sequence[Index]) -> bool:
    """Whether two threads may reach one offset."""
    shared = {next(reversed(loops_around(op)), None) for op in ops}
    if (outer := shared.pop()) is None or shared or outer.literals[0] == 1:
        return True
    row = variable(outer.body.args[0])
    parts = {frozenset(x for x in offset.terms.items() if x[0] == row) for offset in offsets}
    is_alike = len(ops) == 1 or (len(parts) == 1 and row in offsets[0].terms)
    return not is_alike or not all(separates(offset, row) for offset in offsets)


def serialize_collisions(op: LowOp, offset: Index) -> None:
    """A loop around `op` stays parallel only if its iterations reach different offsets."""
    loops = loops_around(op)
    offset += -offset.constant
    for around in reversed(loops):
        own = variable(around.body.args[0])
        is_linear = own in offset.terms and list(offset.atoms()).count(own) == 1
        if not (is_linear if around is loops[0] else separates(offset, own)):
            serialize(around)
        offset = offset.without(own)


def add_in_memory(
    place: Emitter, buffer: SSAValue, index: Affine, term: SSAValue, reduction: str
) -> None:
    total = place.apply(COMBINERS[reduction], place.load(buffer, index), term)
    place.op(loop.store, buffer, index, total)
