"""Walking and changing a module, in terms of `Op` and `Value`."""

from collections.abc import Iterator, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from fulgurite.dialects.torch.aten import aten, find, view
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.op import Op, location_of
from fulgurite.ir.operator import Operator
from fulgurite.ir.value import Value
from fulgurite.ir.verifier import type_mismatch


def as_operator(given: Operator | str) -> Operator:
    if isinstance(given, str):
        return find(given) or aten(given)
    if not isinstance(given, Operator):
        raise TypeError(f'expected an operator, such as aten("mm") or prim.add, got {given!r}')
    return given


def operators_for(decorator: str, given: Sequence[Operator | str]) -> list[Operator]:
    """The arguments of a decorator, which would do nothing if it had none or stood bare."""
    if not given:
        raise TypeError(f'{decorator} needs the operators to match, as in @{decorator}(aten("mm"))')
    return list(map(as_operator, given))


def ops(module: ModuleOp, *operators: Operator | str) -> Iterator[Op]:
    """The ops that a pass may rewrite, in order: all, or those of `operators`.

    The module may be changed meanwhile. New ops are left out, and so are those in fusion regions.
    """
    wanted = set(map(as_operator, operators))
    found = functions.bodies(module)
    return (op for op in found if op.parent is not None and (not wanted or op.operator in wanted))


def users(value: Value) -> list[Operation]:
    """The ops that take a value, each once. `func.return` may be among them."""
    return list(dict.fromkeys(functions.users(value.ssa)))


def replace(op: Op, values: Value | Sequence[Value]) -> None:
    """Use `values` in place of the op's results, and erase it. Their types must be the same."""
    given: Sequence[Any] = values if isinstance(values, tuple | list) else [values]
    with Builder.before(op) as builder:
        if not all(isinstance(value, Value) for value in given):
            problem = f"must be values, got {values!r}"
        elif any(value.ssa.owner is op for value in given):
            problem = "cannot be its own result"
        else:
            types = [value.ssa.type for value in given]
            difference = type_mismatch(types, op.result_types, builder.facts)
            problem = difference and f"is {difference}"
        if problem:
            raise InvalidIR(f"the replacement for {op.name} {problem}", location_of(op))
        # Equal sizes may be spelled differently.
        pairs = zip(given, op.values, strict=True)
        fitted = [view(new, old.shape) if new.is_tensor else new for new, old in pairs]
    functions.replace_op(op, [value.ssa for value in fitted])
