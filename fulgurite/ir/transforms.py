"""The rules by which `jvp` and `vmap` rewrite an op. They stand beside each operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from fulgurite.ir.interfaces import Interface
from fulgurite.ir.operator import Operator, Rule
from fulgurite.ir.sizes import Size
from fulgurite.ir.value import Value, is_tensor

# From an argument to its tangent, or to None where that is zero.
TangentOf: TypeAlias = Callable[[Any], Value | None]
# Each group names parameters in which an op is linear together, while the others stay fixed.
Groups: TypeAlias = Sequence[Sequence[str]]

TANGENTS: dict[Operator, Rule] = {}
BATCHING: dict[Operator, Rule] = {}
linear_in = Interface[Groups](())


def linear(operator: Operator, *groups: str) -> None:
    """Declare the groups, as in `linear(add, "a b")` and `linear(mul, "a", "b")`.

    Without any, the op is linear in its first parameter.
    """
    named = [group.split() for group in groups or [operator.parameters[0].name]]
    linear_in.of(operator)(lambda op: named)


def _registering(
    table: dict[Operator, Rule], operators: Sequence[Operator]
) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        table.update(dict.fromkeys(operators, rule))
        return rule

    return register


def tangent(*operators: Operator) -> Callable[[Rule], Rule]:
    """Register `rule(tangent_of, out, *arguments)`, as `fulgurite.tangent` describes it."""
    return _registering(TANGENTS, operators)


def batching(*operators: Operator) -> Callable[[Rule], Rule]:
    """Register `rule(batch, *arguments)`, as `fulgurite.batching` describes it."""
    return _registering(BATCHING, operators)


@attrs.frozen
class Batch:
    """`x in batch` says whether a value has the batch, of `size`, as its first dimension."""

    size: Size
    _repeated: Callable[[Value, Size], Value]
    members: set[Value] = attrs.Factory(set)

    def __contains__(self, argument: object) -> bool:
        return isinstance(argument, Value) and argument in self.members

    def of(self, argument: Any) -> Any:
        """The argument, with the batch as the first dimension of each tensor in it."""
        if isinstance(argument, tuple | list):
            return tuple(map(self.of, argument))
        lacks_it = is_tensor(argument) and argument not in self
        return self._repeated(argument, self.size) if lacks_it else argument


def batched_alike(*operators: Operator) -> None:
    """For an op that works on any rank, once the dimensions that it names count the batch."""
    BATCHING.update({operator: functools.partial(_alike, operator) for operator in operators})


def _alike(operator: Operator, batch: Batch, *arguments: Any) -> Any:
    def shifted(dims: Any) -> Any:
        return dims + (dims >= 0) if isinstance(dims, int) else list(map(shifted, dims))

    named = zip(operator.positions, arguments, strict=True)
    return operator(*(shifted(x) if name.startswith("dim") else batch.of(x) for name, x in named))
