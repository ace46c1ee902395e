"""The table from each kind of scalar to its C expression."""

import math
from collections.abc import Mapping

import torch

from fulgurite.dialects.prim.base import HALVES
from fulgurite.dialects.prim.elementwise import spelling
from fulgurite.ir.literals import ENUM_NAMES

# In memory.
STORAGE_TYPES: Mapping[torch.dtype, str] = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "uint16_t",
    torch.bfloat16: "uint16_t",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "uint8_t",
}
# In registers, where these are as wide as a float, so that one vector loop handles both.
TYPES = {**STORAGE_TYPES, torch.bool: "int32_t", **dict.fromkeys(HALVES, "uint32_t")}

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_LIBRARY = (
    *("sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "floor", "ceil"),
    *("trunc", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
)
_ANY_DTYPE = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()},
    "neg": "-{0}",
    "sign": "({0} > 0) - ({0} < 0)",
    "where": "{0} ? {1} : {2}",
    "uniform": "uniform({0}, {1})",
}
_FLOAT = {
    **_ANY_DTYPE,
    **{name: f"{name}{{f}}({{0}})" for name in _LIBRARY},
    **{name: f"{name}{{f}}({{0}}, {{1}})" for name in ("atan2", "copysign")},
    # gcc turns a constant exponent of 0.5 into a square root, which is wrong at -inf and -0.0.
    "pow": "pow{f}({1} == 0.5 && ({0} == 0 || {0} == -INFINITY) ? fabs{f}({0}) : {0}, {1})",
    "abs": "fabs{f}({0})",
    "round": "nearbyint{f}({0})",
    "rsqrt": "1 / sqrt{f}({0})",
    "div": "{0} / {1}",
    "rem": "fmod{f}({0}, {1})",
    "maximum": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    "minimum": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
}
_INTEGER = {
    **_ANY_DTYPE,
    "abs": "{0} < 0 ? -{0} : {0}",
    "not": "~{0}",
    # A zero divisor has been reported by now. The smallest integer over -1 would trap too.
    "div": "{1} == 0 || {1} == -1 ? -{0} : {0} / {1}",
    "rem": "{1} == 0 || {1} == -1 ? 0 : {0} % {1}",
    "maximum": "{0} > {1} ? {0} : {1}",
    "minimum": "{0} < {1} ? {0} : {1}",
}
TEMPLATES: Mapping[torch.dtype, Mapping[str, str]] = {
    **dict.fromkeys(TYPES, _INTEGER),
    torch.bool: _INTEGER | {"not": "!{0}"},
    torch.float64: _FLOAT,
    torch.float32: _FLOAT | {name: f"{name}_f32({{0}})" for name in ("exp", "tanh", "erf")},
}


def template(op: str, dtype: torch.dtype) -> str | None:
    return TEMPLATES.get(dtype, {}).get(op) or spelling(op, "c")


def apply(op: str, dtype: torch.dtype, *operands: str) -> str:
    """`operands` must be names, or need no parentheses for another reason."""
    return (template(op, dtype) or TEMPLATES[dtype][op]).format(
        *operands, f="f" if dtype == torch.float32 else ""
    )


def convert(operand: str, source: torch.dtype, target: torch.dtype) -> str:
    if source in HALVES:
        operand = f"from_{ENUM_NAMES[source]}({operand})"
    if target in HALVES:
        return f"to_{ENUM_NAMES[target]}({operand})"
    if target == torch.bool:
        return f"{operand} != 0"
    if source.is_floating_point and target.itemsize < 4:
        # Out of range this wraps, as in eager, where a direct cast is undefined.
        operand = f"({'int64_t' if target == torch.uint8 else 'int32_t'}){operand}"
    return f"({TYPES[target]}){operand}"


def constant(value: bool | int | float) -> str:
    if isinstance(value, float):
        if math.isfinite(value):
            return repr(value)
        sign = "-" if math.copysign(1, value) < 0 else ""
        return sign + ("NAN" if math.isnan(value) else "INFINITY")
    return str(int(value)) if abs(value) < 2**63 else f"(int64_t){value % 2**64}u"
