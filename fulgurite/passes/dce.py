from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite.dialects import fusion
from fulgurite.ir import functions
from fulgurite.ir.literals import FunctionRef


@dataclass(frozen=True)
class DCE(ModulePass):
    """Erase ops whose results go unused, and functions that @main does not need.

    Random draws, writes and custom ops stay.
    """

    name = "dce"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in functions.functions(op):
            functions.erase_dead_ops(func.body.block)
        erase_unused_functions(op)


def erase_unused_functions(module: ModuleOp) -> None:
    by_name = {func.sym_name.data: func for func in functions.all_functions(module)}
    waiting = ["main"] if "main" in by_name else list(by_name)
    while waiting:
        if func := by_name.pop(waiting.pop(), None):
            firsts = (op.literals[0] for op in functions.body(func) if op.literals)
            waiting += [first.name for first in firsts if isinstance(first, FunctionRef)]
    for func in by_name.values():
        module.body.block.erase_op(func)
    fusion.erase_unused_kernels(module)
