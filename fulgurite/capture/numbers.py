"""The symbolic numbers of a trace, as the IR has them."""

import functools
from typing import Any

from fulgurite.dialects.torch import scalars
from fulgurite.ir import sizes
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.ir.value import Value


class Numbers:
    def __init__(self, shape_env: ShapeEnv) -> None:
        self._shape_env = shape_env
        self.values: dict[Size, Value] = {}

    def read(self, expression: Any) -> Any:
        """Sizes stay expressions. What depends on a float argument is computed from it."""
        expression = sizes.normalize(expression)
        if not any(name.startswith("k") for name in sizes.symbols_in(expression)):
            return expression
        if expression not in self.values:
            if expression.is_Symbol:
                raise Unsupported("it uses a float that is not among its inputs")
            if not isinstance(self._shape_env.hint(expression), float):
                return expression
            operands = [self.read(argument) for argument in expression.args]
            operator = scalars.ARITHMETIC[expression.func.__name__.lower()]
            pairwise = expression.is_Add or expression.is_Mul
            self.values[expression] = (
                functools.reduce(operator, operands) if pairwise else operator(*operands)
            )
        return self.values[expression]
