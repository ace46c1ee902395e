"""The dialects. Importing this registers their ops and rules."""

from fulgurite.dialects import fusion, loop, mem, nvfuser, prim
from fulgurite.dialects.fusion import verification
from fulgurite.dialects.torch import (
    autograd,
    boundary,
    constants,
    control,
    decompositions,
    flow,
    folds,
    grad,
    gradients,
    library,
    random,
    saving,
    scalars,
    updates,
)
from fulgurite.ir import definitions

__all__ = [
    "autograd",
    "boundary",
    "constants",
    "control",
    "decompositions",
    "definitions",
    "flow",
    "folds",
    "fusion",
    "grad",
    "gradients",
    "library",
    "loop",
    "mem",
    "nvfuser",
    "prim",
    "random",
    "saving",
    "scalars",
    "updates",
    "verification",
]
