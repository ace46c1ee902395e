"""Puts a barrier between a store and a load that another thread of the program may run."""

from xdsl.ir import Block, SSAValue

from fulgurite.dialects import loop, low
from fulgurite.dialects.fusion import Kernel
from fulgurite.lowering.loops.accesses import buffers_of, find
from fulgurite.lowering.loops.emitter import Emitter


def insert_barriers(kernel: Kernel) -> None:
    for spawn in find(low.implementation(kernel, loop.kernel), loop.spawn):
        _synchronize(spawn.body)


def _synchronize(block: Block) -> set[SSAValue]:
    """Returns the buffers that are stored to after the block's last barrier."""
    pending: set[SSAValue] = set()
    for op in low.ops_in(block):
        loaded = buffers_of(find(op, loop.load)) if pending or op.regions else set()
        if pending & loaded:
            Emitter(op).op(loop.barrier)
        if pending & loaded or op.operator is loop.barrier:
            pending = set()
        if op.operator is loop.store:
            pending.add(op.operands[0])
        elif op.regions:
            pending |= (stored := _synchronize(op.body))
            if stored & loaded:  # The next iteration may load it.
                Emitter.at_start(op.body).op(loop.barrier)
    return pending
