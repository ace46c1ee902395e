"""The ops that become StableHLO directly. Every other is first rewritten in these."""

from fulgurite.ir.op import Op
from fulgurite.ir.operator import Rule
from fulgurite.lowering.stablehlo.translations import (
    convolutions,
    indexing,
    matmuls,
    prims,
    scalars,
    scans,
    signs,
)
from fulgurite.lowering.stablehlo.translations.base import TRANSLATIONS

__all__ = [
    "convolutions",
    "indexing",
    "matmuls",
    "prims",
    "scalars",
    "scans",
    "signs",
    "translation_of",
]


def translation_of(op: Op) -> Rule | None:
    found = TRANSLATIONS.get(op.name)
    return found.rule if found and found.takes(op) else prims.spelled(op)
