"""Walking a module, in terms of `Op` and `Value`."""

from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from fulgurite.analysis.roles import Direction, Role, directions, role_of
from fulgurite.dialects.torch import boundary
from fulgurite.dialects.torch.aten import as_operator
from fulgurite.ir import foreign, functions
from fulgurite.ir.errors import PassFailed
from fulgurite.ir.op import Op, location_of
from fulgurite.ir.operator import Operator
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff import Autodiff
from fulgurite.passes.autodiff.vjp import COTANGENTS


def ops(
    module: ModuleOp, *operators: Operator | str, direction: Direction | None = None
) -> Iterator[Op]:
    """The ops that a pass may rewrite, in order: all, or those of `operators`.

    The module may be changed meanwhile. New ops are left out, and so are those in fusion regions.
    `direction` picks the model's own ops of "forward", or after `autodiff` of "backward".
    """
    wanted = set(map(as_operator, operators))
    foreign.wrap_all(module, wanted)
    found = functions.bodies(module) if direction is None else _ops_of_direction(module, direction)
    return (op for op in found if op.parent is not None and (not wanted or op.operator in wanted))


def _ops_of_direction(module: ModuleOp, direction: Direction) -> list[Op]:
    if direction not in ("forward", "backward"):
        raise ValueError(f"the direction is 'forward', 'backward' or None, got {direction!r}")
    funcs = directions(module)
    if COTANGENTS in module.attributes or "main" not in (func.sym_name.data for func in funcs):
        raise PassFailed("ops have a direction only under a @main that is no joint function")
    if direction == "backward" and (op := Autodiff.establishes.counterexample(module)):
        message = "there is no backward yet; put the pass after 'autodiff', as by insert_pass"
        raise PassFailed(message, location_of(op))
    blocks = {
        block for func in funcs if funcs[func] == direction for block in functions.blocks(func)
    }
    found = (op for op in functions.bodies(module) if op.parent in blocks)
    return [op for op in found if role_of(op) is not Role.PLUMBING and not boundary.is_epilogue(op)]


def users(value: Value) -> list[Operation]:
    """The ops that take a value, each once. `func.return` may be among them."""
    return list(dict.fromkeys(functions.users(value.ssa)))
