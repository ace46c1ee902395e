"""The `torch`, `prim` and `fusion` dialects. Importing this registers their ops and rules."""

from fulgurite.dialects import fusion, prim
from fulgurite.dialects.torch import (
    autograd,
    boundary,
    decompositions,
    draws,
    gradients,
    head_loss,
    saving,
    scalars,
)

__all__ = [
    "autograd",
    "boundary",
    "decompositions",
    "draws",
    "fusion",
    "gradients",
    "head_loss",
    "prim",
    "saving",
    "scalars",
]
