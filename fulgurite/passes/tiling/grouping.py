"""Which sinks share a pass over the tiles, and the order in which a block's ops then run."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from xdsl.ir import Block, Operation, SSAValue

from fulgurite.analysis.tiles import Sink
from fulgurite.ir.op import Effect, Op, effect_of
from fulgurite.passes.tiling.finding import Origins


def groups(
    block: Block, sinks: Sequence[Sink], scores: Origins, online: Collection[SSAValue]
) -> list[list[Sink]]:
    """Those that share a matmul, and wait for equally many passes. `online` waits for one less."""
    ends = {sink.value for sink in sinks}
    passes: defaultdict[SSAValue, int] = defaultdict(int)
    before_effects = 0
    for op in block.ops:
        count = max((passes[x] for x in op.operands), default=0)
        if effect_of(op) is not Effect.NONE:
            count = before_effects = max(count, before_effects)
        passes.update((y, count + (y in ends) - (y in online)) for y in op.results)
    found: list[tuple[int, frozenset[Op], list[Sink]]] = []
    for sink in sinks:
        count, matmuls, members = passes[sink.value], scores[sink.scores], [sink]
        for other in [group for group in found if group[0] == count and group[1] & matmuls]:
            found.remove(other)
            matmuls, members = matmuls | other[1], other[2] + members
        found.append((count, matmuls, members))
    return [members for _, _, members in found]


def restore_order(block: Block) -> None:
    """Move each op ahead of the first one that needs it. Effects keep their order."""
    ops, last_effect = list(block.ops), list[Operation]()
    needs: dict[Operation, list[Operation]] = {}
    for op in ops:
        needs[op] = [x.owner for x in op.operands if isinstance(x.owner, Operation)]
        if effect_of(op) is not Effect.NONE:
            needs[op], last_effect = last_effect + needs[op], [op]
    waiting, placed = ops[::-1], dict[Operation, None]()
    while waiting:
        missing = (x for x in needs[waiting[-1]] if x in needs and x not in placed)
        if (first := next(missing, None)) is None:
            placed[waiting.pop()] = None
        else:
            waiting.append(first)
    for op in placed:
        op.detach()
        block.add_op(op)
