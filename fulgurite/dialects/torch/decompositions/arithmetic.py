"""Pointwise arithmetic, comparisons and casts."""

import math
from typing import Any

import torch

from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import HALVES, INTEGERS, converted
from fulgurite.dialects.torch.decompositions.base import (
    as_tensor,
    common_dtype,
    compute_dtype,
    decline_if,
    decomposition,
    fitting,
    is_from_host,
    promote,
    widen,
)
from fulgurite.ir.operator import Rule
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Operand, Value, is_tensor


def _overloads(name: str) -> tuple[str, str]:
    return f"{name}.Tensor", f"{name}.Scalar"


def _pair(out: TensorType, a: Operand, b: Operand) -> tuple[Any, Any]:
    decline_if(not is_tensor(a) and not is_tensor(b))
    return promote(a, out.dtype), promote(b, out.dtype)


def _unrounded(x: Any, dtype: torch.dtype) -> Any:
    """An operand that goes straight to the dtype of the arithmetic, as a loss scale has to."""
    return promote(x, compute_dtype(dtype))


def _device_pair(out: TensorType, a: Operand, b: Operand) -> tuple[Any, Any]:
    """A device's arithmetic rounds its own tensors to the common dtype, but not the host's."""
    decline_if(not is_tensor(a) and not is_tensor(b))
    x, y = (
        (_unrounded if isinstance(x, Value) and is_from_host(x) else promote)(x, out.dtype)
        for x in (a, b)
    )
    return x, y


def _terms(out: TensorType, a: Operand, b: Operand) -> tuple[Any, Any]:
    """The CPU's sum rounds even a Python number to the common dtype."""

    def rounded(x: Any) -> Any:
        if out.device.type != "cpu" or out.dtype not in HALVES or is_tensor(x):
            return x
        is_static = not isinstance(x, Value)
        return converted(x, out.dtype) if is_static else prim.full(x, (), out.dtype, out.device)

    return _device_pair(out, rounded(a), rounded(b))


def _factors(out: TensorType, a: Operand, b: Operand) -> tuple[Any, Any]:
    """The CPU's `mul` and `div` do not round a second operand that has one element."""
    if out.device.type == "cpu" and isinstance(b, Value) and b.is_tensor and b.numel == 1:
        return promote(a, out.dtype), _unrounded(b, out.dtype)
    return _device_pair(out, a, b)


def _same_as(name: str, operator: prim.Pointwise) -> None:
    @decomposition(name, exact_gradient=True)
    def _(out: TensorType, *operands: Value) -> Value:
        decline_if(out.dtype == torch.bool and name in ("abs", "neg", "sign", "sgn"))
        decline_if(out.dtype.is_floating_point and name == "bitwise_not")
        return operator(*(promote(x, out.dtype) for x in operands))


def _rounding(name: str) -> None:
    @decomposition(name, exact_gradient=True)
    def _(out: TensorType, x: Value) -> Value:
        return getattr(prim, name)(widen(x)) if x.dtype.is_floating_point else x


def _comparison(name: str) -> None:
    @decomposition(*_overloads(name))
    def _(out: TensorType, a: Operand, b: Operand) -> Value:
        dtype = common_dtype(a, b)
        return getattr(prim, name)(*(as_tensor(x, dtype, out.device) for x in (a, b)))


def _logic(name: str, operator: prim.Pointwise) -> None:
    @decomposition(*_overloads(f"bitwise_{name}"))
    def _(out: TensorType, a: Operand, b: Operand) -> Value:
        decline_if(out.dtype.is_floating_point)
        return operator(*_pair(out, a, b))

    decomposition(f"logical_{name}")(lambda out, a, b: operator(a.to(out.dtype), b.to(out.dtype)))


for _name in (
    *("neg", "abs", "sign", "sqrt", "rsqrt", "exp", "exp2", "expm1", "erf"),
    *("log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "maximum", "minimum"),
):
    _same_as(_name, getattr(prim, _name))
_same_as("sgn", prim.sign)
_same_as("copysign.Tensor", prim.copysign)
_same_as("bitwise_not", prim.not_)
for _name in ("floor", "ceil", "trunc", "round"):
    _rounding(_name)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_name)
_logic("and", prim.and_)
_logic("or", prim.or_)
_logic("xor", prim.xor)


def _power_of_two(out: TensorType, x: Operand, count: Any) -> int:
    """For a shift by a constant. Any other count might be out of range."""
    decline_if(out.dtype not in INTEGERS or not is_tensor(x) or type(count) is not int)
    decline_if(not 0 <= count < torch.iinfo(out.dtype).max.bit_length())
    return 1 << count


@decomposition(*_overloads("__lshift__"), "bitwise_left_shift.Tensor_Scalar")
def _(out: TensorType, x: Value, count: Any) -> Value:
    factor = _power_of_two(out, x, count)
    return x.to(out.dtype) * factor


