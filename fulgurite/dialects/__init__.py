"""The `torch`, `prim` and `fusion` dialects. Importing this registers their ops and rules."""

from fulgurite.dialects import fusion, prim
from fulgurite.dialects.torch import (
    autograd,
    boundary,
    control,
    decompositions,
    gradients,
    head_loss,
    random,
    saving,
    scalars,
)

__all__ = [
    "autograd",
    "boundary",
    "control",
    "decompositions",
    "fusion",
    "gradients",
    "head_loss",
    "prim",
    "random",
    "saving",
    "scalars",
]
