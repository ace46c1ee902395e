"""What passes ask about an op. The answers stand beside each operator's definition.

Besides these, an operator has its `effect`, `is_view` for what its results alias, and a `gradient`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from fulgurite.ir.op import Op, producer
from fulgurite.ir.operator import Operator, Rule
from fulgurite.ir.sizes import Size, normalize

Answer = TypeVar("Answer")


class Interface(Generic[Answer]):
    """`interface(op)` asks. `@interface.of(operator)` registers the `rule(op)` that answers."""

    def __init__(self, otherwise: Answer) -> None:
        self._otherwise, self._rules = otherwise, dict[object, Callable[[Op], Answer]]()

    def of(self, *operators: Operator | type[Operator]) -> Callable[[Rule], Rule]:
        """A class stands for those of its operators that have no rule of their own."""

        def register(rule: Rule) -> Rule:
            self._rules.update(dict.fromkeys(operators, rule))
            return rule

        return register

    def __call__(self, op: Op) -> Answer:
        rule = self._rules.get(op.operator) or self._rules.get(type(op.operator))
        return self._otherwise if rule is None else rule(op)


class Axis(NamedTuple):
    """An index into a view's operand: `start`, plus `step` times the result's index in `dim`."""

    dim: int | None
    step: Size = 1
    start: Size = 0


class IndexMap(tuple[Axis, ...]):
    """Where a view's elements are in its operand, with an axis for each dimension of that."""

    def position(self, index: Sequence[Any], zero: Any = 0) -> tuple[Any, ...]:
        """The indices may be of any type that has `+` and `*`, and whose 0 is `zero`."""

        def along(dim: int | None, step: Size, start: Size) -> Any:
            if dim is None:
                return zero + start
            return index[dim] if (step, start) == (1, 0) else index[dim] * step + start

        return tuple(along(*axis) for axis in self)

    def strides(self, of_operand: Sequence[Size], rank: int) -> tuple[Size, ...]:
        steps = {dim: step * of_operand[source] for source, (dim, step, _) in enumerate(self)}
        return tuple(normalize(steps.get(dim, 0)) for dim in range(rank))


# About how many simple instructions one element of the first result takes.
cost = Interface[Size](0)
# Whether the op raises on some values, as at a bad index or a zero divisor.
may_fail = Interface[bool](False)
# On such an op in a step's backward, or on that function: forward has taken the same indices.
CHECKED = "torch.checked"
# Of a `prim` view. A reshape has none: it keeps the elements in their order.
index_map = Interface[IndexMap | None](None)

FOLDS: dict[Operator, list[Rule]] = {}


def fold(*operators: Operator) -> Callable[[Rule], Rule]:
    """Give `canonicalize` a pattern. It has to keep every bit of the results."""

    def register(pattern: Rule) -> Rule:
        for operator in operators:
            FOLDS.setdefault(operator, []).append(pattern)
        return pattern

    return register


def made_by(value: object, *operators: Operator) -> Sequence[Any] | None:
    """The arguments of the op that defines a value, if that op is of one of `operators`."""
    op = producer(value)
    return op.arguments if op is not None and op.operator in operators else None
