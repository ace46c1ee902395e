"""Sums with a term for each step of a loop, as the gradients of what the steps share are."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite.ir import calls, functions
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.passes.sums.pieces import join_pieces
from fulgurite.passes.sums.products import join_products, move_products_out
from fulgurite.passes.sums.terms import long_sums


@dataclass(frozen=True)
class MergeSums(ModulePass):
    """Make one op of the many like terms of a sum, such as a loop's backward has.

    Slices that are padded with zeros become one `stack`. Matmuls over few rows, such as each step's
    share in a weight's gradient, become one matmul over all of them. Run it after `autodiff`.
    """

    name = "merge-sums"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        shape_env = ShapeEnv(op)
        for func, own in calls.repeated_calls(op).items():
            move_products_out(func, own, shape_env)
        for block in (
            block for func in functions.functions(op) for block in functions.blocks(func)
        ):
            if sums := long_sums(block):
                for terms in sums:
                    join_pieces(terms)
                    join_products(terms, shape_env)
                functions.erase_dead_ops(block)
