"""Protects what backward recomputes from against writes that bump no version.

Eager saves `tanh(x * w)` itself, so its gradient of `w` is right even after `w.data.clamp_()`.
"""

from collections.abc import Callable, Collection, Iterable

from xdsl.ir import Block, SSAValue

from fulgurite.dialects.torch import saving
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.joint import Joint
from fulgurite.passes.autodiff.saved_by_eager import enters_checkpoint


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
