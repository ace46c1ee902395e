"""A class for each built-in pass. `Default().passes()` lists those of `default`."""

from fulgurite.passes.attention import RecoverAttention
from fulgurite.passes.autodiff import Autodiff
from fulgurite.passes.autodiff.vjp import VJP
from fulgurite.passes.block_softmax import BlockSoftmax
from fulgurite.passes.canonicalize import Canonicalize
from fulgurite.passes.chunk_loss import ChunkLoss
from fulgurite.passes.contractions import SimplifyMatmuls
from fulgurite.passes.cse import CSE
from fulgurite.passes.cuda_graphs import CudaGraphs
from fulgurite.passes.dce import DCE
from fulgurite.passes.decompose import Decompose
from fulgurite.passes.default import Default
from fulgurite.passes.flow import gradients as gradients
from fulgurite.passes.fusion.fuse import Fuse
from fulgurite.passes.inlining import Inline, Outline
from fulgurite.passes.kernels import (
    ConvertToLoops,
    ConvertToNvFuser,
    Distribute,
    Hoist,
    InsertBarriers,
    LoopCSE,
    LoopDCE,
    Prefetch,
    SplitReductions,
    Tile,
)
from fulgurite.passes.lower import Lower, LowerToC, LowerToNvFuser, LowerToTriton, OutlineKernels
from fulgurite.passes.memory.bufferize import Bufferize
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
from fulgurite.passes.transforms.jvp import JVP
from fulgurite.passes.transforms.vmap import Vmap

__all__ = [
    "CSE",
    "DCE",
    "JVP",
    "VJP",
    "Autodiff",
    "BatchSteps",
    "BlockSoftmax",
    "Bufferize",
    "Canonicalize",
    "ChunkLoss",
    "ConvertToLoops",
    "ConvertToNvFuser",
    "CudaGraphs",
    "Decompose",
    "Default",
    "Distribute",
    "Fuse",
    "Hoist",
    "Inline",
    "InsertBarriers",
    "LoopCSE",
    "LoopDCE",
    "Lower",
    "LowerToC",
    "LowerToNvFuser",
    "LowerToTriton",
    "MergeSums",
    "Outline",
    "OutlineKernels",
    "OutlineRepeats",
    "PadProducts",
    "Prefetch",
    "RecoverAttention",
    "Rematerialize",
    "Reuse",
    "Schedule",
    "ScheduleUpdates",
    "SimplifyMatmuls",
    "SplitReductions",
    "Tile",
    "TileScores",
    "UpdateSlices",
    "Vmap",
]
