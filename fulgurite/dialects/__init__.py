"""The dialects. Importing this registers their ops and rules."""

from fulgurite.dialects import fusion, loop, mem, nvfuser, prim
from fulgurite.dialects.fusion import verification
from fulgurite.dialects.torch import (
    autograd,
    boundary,
    constants,
    control,
    decompositions,
    folds,
    grad,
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
    "constants",
    "control",
    "decompositions",
    "folds",
    "fusion",
    "grad",
    "gradients",
    "head_loss",
    "library",
    "loop",
    "mem",
    "nvfuser",
    "prim",
    "random",
    "saving",
    "scalars",
    "verification",
]
