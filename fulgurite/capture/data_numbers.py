"""Python's arithmetic on numbers that depend on data. Sympy would reorder it, and drop errors."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.capture.recorder import Recorder
from fulgurite.ir import sizes
from fulgurite.ir.errors import Undecided

# What Python does with numbers, by its name among `sizes.FUNCTIONS`.
_ARITHMETIC: dict[Any, str] = {
    **{
        getattr(operator, name): name
        for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "abs")
    },
    **{getattr(math, name): name for name in ("trunc", "floor", "ceil")},
    **{abs: "abs", round: "round", torch.sym_float: "float", torch.sym_int: "trunc"},
    **{torch.sym_max: "max", torch.sym_min: "min", torch.sym_sqrt: "sqrt"},
}


def arithmetic(recorder: Recorder, target: Any, operands: Sequence[Any], result: Any) -> Any:
    """PyTorch's `result`, if it is exact for all values, or else a symbol that is defined here."""
    name, given = _ARITHMETIC.get(target), [recorder.fakes.size(x) for x in operands]
    floats = [isinstance(x, float | torch.SymFloat) for x in operands]
    is_float = isinstance(result, float | torch.SymFloat)
    is_partial = name in ("floordiv", "mod", "pow") and sizes.depends_on_data(given[-1])
    if not (is_float or any(floats) or is_partial):
        return result
    is_plain = not any(map(_has_no_text, given))
    if not (name and recorder.data and is_plain and _has_one_type(name, given, floats)):
        raise Undecided(f"it applies {getattr(target, '__name__', target)} to a number from data")
    if name == "floordiv" and sizes.quotient(*given) is not None:
        raise Undecided("it divides by a factor of the dividend, which may be 0")
    return recorder.data.computed("r" if is_float else "m", sizes.call(name, *given))


def _has_one_type(name: str, operands: Sequence[Any], are_floats: Sequence[bool]) -> bool:
    """Whether the Python type of the result is the same for all values."""
    if name != "pow":
        return name not in ("max", "min") or all(are_floats)
    base, power = operands
    is_whole = type(power) is int or (type(power) is float and power.is_integer())
    return (are_floats[0] and is_whole) or (type(base) is float and base > 0)


def _has_no_text(number: Any) -> bool:
    """Sympy has no negative zero, and its NaN and infinities are no floats."""
    if isinstance(number, bool):
        return True
    return isinstance(number, float) and (not math.isfinite(number) or repr(number) == "-0.0")
