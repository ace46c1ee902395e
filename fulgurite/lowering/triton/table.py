"""The table from each kind of scalar to its Triton expression.

Triton's own `/`, `tl.sqrt` and `tl.exp` are approximate in f32, and before 3.9 its `-x` and its
constants lose the sign of a zero. None of them is used where that would show.
"""

import math
from collections.abc import Mapping

import torch

from fulgurite.dialects.prim.base import HALVES, INTEGERS, STORED, scalar_as_tensor
from fulgurite.dialects.prim.elementwise import spelling

TYPES: Mapping[torch.dtype, str] = {
    **{dtype: str(dtype).replace("torch.", "tl.") for dtype in STORED},
    torch.bool: "tl.int1",
}
# In a kernel's signature. Booleans are bytes in memory.
SIGNATURES: Mapping[torch.dtype, str] = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    **{dtype: f"i{8 * dtype.itemsize}" for dtype in INTEGERS},
    **dict.fromkeys((torch.uint8, torch.bool), "u8"),
}

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# CUDA's math library, which eager calls too.
_LIBDEVICE = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "rsqrt", "trunc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
)
_ANY_DTYPE = {
    **{name: f"{{0}} {operator} {{1}}" for name, operator in _OPERATORS.items()},
    "abs": "tl.abs({0})",
    "sign": "({0} > 0).to({type}) - ({0} < 0).to({type})",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "where": "tl.where({0}, {1}, {2})",
}
_FLOAT = {
    **_ANY_DTYPE,
    **{name: f"libdevice.{name}({{0}})" for name in _LIBDEVICE},
    **{name: f"libdevice.{name}({{0}}, {{1}})" for name in ("pow", "atan2", "copysign")},
    "neg": "{0} * -1.0",
    "floor": "tl.floor({0})",
    "ceil": "tl.ceil({0})",
    "round": "libdevice.rint({0})",
    "rem": "libdevice.fmod({0}, {1})",
}
# Triton's `//` and `%` round toward zero. They are undefined for a zero divisor, and for the
# smallest integer over -1.
_SIGNED = {
    **_ANY_DTYPE,
    "neg": "-{0}",
    "not": "~{0}",
    "div": "tl.where({1} == -1, -{0}, {0} // tl.where(({1} == 0) | ({1} == -1), 1, {1}))",
    "rem": "{0} % tl.where(({1} == 0) | ({1} == -1), 1, {1})",
}
_UNSIGNED = {
    **_SIGNED,
    "not": "{0} ^ 255",
    "div": "{0} // tl.where({1} == 0, 1, {1})",
    "rem": "{0} % tl.where({1} == 0, 1, {1})",
}
# By the dtype of the result.
TEMPLATES: Mapping[torch.dtype, Mapping[str, str]] = {
    **dict.fromkeys(INTEGERS, _SIGNED),
    **dict.fromkeys(HALVES, _ANY_DTYPE),
    torch.uint8: _UNSIGNED,
    torch.bool: _ANY_DTYPE | {"not": "~{0}", "maximum": "{0} | {1}", "minimum": "{0} & {1}"},
    torch.float64: _FLOAT | {"div": "{0} / {1}", "sqrt": "libdevice.sqrt({0})"},
    torch.float32: _FLOAT
    | {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})", "uniform": "uniform({0}, {1})"},
}


def template(op: str, dtype: torch.dtype) -> str | None:
    return TEMPLATES.get(dtype, {}).get(op) or spelling(op, "triton")


def apply(op: str, dtype: torch.dtype, *operands: str) -> str:
    """`operands` must be names, or need no parentheses for another reason."""
    return (template(op, dtype) or TEMPLATES[dtype][op]).format(*operands, type=TYPES[dtype])


def convert(operand: str, source: torch.dtype, target: torch.dtype) -> str:
    """As in eager, half precision is reached and left through f32."""
    if source == target:
        return operand
    if source in HALVES:
        return convert(f"{operand}.to(tl.float32)", torch.float32, target)
    if target in HALVES:
        return f"{convert(operand, source, torch.float32)}.to({TYPES[target]})"
    if target == torch.bool:
        return f"({operand} != 0)"
    if source.is_floating_point and target.itemsize < 4:
        # Out of range this wraps, where a direct cast is undefined.
        operand += ".to(tl.int64)" if target == torch.uint8 else ".to(tl.int32)"
    return f"{operand}.to({TYPES[target]})"


def constant(value: bool | int | float, dtype: torch.dtype, shape: tuple[int, ...] = ()) -> str:
    if dtype in HALVES:
        return convert(constant(value, torch.float32, shape), torch.float32, dtype)
    if dtype in (torch.float32, torch.float64):
        number = scalar_as_tensor(value, dtype, torch.device("cpu")).item()
        if number == 0 and math.copysign(1, number) < 0:
            bits = 8 * dtype.itemsize
            sign = f"tl.full({shape}, {-(2 ** (bits - 1))}, tl.int{bits})"
            return f"{sign}.to({TYPES[dtype]}, bitcast=True)"
        text = repr(number) if math.isfinite(number) else f'float("{number}")'
    else:
        text = repr(scalar_as_tensor(value, dtype, torch.device("cpu")).item())
    return f"tl.full({shape}, {text}, {TYPES[dtype]})"
