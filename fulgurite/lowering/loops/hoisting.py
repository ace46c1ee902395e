"""Loop-invariant code motion."""

from fulgurite.dialects import loop, low
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.low import LowOp
from fulgurite.ir.op import Effect
from fulgurite.lowering.loops.accesses import WRITES, buffers_of, find
from fulgurite.lowering.loops.emitter import Emitter


def hoist(kernel: Kernel) -> None:
    hoist_in(low.implementation(kernel, loop.kernel))


def hoist_in(top: LowOp) -> None:
    # Inner loops first, so that an op moves out as far as it can.
    for op in reversed(find(top, loop.parallel, loop.for_)):
        if op.literals[0] not in (0, 1):
            _hoist_from(op)


def _hoist_from(around: LowOp) -> None:
    """A kernel has no empty tensors, so every load and check in a loop does run."""
    written, varying = buffers_of(find(around, *WRITES)), set[object](around.body.args)
    outside = Emitter(around)
    for op in low.ops_in(around.body):
        if op.operator is loop.load:
            may_move = op.operands[0] not in written
        else:
            may_move = op.operator.effect is Effect.NONE or op.operator is loop.check
        if may_move and varying.isdisjoint(op.operands):
            outside.insert(op)
        else:
            varying.update(op.results)
