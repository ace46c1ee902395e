"""Protects what backward recomputes from against writes that bump no version.

Eager saves `tanh(x * w)` itself, so its gradient of `w` is right even after `w.data.clamp_()`.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Set

from xdsl.ir import Block, SSAValue

from fulgurite.dialects.torch import saving
from fulgurite.dialects.torch.outlining import free_values
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.joint import Joint
from fulgurite.passes.autodiff.partition import Partitioned
from fulgurite.passes.autodiff.saved_by_eager import (
    callers_tensors,
    enters_checkpoint,
    mark_shared,
    snapshot_unshared,
    watched_tensors,
)

# Ops of backward, each with the position of an operand that it repeats forward's ops on.
Reads = list[tuple[Op, int]]


def make_snapshots_movable(block: Block) -> None:
    """For those that an earlier pass has taken without knowing of the budget."""
    for op in functions.ops_of(block):
        if op.operator is saving.snapshot:
            with Builder.before(op):
                functions.replace_op(op, [saving.snapshot(op.arguments[0], True).ssa])


def take_snapshots(
    joint: Joint,
    backward: Block,
    repeated: Iterable[tuple[Op, SSAValue]],
    saved: Collection[SSAValue],
    is_saved_by_eager: Callable[[SSAValue], bool],
    *,
    movable: bool,
) -> None:
    """`repeated` has each op, and its operand, that runs where eager reads a saved result."""
    at_risk: dict[SSAValue, None] = {}
    for op, value in (pair for pair in repeated if not pair[0].operator.is_view):
        while value not in saved and (view := producer(value)) and view.operator.is_view:
            value = view.operands[0]
        root = functions.storage_root(value)
        if value in saved and is_saved_by_eager(root) and not enters_checkpoint(root, op):
            at_risk[value] = None
    for value in filter(lambda x: not saving.is_snapshot(x), at_risk):
        uses = [use for use in value.uses if use.operation.parent is backward]
        with Builder.before(joint.end_of_forward):
            snapshot = saving.snapshot(Value(value), movable).ssa
        snapshot.name_hint = value.name_hint
        for use in uses:
            use.operation.operands[use.index] = snapshot


def snapshot_reads(joint: Joint, reads: Reads, exposed: Set[SSAValue]) -> None:
    """The caller may write to `exposed`."""
    for block in joint.pullbacks:
        own = [(op, op.operands[n]) for op, n in reads if op.parent is block]
        saved = set(free_values(block))
        take_snapshots(joint, block, own, saved, exposed.__contains__, movable=False)


def rewrite_jointly(partitioned: Partitioned, rewrite: Callable[[Joint], Reads]) -> None:
    """For a pass that moves or repeats ops between forward and backward."""
    snapshot_unshared(partitioned)
    joint, given = partitioned.join()
    # Backward has to notice a write to a tensor that eager saves, as eager's does. Meanwhile
    # the return holds those, since the op that makes one may be replaced.
    callers, end = callers_tensors(joint.func), functions.terminator(joint.forward)
    watched = watched_tensors(given, lambda x: callers.get(x, False))
    count = len(end.operands)
    end.operands = [*end.operands, *itertools.chain(*watched.values())]
    reads = rewrite(joint)
    current, end.operands = iter(list(end.operands[count:])), end.operands[:count]
    held = {block: [next(current) for _ in values] for block, values in watched.items()}
    at_risk = {x for x, is_saved in callers_tensors(joint.func).items() if is_saved}
    snapshot_reads(joint, reads, at_risk)
    partitioned.replace(joint.partition(held))
    mark_shared(partitioned)
