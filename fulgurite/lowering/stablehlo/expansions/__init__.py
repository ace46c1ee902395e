"""Ops in terms of those that have a translation, where `decompose` leaves them to a library."""

from fulgurite.ir.op import Op
from fulgurite.ir.operator import Rule
from fulgurite.lowering.stablehlo.expansions import (
    elementwise,
    matmuls,
    random,
    selection,
    windows,
)
from fulgurite.lowering.stablehlo.expansions.base import EXPANSIONS

__all__ = ["elementwise", "expansion_of", "matmuls", "random", "selection", "windows"]


def expansion_of(op: Op) -> Rule | None:
    if elementwise.has_only_empty_results(op):
        return elementwise.empty_results
    return EXPANSIONS.get(op.name) or elementwise.own_expansion(op)
