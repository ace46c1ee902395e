"""Evaluates sizes and other expressions of the symbols, which come as Python source."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch

from fulgurite.runtime.later import remakeable

# A limit on what a number can grow to, from a short text.
MAX_BITS = 1024


def _math_function(name: str) -> Callable[[Any], Any]:
    plain, symbolic = getattr(math, name), f"__sym_{name}__"
    return lambda x: getattr(x, symbolic)() if hasattr(x, symbolic) else plain(x)


def _pow(base: Any, exponent: Any) -> Any:
    whole = isinstance(base, int) and isinstance(exponent, int)
    if whole and (abs(base).bit_length() - 1) * exponent > MAX_BITS:
        raise OverflowError(f"the power has more than {MAX_BITS} bits")
    return base**exponent


def _round(number: Any, digits: Any = None) -> Any:
    # Rounding an integer computes a power of ten.
    return round(number, max(digits, -MAX_BITS) if isinstance(digits, int) else digits)


PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge")
MATH_FUNCTIONS = (
    *("sqrt", "log2", "sin", "cos", "tan"),
    *("sinh", "cosh", "tanh", "asin", "acos", "atan"),
)
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg", "abs", "and_", "or_")

# Each works on Python numbers and on torch's symbolic ones.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*_OPERATORS, *PREDICATES)},
    **{name: _math_function(name) for name in MATH_FUNCTIONS},
    "not_": torch.sym_not,
    "max": torch.sym_max,
    "min": torch.sym_min,
    "where": lambda condition, a, b: a if condition else b,
    "float": torch.sym_float,
    "trunc": math.trunc,
    "floor": math.floor,
    "ceil": math.ceil,
    "round": _round,
    "pow": _pow,
}
NAMESPACE: dict[str, Any] = {**FUNCTIONS, "inf": math.inf, "nan": math.nan}


@lru_cache(maxsize=1 << 16)
def _compiled(text: str) -> Any:
    return compile(text, "<size>", "eval")


def evaluate(source: str, values: Mapping[str, Any]) -> Any:
    return eval(_compiled(source), NAMESPACE, values)


@remakeable
def evaluator(source: str) -> Callable[[Mapping[str, Any]], Any]:
    code = _compiled(source)
    if any(name not in NAMESPACE for name in code.co_names):
        return lambda values: eval(code, NAMESPACE, values)
    known = eval(code, NAMESPACE)
    return lambda values: known


def broken_assumption(condition: str, values: Mapping[str, Any]) -> Exception:
    return RuntimeError(f"the module assumes {condition}, but its data gives {dict(values)}")
