"""Chooses what forward saves, and recomputes the rest in backward."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fulgurite.dialects.torch import flow
from fulgurite.dialects.torch.outlining import free_values, inline_layers
from fulgurite.dialects.torch.saving import is_packed
from fulgurite.ir import functions
from fulgurite.ir.builder import CHECKPOINT
from fulgurite.ir.op import module_of
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.passes.autodiff.joint import Joint
from fulgurite.passes.autodiff.partition import Partitioned
from fulgurite.passes.autodiff.repeated import Repeated
from fulgurite.passes.autodiff.saved_by_eager import (
    callers_tensors,
    mark_shared,
    snapshot_unshared,
    watched_tensors,
)
from fulgurite.passes.rematerialize.budget import meet_budget, parse_budget
from fulgurite.passes.rematerialize.cheap import without_cheap_recomputations
from fulgurite.passes.rematerialize.costs import Costs
from fulgurite.passes.rematerialize.crossing import inline_if_compared_across_calls
from fulgurite.passes.rematerialize.cut import Network
from fulgurite.passes.rematerialize.gathers import Gathers
from fulgurite.passes.rematerialize.moving import Recomputer, offer_compressed_residuals
from fulgurite.passes.rematerialize.pinning import pin_compared_values
from fulgurite.passes.rematerialize.snapshots import (
    make_snapshots_movable,
    reads_that_share_work,
    take_snapshots,
)


@dataclass(frozen=True)
class Rematerialize(ModulePass):
    """Choose what forward saves by a minimum cut, and recompute the rest in backward.

    By default it recomputes checkpoint regions, and what fits into kernels that backward runs
    anyway. `budget` is a fraction of what the default saves, such as 0.5, or a size, such as
    "4GiB". To meet it, library calls and all-gathers are repeated too, at the least added work.
    What is compared with itself, such as the operand of a maximum, is pinned: evaluated once.
    """

    name = "rematerialize"
    requires = ("autodiff",)

    budget: float | int | str | None = None

    def __post_init__(self) -> None:
        if self.budget is not None:
            parse_budget(self.budget)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.budget is not None:
            inline_layers(op)  # Under a budget, the layers give way one at a time.
        inline_if_compared_across_calls(op)
        found = Partitioned.all_in(op)
        for func in flow.calls_in_regions(op) if found else functions.functions(op):
            pin_compared_values([func.body.block])
        for partitioned in found:
            self._rewrite(op, partitioned)

    def _rewrite(self, op: ModuleOp, partitioned: Partitioned) -> None:
        if self.budget is not None:
            make_snapshots_movable(partitioned.forward.body.block)
        snapshot_unshared(partitioned)
        joint, given = partitioned.join()
        callers = callers_tensors(joint.func)
        for repeated in Repeated.all_in(joint.blocks, callers):
            inner = repeated.join(op)
            self._choose(inner, repeated.saved_by_eager(), repeated.exposed)
            repeated.replace(inner)
        costs = self._choose(joint, callers, set(filter(callers.get, callers)))
        # Backward has to notice a write to a tensor that eager saves, as eager's does.
        is_watched = costs.is_saved_by_eager if self.budget is None else costs.is_saved_argument
        partitioned.replace(joint.partition(watched_tensors(given, is_watched)))
        # A copy of each quantized weight would take as much as the model does.
        make_snapshots_movable(partitioned.forward.body.block, is_packed)
        mark_shared(partitioned)

    def _choose(
        self, joint: Joint, callers: Mapping[SSAValue, bool], exposed: Set[SSAValue]
    ) -> Costs:
        """Move what is not to be saved into the pullbacks. The caller may write to `exposed`."""
        forward, blocks = joint.forward, joint.pullbacks
        for block in (*blocks, forward):
            functions.erase_dead_ops(block)
        pin_compared_values([forward, *blocks])
        in_eagers_forward = set(functions.ops_of(forward))
        for block in blocks:
            offer_compressed_residuals(block, forward)
            functions.erase_dead_ops(block)
        costs = Costs(joint, callers, ShapeEnv(module_of(joint.func)))
        needed = list(dict.fromkeys(x for block in blocks for x in free_values(block)))
        gathers = Gathers(joint, self.budget)
        costs.gathers = gathers.repeatable
        if not gathers.agree_on(saved := self._cut(needed, costs)):
            costs.gathers = gathers.repeatable
            try:
                saved = self._cut([*needed, *gathers.operands()], costs)
            except ValueError as error:
                error.add_note("It may repeat only the all-gathers that another rank has chosen.")
                raise
        recomputer = Recomputer(saved)
        places = [gathers.places(block, saved) for block in blocks]
        for block, repeats in zip(blocks, places, strict=True):
            pairs = recomputer.complete(block, repeats).items()
            originals = {copy: op for copy, op in pairs if op in in_eagers_forward}
            reads = [(copy, n) for copy in originals for n in range(len(copy.operands))]
            # A checkpoint repeats its ops in eager too, on the caller's own tensors.
            ours = {copy for copy, op in originals.items() if CHECKPOINT not in op.attributes}
            reads += reads_that_share_work(block, ours)
            movable = self.budget is not None
            take_snapshots(joint, block, reads, exposed, movable=movable, originals=originals)
            functions.erase_dead_ops(block)
        return costs

    def _cut(self, needed: Sequence[SSAValue], costs: Costs) -> Collection[SSAValue]:
        network = Network(needed, costs.fuses_or_must)
        saved = without_cheap_recomputations(*network.walk(network.cut(costs.of_saving)), costs)
        return saved if self.budget is None else meet_budget(self.budget, needed, saved, costs)
