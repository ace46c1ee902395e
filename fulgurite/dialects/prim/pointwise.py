"""Ops on one element at a time. An operand is a tensor or a scalar."""

import functools
import math
from typing import Any

import torch

from fulgurite.dialects.prim.base import (
    BITS,
    COMPUTED,
    HALVES,
    NUMBERS,
    STORED,
    Kind,
    check_dtype,
    check_tensor,
    converted,
    primitive,
)
from fulgurite.dialects.prim.creation import full, full_like
from fulgurite.dialects.prim.elementwise import Pointwise, common_type, define, on_tensors
from fulgurite.dialects.prim.views import same_type
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.interfaces import fold, made_by, may_fail
from fulgurite.ir.op import Op
from fulgurite.ir.operator import Rule, gradient, parameters_of
from fulgurite.ir.transforms import linear
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Operand, Value

_SIMPLE: dict[str, Any] = {"cost": 1, "exact": True}


def _unary(name: str, doc: str, vjp: Rule, **facts: Any) -> Pointwise:
    return define(name, doc, getattr(torch, name), vjp, **facts)


def _binary(name: str, doc: str, impl: Rule, vjp: Rule | None, **facts: Any) -> Pointwise:
    return define(name, doc, impl, vjp, operands="ab", **facts)


def _bitwise(name: str, operands: str) -> Pointwise:
    doc, impl = (
        f"Bitwise {name} of integers, logical of booleans.",
        getattr(torch, f"bitwise_{name}"),
    )
    return define(name, doc, impl, operands=operands, dtypes=BITS, **_SIMPLE)


def _comparison(name: str, sign: str) -> Pointwise:
    doc, impl = f"Whether `a {sign} b`.", getattr(torch, name)
    return _binary(name, doc, impl, None, dtypes=COMPUTED, result=torch.bool, **_SIMPLE)


def _flat(grad: Value, out: Value, x: Value) -> Value:
    return full_like(x, 0.0)


neg = _unary("neg", "`-x`.", lambda grad, out, x: -grad, dtypes=NUMBERS, **_SIMPLE)
abs = _unary(
    "abs", "The magnitude.", lambda grad, out, x: grad * sign(x), dtypes=NUMBERS, **_SIMPLE
)
sign = _unary("sign", "-1, 0 or 1, and 0 for NaN.", _flat, dtypes=NUMBERS, **_SIMPLE)
floor = _unary("floor", "Rounds down.", _flat, **_SIMPLE)
ceil = _unary("ceil", "Rounds up.", _flat, **_SIMPLE)
trunc = _unary("trunc", "Rounds toward zero.", _flat, **_SIMPLE)
round = _unary("round", "Rounds to the nearest whole number, and a tie to even.", _flat, exact=True)
# It is not exact: where a kernel falls back to ATen, MKL's may be off in the last bit.
sqrt = _unary("sqrt", "The square root.", lambda grad, out, x: grad / (2 * out))
rsqrt = _unary("rsqrt", "`1 / sqrt(x)`.", lambda grad, out, x: -0.5 * grad * (out * out * out))
exp = _unary("exp", "`e ** x`.", lambda grad, out, x: grad * out)
exp2 = _unary("exp2", "`2 ** x`.", lambda grad, out, x: grad * out * math.log(2))
expm1 = _unary("expm1", "`exp(x) - 1`, accurate near 0.", lambda grad, out, x: grad * (out + 1))
log = _unary("log", "The natural logarithm.", lambda grad, out, x: grad / x)
log2 = _unary("log2", "The logarithm to base 2.", lambda grad, out, x: grad / (x * math.log(2)))
log10 = _unary("log10", "The logarithm to base 10.", lambda grad, out, x: grad / (x * math.log(10)))
log1p = _unary("log1p", "`log(1 + x)`, accurate near 0.", lambda grad, out, x: grad / (x + 1))
sin = _unary("sin", "The sine of radians.", lambda grad, out, x: grad * cos(x))
cos = _unary("cos", "The cosine of radians.", lambda grad, out, x: grad * -sin(x))
tan = _unary("tan", "The tangent of radians.", lambda grad, out, x: grad * (1 + out * out))
asin = _unary("asin", "The inverse sine.", lambda grad, out, x: grad * rsqrt(1 - x * x))
acos = _unary("acos", "The inverse cosine.", lambda grad, out, x: grad * -rsqrt(1 - x * x))
atan = _unary("atan", "The inverse tangent.", lambda grad, out, x: grad / (x * x + 1))
sinh = _unary("sinh", "The hyperbolic sine.", lambda grad, out, x: grad * cosh(x))
cosh = _unary("cosh", "The hyperbolic cosine.", lambda grad, out, x: grad * sinh(x))
tanh = _unary("tanh", "The hyperbolic tangent.", lambda grad, out, x: grad * (1 - out * out))
erf = _unary(
    "erf", "The error function.", lambda grad, out, x: 2 / math.sqrt(math.pi) * exp(-(x * x)) * grad
)


def _divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _pow_gradient(grad: Value, out: Value, a: Value, b: Value) -> tuple[Value, Value]:
    by_base = where(eq(b, 0), 0, grad * (b * pow(a, b - 1)))
    return by_base, grad * where(eq(a, 0) & (b >= 0), 0, out * log(a))


def _extremum_gradient(grad: Value, a: Value, b: Value, a_loses: Value, b_loses: Value) -> Any:
    shared = where(eq(a, b), grad / 2, grad)
    return where(a_loses, 0, shared), where(b_loses, 0, shared)


