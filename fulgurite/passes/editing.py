"""Walking a module, in terms of `Op` and `Value`."""

from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from fulgurite.dialects.torch.aten import as_operator
from fulgurite.ir import foreign, functions
from fulgurite.ir.op import Op
from fulgurite.ir.operator import Operator
from fulgurite.ir.value import Value


def ops(module: ModuleOp, *operators: Operator | str) -> Iterator[Op]:
    """The ops that a pass may rewrite, in order: all, or those of `operators`.

    The module may be changed meanwhile. New ops are left out, and so are those in fusion regions.
    """
    wanted = set(map(as_operator, operators))
    foreign.wrap_all(module, wanted)
    found = functions.bodies(module)
    return (op for op in found if op.parent is not None and (not wanted or op.operator in wanted))


def users(value: Value) -> list[Operation]:
    """The ops that take a value, each once. `func.return` may be among them."""
    return list(dict.fromkeys(functions.users(value.ssa)))
