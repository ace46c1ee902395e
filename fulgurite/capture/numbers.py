"""The symbolic numbers of a trace, as the IR has them."""

import functools
from typing import Any

import sympy

from fulgurite.dialects.torch import scalars
from fulgurite.ir import sizes
from fulgurite.ir.errors import Undecided, Unsupported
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
        if sizes.depends_on_data(expression):
            self._require_divisors(expression)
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

    def _require_divisors(self, expression: Size) -> None:
        """A gradient formula has a case for 0, which it skips if it cannot tell, as in `var`."""
        for call in expression.atoms(sympy.Function):
            divisor = call.args[-1]
            divides = call.func.__name__ in ("truediv", "floordiv", "mod")
            is_doubtful = divides and sizes.depends_on_data(divisor)
            if is_doubtful and not self._shape_env.proves_at_most(1, divisor):
                raise Undecided("it divides by a number that depends on data, and may be 0")