_ARITHMETIC: dict[str, Any] = {"dtypes": NUMBERS, **_SIMPLE}
add = _binary("add", "`a + b`.", torch.add, lambda grad, out, a, b: (grad, grad), **_ARITHMETIC)
sub = _binary("sub", "`a - b`.", torch.sub, lambda grad, out, a, b: (grad, -grad), **_ARITHMETIC)
mul = _binary(
    "mul", "`a * b`.", torch.mul, lambda grad, out, a, b: (grad * b, grad * a), **_ARITHMETIC
)
div = _binary(
    "div",
    "`a / b`. Integers round toward zero, and a zero divisor is an error on the CPU.",
    _divide,
    lambda grad, out, a, b: (grad / b, -grad * (a / b / b)),
    **_ARITHMETIC | {"cost": 3},
)
rem = _binary(
    "rem",
    "The remainder of `div`, with the sign of `a`.",
    torch.fmod,
    lambda grad, out, a, b: (grad, -grad * trunc(a / b)),
    dtypes=NUMBERS,
    exact=True,
)


@may_fail.of(div, rem)
def _(op: Op) -> bool:
    dtype, divisor = op.values[0].dtype, op.arguments[1]
    return not (dtype.is_floating_point or (type(divisor) is int and converted(divisor, dtype)))


pow = _binary("pow", "`a ** b`.", torch.pow, _pow_gradient)
atan2 = _binary(
    "atan2",
    "The angle of the point `(b, a)`.",
    torch.atan2,
    lambda grad, out, a, b: (grad * b / (a * a + b * b), grad * -a / (a * a + b * b)),
)
copysign = _binary(
    "copysign",
    "The magnitude of `a` with the sign of `b`.",
    torch.copysign,
    lambda grad, out, a, b: (grad * where(eq(a, 0), 0, out / a), full_like(b, 0.0)),
    exact=True,
)
maximum = _binary(
    "maximum",
    "The larger, or NaN if either is.",
    torch.maximum,
    lambda grad, out, a, b: _extremum_gradient(grad, a, b, a < b, a > b),
    dtypes=COMPUTED,
    **_SIMPLE,
)
minimum = _binary(
    "minimum",
    "The smaller, or NaN if either is.",
    torch.minimum,
    lambda grad, out, a, b: _extremum_gradient(grad, a, b, a > b, a < b),
    dtypes=COMPUTED,
    **_SIMPLE,
)

and_, or_, xor = (_bitwise(name, "ab") for name in ("and", "or", "xor"))
not_ = _bitwise("not", "x")
eq, ne, lt, le, gt, ge = map(
    _comparison, ("eq", "ne", "lt", "le", "gt", "ge"), ("==", "!=", "<", "<=", ">", ">=")
)


linear(neg)
linear(add, "a b")
linear(sub, "a b")
linear(mul, "a", "b")
linear(div)


@fold(neg, not_)
def own_inverse(op: Op, x: Value) -> Value | None:
    inner = made_by(x, op.operator)
    return inner[0] if inner else None


@fold(mul, div)
def _by_one(op: Op, x: Any, factor: Any) -> Value | None:
    return x if factor == 1 and not x.grad else None


def _where_type(condition: Value, a: Operand, b: Operand) -> TensorType:
    """`a` where the condition holds, and `b` elsewhere."""
    check_tensor(condition, (torch.bool,))
    common = common_type((a, b), COMPUTED)
    if (condition.shape, condition.device) != (common.shape, common.device):
        raise InvalidIR(f"needs one shape and device, got {condition} and {common}")
    return common


def _select(condition: torch.Tensor, a: Any, b: Any) -> torch.Tensor:
    return on_tensors(functools.partial(torch.where, condition))(a, b)


where = Pointwise(
    "prim.where",
    parameters_of(_where_type, ("a", "b")),
    _where_type,
    _select,
    kind=Kind.POINTWISE,
    **_SIMPLE,
)


@gradient(where)
def _(grad: Value, out: Value, condition: Value, a: Operand, b: Operand) -> Any:
    return None, where(condition, grad, 0), where(condition, 0, grad)


linear(where, "a b")


@primitive("cast", Kind.POINTWISE, lambda x, dtype: x.to(dtype, copy=True), cost=0, exact=True)
def cast(x: Value, dtype: torch.dtype) -> TensorType:
    """Convert each element. A cast to a narrower float rounds, even if it is widened again."""
    check_tensor(x)
    check_dtype(dtype, STORED)
    return x.type.replace(dtype=dtype)


@gradient(cast)
def _(grad: Value, out: Value, x: Value, dtype: torch.dtype) -> Value:
    return grad.to(x.dtype)


linear(cast)
fold(cast)(same_type)


@fold(cast)
def _cast_of_widened(op: Op, x: Value, dtype: torch.dtype) -> Value | None:
    if not (inner := made_by(x, cast)) or x.grad:
        return None
    narrow = inner[0].dtype
    widened = narrow == torch.bool or (narrow in HALVES and x.dtype == torch.float32)
    return inner[0].to(dtype) if widened else None


@fold(cast)
def _cast_of_constant(op: Op, x: Value, dtype: torch.dtype) -> Value | None:
    inner = made_by(x, full)
    if not inner or isinstance(inner[0], Value):
        return None
    return full_like(op.values[0], converted(converted(inner[0], x.dtype), dtype))
