from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite import targets
from fulgurite.passes.attention import RecoverAttention
from fulgurite.passes.autodiff import Autodiff
from fulgurite.passes.block_softmax import BlockSoftmax
from fulgurite.passes.canonicalize import Canonicalize
from fulgurite.passes.chunk_loss import ChunkLoss
from fulgurite.passes.contractions import SimplifyMatmuls
from fulgurite.passes.cse import CSE
from fulgurite.passes.decompose import Decompose
from fulgurite.passes.fusion.fuse import Fuse
from fulgurite.passes.inlining import Inline
from fulgurite.passes.lower import Lower
from fulgurite.passes.memory.bufferize import Bufferize, unbufferize
from fulgurite.passes.memory.reuse import Reuse
from fulgurite.passes.memory.schedule import Schedule
from fulgurite.passes.memory.slices import UpdateSlices
from fulgurite.passes.memory.updates import ScheduleUpdates
from fulgurite.passes.pad_matmuls import PadProducts
from fulgurite.passes.rematerialize import Rematerialize
from fulgurite.passes.repeats import OutlineRepeats
from fulgurite.passes.steps import BatchSteps
from fulgurite.passes.sums import MergeSums
from fulgurite.passes.tiling import TileScores


@dataclass(frozen=True)
class Default(ModulePass):
    """The standard pipeline. `target` is `auto` or a target's name; `budget` is rematerialize's."""

    name = "default"

    target: str = "auto"
    budget: float | int | str | None = None

    def __post_init__(self) -> None:
        if self.target != "auto":
            targets.target(self.target)
        Rematerialize(self.budget)

    def passes(self) -> Sequence[ModulePass]:
        return (
            Inline(),
            Canonicalize(),
            RecoverAttention(),
            BatchSteps(self.target),
            ChunkLoss(),
            OutlineRepeats(),
            Autodiff(),
            MergeSums(),
            UpdateSlices(),
            Decompose(self.target),
            Canonicalize(),
            CSE(),
            SimplifyMatmuls(self.target),
            TileScores(self.target),
            Rematerialize(self.budget),
            Canonicalize(),
            CSE(),
            BlockSoftmax(target=self.target),
            PadProducts(),
            Fuse(self.target),
            Schedule(),
            ScheduleUpdates(),
            Lower(self.target),
            Reuse(),
            Bufferize(),
        )

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        unbufferize(op)
        for step in self.passes():
            step.apply(ctx, op)
