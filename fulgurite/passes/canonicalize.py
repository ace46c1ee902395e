"""Local simplifications. Each keeps every bit of a result: NaN, infinity and the sign of zero."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite.ir import functions
from fulgurite.ir.interfaces import FOLDS
from fulgurite.ir.rewrite import apply_patterns


@dataclass(frozen=True)
class Canonicalize(ModulePass):
    """Fold constant tensors into scalars, and shorten chains of views and casts."""

    name = "canonicalize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_patterns(op, FOLDS)
        for func in functions.functions(op):
            functions.erase_dead_ops(func.body.block)
