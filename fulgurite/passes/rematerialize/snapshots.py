"""Protects what backward recomputes from against writes that bump no version.

Eager saves `tanh(x * w)` itself, so its gradient of `w` is right even after `w.data.clamp_()`.
"""

import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Set

from xdsl.ir import Block, SSAValue

from fulgurite.dialects import prim
from fulgurite.dialects.torch import saving
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.interfaces import cost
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


def make_snapshots_movable(block: Block, of: Callable[[SSAValue], bool] = lambda _: True) -> None:
    """For those that an earlier pass has taken without knowing that a copy would not do."""
    for op in functions.ops_of(block):
        if op.operator is saving.snapshot and of(op.operands[0]):
            with Builder.before(op):
                functions.replace_op(op, [saving.snapshot(op.arguments[0], True).ssa])


def take_snapshots(
    joint: Joint,
    backward: Block,
    reads: Reads,
    exposed: Set[SSAValue],
    *,
    movable: bool = False,
    originals: Mapping[Op, Op] | None = None,
) -> None:
    """The caller may write to `exposed`. Other reads see such a write, as they do in eager.

    `originals` has the op of forward that each reader repeats, which knows its checkpoint.
    """
    safe: dict[SSAValue, SSAValue] = {}

    def protected(value: SSAValue) -> SSAValue:
        if value not in safe and (view := producer(value)) and view.parent is backward:
            copy = view.clone({view.operands[0]: protected(view.operands[0])})
            backward.insert_op_after(copy, view)
            safe.update(zip(view.results, copy.results, strict=True))
        elif value not in safe:
            with Builder.before(joint.end_of_forward):
                safe[value] = saving.snapshot(Value(value), movable).ssa
            safe[value].name_hint = value.name_hint
        return safe[value]

    for op, position in reads:
        saved = op.operands[position]
        while (view := producer(saved)) and view.parent is backward and view.operator.is_view:
            saved = view.operands[0]
        root, original = functions.storage_root(saved), (originals or {}).get(op, op)
        is_at_risk = root in exposed and not (op.operator.is_view or saving.is_snapshot(saved))
        if is_at_risk and not enters_checkpoint(root, original):
            op.operands[position] = protected(op.operands[position])


def reads_that_share_work(backward: Block, repeated: Collection[Op]) -> Reads:
    """Every read of a tensor on which a gradient's formula does costly work that is also repeated.

    The gradient of `silu(x) * y` would otherwise evaluate the sigmoid for `x` and for its snapshot.
    """
    first, same, shared = dict[Hashable, Op](), dict[SSAValue, SSAValue](), set[SSAValue]()
    for op in (ops := functions.ops_of(backward) if repeated else []):
        key = op.operator, op.properties["args"], *(same.get(x, x) for x in op.operands)
        if (twin := first.setdefault(key, op)) is op or op.regions:
            continue
        same.update(zip(op.results, twin.results, strict=True))
        if (op in repeated) != (twin in repeated) and _is_costly(op):
            sources = (x for x in functions.ancestors(op.results[0]) if x.parent is backward)
            shared.update(functions.storage_root(x) for source in sources for x in source.operands)
    places = ((op, n, x) for op in (ops if shared else ()) for n, x in enumerate(op.operands))
    return [(op, n) for op, n, x in places if functions.storage_root(x) in shared]


def _is_costly(op: Op) -> bool:
    return prim.kind_of(op) is prim.Kind.POINTWISE and cost(op) > 1


def snapshot_reads(joint: Joint, reads: Reads, exposed: Set[SSAValue]) -> None:
    for block in joint.pullbacks:
        take_snapshots(joint, block, [(op, n) for op, n in reads if op.parent is block], exposed)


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
