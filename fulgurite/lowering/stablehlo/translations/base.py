"""The table of translations."""

from collections.abc import Callable
from typing import NamedTuple

from fulgurite.dialects.torch.aten import operators_for
from fulgurite.ir.op import Op
from fulgurite.ir.operator import Operator, Rule


class Translation(NamedTuple):
    rule: Rule
    takes: Callable[[Op], object]


TRANSLATIONS: dict[str, Translation] = {}


def translation(
    *operators: Operator | str, takes: Callable[[Op], object] = lambda op: True
) -> Callable[[Rule], Rule]:
    """Register `rule(hlo, out, *arguments)`, for the ops that it `takes`.

    `hlo` is an `Emitter`, and `out` the type of the result, or a tuple of several. Each operand
    comes as a `Tensor`, except that a static scalar is a number.
    """

    def register(rule: Rule) -> Rule:
        for operator in operators_for("translation", operators):
            TRANSLATIONS[operator.name] = Translation(rule, takes)
        return rule

    return register
