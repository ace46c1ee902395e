from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite.dialects.torch.outlining import erase_unused_functions
from fulgurite.ir import functions


@dataclass(frozen=True)
class DCE(ModulePass):
    """Erase ops whose results go unused, and functions that @main does not need.

    Random ops, writes and custom ops stay.
    """

    name = "dce"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in functions.functions(op):
            for block in reversed(functions.blocks(func)):
                functions.erase_dead_ops(block)
        erase_unused_functions(op)