@decomposition(*_overloads("__rshift__"), "bitwise_right_shift.Tensor_Scalar")
def _(out: TensorType, x: Value, count: Any) -> Value:
    divisor, x = _power_of_two(out, x, count), x.to(out.dtype)
    return (x & -divisor if out.dtype.is_signed else x) / divisor


@decomposition("logical_not")
def _(out: TensorType, x: Value) -> Value:
    return ~x.to(torch.bool)


@decomposition("isnan")
def _(out: TensorType, x: Value) -> Value:
    return prim.ne(widen(x), widen(x))


@decomposition("isinf")
def _(out: TensorType, x: Value) -> Value:
    decline_if(not x.dtype.is_floating_point)
    return prim.eq(prim.abs(widen(x)), math.inf)


@decomposition("_to_copy", exact_gradient=True)
def _(out: TensorType, x: Value, dtype: Any, layout: Any, device: Any, pin: Any, *_: Any) -> Value:
    decline_if(pin)
    return x.to(out.dtype)


@decomposition("clone")
def _(out: TensorType, x: Value, memory_format: Any) -> Value:
    return x


@decomposition("copy_", "copy")
def _(out: TensorType, old: Value, new: Value, non_blocking: bool) -> Value:
    decline_if(not is_tensor(new) or new.ndim > old.ndim)
    return new


def _times(out: TensorType, x: Any, factor: Operand) -> Any:
    if factor == 1:
        return x
    return (x if is_tensor(x) else as_tensor(x, out.dtype, out.device)) * fitting(factor, out.dtype)


@decomposition(*_overloads("add"), exact_gradient=True)
def _(out: TensorType, a: Operand, b: Operand, alpha: Operand) -> Value:
    x, y = _terms(out, a, b)
    if out.dtype == torch.bool:
        decline_if(alpha != 1)
        return prim.or_(x, y)
    return prim.add(x, _times(out, y, alpha))


def _is_boolean(x: Any) -> bool:
    return x.dtype == torch.bool if is_tensor(x) else isinstance(x, bool)


@decomposition(*_overloads("sub"), exact_gradient=True)
def _subtract(out: TensorType, a: Operand, b: Operand, alpha: Operand) -> Value:
    decline_if(_is_boolean(a) or _is_boolean(b))
    x, y = _terms(out, a, b)
    return prim.sub(x, _times(out, y, alpha))


@decomposition(*_overloads("rsub"), exact_gradient=True)
def _(out: TensorType, a: Operand, b: Operand, alpha: Operand) -> Value:
    return _subtract(out, b, a, alpha)


@decomposition(*_overloads("mul"), exact_gradient=True)
def _(out: TensorType, a: Operand, b: Operand) -> Value:
    return (prim.and_ if out.dtype == torch.bool else prim.mul)(*_factors(out, a, b))


@decomposition(*_overloads("div"), exact_gradient=True)
def _(out: TensorType, a: Operand, b: Operand) -> Value:
    return prim.div(*_factors(out, a, b))


@decomposition("reciprocal")
def _(out: TensorType, x: Value) -> Value:
    return 1 / promote(x, out.dtype)


def _tensor_pair(out: TensorType, a: Operand, b: Operand) -> tuple[Value, Value]:
    # These results jump, so a last bit lost in half precision would show.
    decline_if(out.dtype in (torch.bool, torch.float16, torch.bfloat16))
    return as_tensor(a, out.dtype, out.device), as_tensor(b, out.dtype, out.device)


def _signs_differ(remainder: Value, divisor: Value) -> Value:
    return prim.ne(remainder, 0) & prim.ne(remainder < 0, divisor < 0)


@decomposition(*_overloads("fmod"))
def _(out: TensorType, a: Operand, b: Operand) -> Value:
    return prim.rem(*_tensor_pair(out, a, b))


@decomposition(*_overloads("remainder"), "remainder.Scalar_Tensor")
def _(out: TensorType, a: Operand, b: Operand) -> Value:
    x, y = _tensor_pair(out, a, b)
    remainder = prim.rem(x, y)
    return prim.where(_signs_differ(remainder, y), remainder + y, remainder)


@decomposition("floor_divide", "floor_divide.Scalar")
def _floor_divide(out: TensorType, a: Operand, b: Operand) -> Value:
    x, y = _tensor_pair(out, a, b)
    remainder = prim.rem(x, y)
    borrow = _signs_differ(remainder, y).to(x.dtype)
    if not out.dtype.is_floating_point:
        return x / y - borrow
    # As in Python: exact where `floor(x / y)` would be off by one.
    nearly_whole = (x - remainder) / y - borrow
    whole = prim.floor(nearly_whole)
    whole = prim.where(nearly_whole - whole > 0.5, whole + 1, whole)
    whole = prim.where(prim.eq(nearly_whole, 0), prim.copysign(0.0, x / y), whole)
    return prim.where(prim.eq(y, 0), x / y, whole)


