"""The `torch`, `prim` and `fusion` dialects. Importing this registers their ops and rules."""

from fulgurite.dialects import fusion, prim
from fulgurite.dialects.torch import (
    autograd,
    boundary,
    control,
    decompositions,
    folds,
    gradients,
    head_loss,
    library,
    random,
    saving,
    scalars,
)

__all__ = [
    "autograd",
    "boundary",
    "control",
    "decompositions",
    "folds",
    "fusion",
    "gradients",
    "head_loss",
    "library",
    "prim",
    "random",
    "saving",
    "scalars",
]
