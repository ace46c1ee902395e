"""Rules that rewrite ATen ops in `prim` ops, by family."""

from fulgurite.dialects.torch.decompositions import (
    activations,
    arithmetic,
    creation,
    indexing,
    lists,
    losses,
    norms,
    reductions,
    shapes,
)
from fulgurite.dialects.torch.decompositions.base import DECOMPOSITIONS, Declined, decomposition
from fulgurite.ir.defined import discount_built_in

__all__ = [
    "DECOMPOSITIONS",
    "Declined",
    "activations",
    "arithmetic",
    "creation",
    "decomposition",
    "indexing",
    "lists",
    "losses",
    "norms",
    "reductions",
    "shapes",
]

discount_built_in()
