"""Cheaper ways to the result of a matmul."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite.ir import functions
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.passes.contractions.depthwise import CONVOLUTIONS, write_out_if_depthwise
from fulgurite.passes.contractions.ordering import reorder
from fulgurite.passes.contractions.thin import write_out_if_thin
from fulgurite.passes.tiling.finding import product_of


@dataclass(frozen=True)
class SimplifyMatmuls(ModulePass):
    """Contract in a cheaper order, and write out the matmuls that are too thin for a library.

    A large product that is only scaled, squared and summed, as each example's gradient is for its
    norm, is never built. A matmul with a side of at most 4 becomes ops that `target` fuses, and
    on the CPU so does a depthwise `conv1d` of at most 4 taps. Run it after `decompose`.
    """

    name = "simplify-matmuls"

    target: str = "auto"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        shape_env = ShapeEnv(op)
        for func in functions.functions(op):
            changed = False
            for inner in functions.body(func):
                if inner.parent is not None and product_of(inner):
                    changed |= reorder(inner, shape_env)
            if changed:
                functions.erase_dead_ops(func.body.block)
            for inner in functions.body(func):
                if inner.operator in CONVOLUTIONS:
                    write_out_if_depthwise(inner, self.target, shape_env)
                else:
                    write_out_if_thin(inner, self.target, shape_env)