@decomposition("div.Tensor_mode", "div.Scalar_mode")
def _(out: TensorType, a: Operand, b: Operand, rounding_mode: str | None) -> Value:
    if rounding_mode == "floor":
        return _floor_divide(out, a, b)
    quotient = prim.div(*_tensor_pair(out, a, b))
    return prim.trunc(quotient) if rounding_mode and out.dtype.is_floating_point else quotient


# The exponents that ATen treats specially too, which shows at -0.0 and -inf.
_WHOLE_POWERS: dict[Any, Rule] = {
    0: lambda x: prim.full_like(x, 1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}
_FLOAT_POWERS: dict[Any, Rule] = {
    0.5: prim.sqrt,
    -0.5: prim.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@decomposition("pow.Tensor_Scalar")
def _(out: TensorType, x: Value, exponent: Any) -> Value:
    decline_if(isinstance(exponent, Value) or out.dtype == torch.bool)
    x = promote(x, out.dtype)
    if exponent in _WHOLE_POWERS:
        return _WHOLE_POWERS[exponent](x)
    decline_if(not out.dtype.is_floating_point)
    is_general = (out.device.type, out.dtype) == ("cpu", torch.float16) and exponent in (0.5, -0.5)
    if exponent in _FLOAT_POWERS and not is_general:
        return _FLOAT_POWERS[exponent](x)
    return prim.pow(x, as_tensor(fitting(exponent, out.dtype), out.dtype, out.device))


@decomposition("pow.Tensor_Tensor", "pow.Scalar")
def _(out: TensorType, a: Operand, b: Operand) -> Value:
    decline_if(not out.dtype.is_floating_point)
    return prim.pow(*(as_tensor(x, out.dtype, out.device) for x in (a, b)))


def _scaled(out: TensorType, combine: prim.Pointwise, a: Value, b: Value, value: Operand) -> Value:
    """The CPU's kernel scales `a`, and a device's the result. Each overflows somewhere else."""
    if out.device.type == "cpu":
        return combine(_times(out, a, value), b)
    return _times(out, combine(a, b), value)


@decomposition("addcmul")
def _(out: TensorType, x: Value, a: Value, b: Value, value: Operand) -> Value:
    decline_if(out.dtype == torch.bool)
    a, b = _pair(out, a, b)
    return promote(x, out.dtype) + _scaled(out, prim.mul, a, b, value)


@decomposition("addcdiv")
def _(out: TensorType, x: Value, a: Value, b: Value, value: Operand) -> Value:
    decline_if(not b.dtype.is_floating_point)
    a, b = _pair(out, a, b)
    return promote(x, out.dtype) + _scaled(out, prim.div, a, b, value)


@decomposition("lerp.Scalar", "lerp.Tensor")
def _(out: TensorType, start: Value, end: Value, weight: Operand) -> Value:
    decline_if(not out.dtype.is_floating_point)
    start, end = _pair(out, start, end)
    share = as_tensor(weight, out.dtype if is_tensor(weight) else start.dtype, out.device)
    gap = end - start
    return prim.where(prim.abs(share) < 0.5, start + share * gap, end - gap * (1 - share))


@decomposition("where.self", exact_gradient=True)
def _(out: TensorType, condition: Value, a: Operand, b: Operand) -> Value:
    return prim.where(condition.to(torch.bool), *_pair(out, a, b))


@decomposition("masked_fill.Scalar", exact_gradient=True)
def _(out: TensorType, x: Value, mask: Value, value: Operand) -> Value:
    decline_if(mask.dtype != torch.bool)
    return prim.where(mask, fitting(value, out.dtype), widen(x))


@decomposition("clamp", "clamp.Tensor", "hardtanh")
def clamp(out: TensorType, x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = promote(x, out.dtype)
    for bound, beyond in ((low, prim.lt), (high, prim.gt)):
        if bound is not None:
            limit = as_tensor(fitting(bound, out.dtype), out.dtype, out.device)
            replaced = beyond(x, limit)
            if isinstance(bound, Value) or bound != bound:
                replaced |= prim.ne(limit, limit)
            x = prim.where(replaced, limit, x)
    return x


@decomposition("clamp_min", "clamp_min.Tensor")
def _(out: TensorType, x: Value, low: Operand) -> Value:
    return clamp(out, x, low, None)


@decomposition("clamp_max", "clamp_max.Tensor")
def _(out: TensorType, x: Value, high: Operand) -> Value:
    return clamp(out, x, None, high)
