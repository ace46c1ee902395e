from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite.dialects.torch import control, outlining
from fulgurite.ir import calls, functions
from fulgurite.ir.contracts import Property
from fulgurite.ir.op import Op


def nested_op(module: ModuleOp) -> Op | None:
    """One that cannot run as it is."""
    ops = (op for op in functions.bodies(module) if op.operator in (calls.call, control.checkpoint))
    return next((op for op in ops if not calls.is_repeated(op)), None)


@dataclass(frozen=True)
class Inline(ModulePass):
    """Replace each `func.call` by the ops of its callee, so that rewrites and kernels can cross it.

    A `torch.checkpoint` is replaced by its ops too. They get its number, for `rematerialize`.
    """

    name = "inline"
    establishes = Property("no call or checkpoint region is left", nested_op)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        outlining.inline(op)


@dataclass(frozen=True)
class Outline(ModulePass):
    """Move the ops marked `{torch.outline = "layer.0"}`, and any between them, into a function.

    The function takes the mark's name up to its first dot. Stretches with equal ops share one.
    """

    name = "outline"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in functions.functions(op):
            for block in functions.blocks(func):
                outlining.outline(op, block)
