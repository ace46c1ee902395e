"""Ops on one element at a time. An operand is a tensor or a scalar."""

import functools
import math
from collections.abc import Collection
from typing import Any

import attrs
import torch

from fulgurite.dialects.prim.base import (
    BITS,
    COMPUTED,
    FLOATS,
    NUMBERS,
    STORED,
    Kind,
    Prim,
    check_dtype,
    check_scalar,
    check_tensor,
    primitive,
    scalar_as_tensor,
    tensors_among,
)
from fulgurite.dialects.prim.creation import full_like
from fulgurite.dialects.prim.views import broadcast_to, common_shape
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.op import Parameter
from fulgurite.ir.operator import Rule, gradient, parameters_of
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Operand, Value, is_tensor


@attrs.frozen(eq=False, slots=False, repr=False)
class Pointwise(Prim):
    """Calling it first emits the broadcasts that the op itself would refuse to imply."""

    def __call__(self, *operands: Any, **named: Any) -> Value:
        operands = tuple(self.bind(operands, named))
        if len(shapes := [x.shape for x in tensors_among(operands)]) > 1:
            shape = common_shape(shapes)
            operands = tuple(broadcast_to(x, shape) if is_tensor(x) else x for x in operands)
        return self.emit(operands).values[0]


def _common_type(operands: tuple[Any, ...], dtypes: Collection[torch.dtype]) -> TensorType:
    tensors = tensors_among(operands)
    if not tensors:
        raise InvalidIR("needs a tensor among its operands")
    first = tensors[0].type
    check_dtype(first.dtype, dtypes)
    for operand in operands:
        if not is_tensor(operand):
            check_scalar(operand, first.dtype)
        elif operand.type.data[:3] != first.data[:3]:
            raise InvalidIR(f"needs one shape, dtype and device, got {first} and {operand}")
    return next((tensor.type for tensor in tensors if tensor.grad), first)


def _on_tensors(function: Rule) -> Rule:
    def impl(*operands: Any) -> torch.Tensor:
        like = next(x for x in operands if isinstance(x, torch.Tensor))

        def as_tensor(x: Any) -> torch.Tensor:
            if isinstance(x, torch.Tensor):
                return x
            return scalar_as_tensor(x, like.dtype, like.device)

        return function(*map(as_tensor, operands))

    return impl


def _define(
    name: str,
    function: Rule,
    dtypes: Collection[torch.dtype],
    operands: str,
    vjp: Rule | None,
    result: torch.dtype | None = None,
) -> Pointwise:
    def infer(*arguments: Any) -> TensorType:
        common = _common_type(arguments, dtypes)
        return common if result is None else common.replace(dtype=result)

    parameters = tuple(Parameter(operand, takes_scalar=True) for operand in operands)
    prim = Pointwise(f"prim.{name}", parameters, infer, _on_tensors(function), kind=Kind.POINTWISE)
    if vjp is not None:
        gradient(prim)(vjp)
    return prim


def _unary(name: str, vjp: Rule, dtypes: Collection[torch.dtype] = FLOATS) -> Pointwise:
    return _define(name, getattr(torch, name), dtypes, "x", vjp)


def _binary(name: str, function: Rule, dtypes: Collection[torch.dtype], vjp: Rule) -> Pointwise:
    def with_tensors(grad: Value, out: Value, a: Operand, b: Operand) -> Any:
        return vjp(grad, out, *(x if is_tensor(x) else full_like(out, x) for x in (a, b)))

    return _define(name, function, dtypes, "ab", with_tensors)


def _comparison(name: str) -> Pointwise:
    return _define(name, getattr(torch, name), COMPUTED, "ab", None, torch.bool)


def _flat(grad: Value, out: Value, x: Value) -> Value:
    return full_like(x, 0.0)


neg = _unary("neg", lambda grad, out, x: -grad, NUMBERS)
abs = _unary("abs", lambda grad, out, x: grad * sign(x), NUMBERS)
sign = _unary("sign", _flat, NUMBERS)
floor = _unary("floor", _flat)
ceil = _unary("ceil", _flat)
trunc = _unary("trunc", _flat)
round = _unary("round", _flat)
sqrt = _unary("sqrt", lambda grad, out, x: grad / (2 * out))
rsqrt = _unary("rsqrt", lambda grad, out, x: -0.5 * grad * (out * out * out))
exp = _unary("exp", lambda grad, out, x: grad * out)
exp2 = _unary("exp2", lambda grad, out, x: grad * out * math.log(2))
expm1 = _unary("expm1", lambda grad, out, x: grad * (out + 1))
log = _unary("log", lambda grad, out, x: grad / x)
log2 = _unary("log2", lambda grad, out, x: grad / (x * math.log(2)))
log10 = _unary("log10", lambda grad, out, x: grad / (x * math.log(10)))
log1p = _unary("log1p", lambda grad, out, x: grad / (x + 1))
sin = _unary("sin", lambda grad, out, x: grad * cos(x))
cos = _unary("cos", lambda grad, out, x: grad * -sin(x))
tan = _unary("tan", lambda grad, out, x: grad * (1 + out * out))
asin = _unary("asin", lambda grad, out, x: grad * rsqrt(1 - x * x))
acos = _unary("acos", lambda grad, out, x: grad * -rsqrt(1 - x * x))
atan = _unary("atan", lambda grad, out, x: grad / (x * x + 1))
sinh = _unary("sinh", lambda grad, out, x: grad * cosh(x))
cosh = _unary("cosh", lambda grad, out, x: grad * sinh(x))
tanh = _unary("tanh", lambda grad, out, x: grad * (1 - out * out))
erf = _unary("erf", lambda grad, out, x: 2 / math.sqrt(math.pi) * exp(-(x * x)) * grad)


def _divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _pow_gradient(grad: Value, out: Value, a: Value, b: Value) -> tuple[Value, Value]:
    by_base = where(eq(b, 0), 0, grad * (b * pow(a, b - 1)))
    return by_base, grad * where(eq(a, 0) & (b >= 0), 0, out * log(a))


def _extremum_gradient(grad: Value, a: Value, b: Value, a_loses: Value, b_loses: Value) -> Any:
    shared = where(eq(a, b), grad / 2, grad)
    return where(a_loses, 0, shared), where(b_loses, 0, shared)


add = _binary("add", torch.add, NUMBERS, lambda grad, out, a, b: (grad, grad))
sub = _binary("sub", torch.sub, NUMBERS, lambda grad, out, a, b: (grad, -grad))
mul = _binary("mul", torch.mul, NUMBERS, lambda grad, out, a, b: (grad * b, grad * a))
# For integers both round toward zero, and a zero divisor is an error on the CPU.
div = _binary("div", _divide, NUMBERS, lambda grad, out, a, b: (grad / b, -grad * (a / b / b)))
rem = _binary("rem", torch.fmod, NUMBERS, lambda grad, out, a, b: (grad, -grad * trunc(a / b)))
pow = _binary("pow", torch.pow, FLOATS, _pow_gradient)
atan2 = _binary(
    "atan2",
    torch.atan2,
    FLOATS,
    lambda grad, out, a, b: (grad * b / (a * a + b * b), grad * -a / (a * a + b * b)),
)
copysign = _binary(
    "copysign",
    torch.copysign,
    FLOATS,
    lambda grad, out, a, b: (grad * where(eq(a, 0), 0, out / a), full_like(b, 0.0)),
)
# Both give NaN if either operand is NaN.
maximum = _binary(
    "maximum",
    torch.maximum,
    COMPUTED,
    lambda grad, out, a, b: _extremum_gradient(grad, a, b, a < b, a > b),
)
minimum = _binary(
    "minimum",
    torch.minimum,
    COMPUTED,
    lambda grad, out, a, b: _extremum_gradient(grad, a, b, a > b, a < b),
)

# Bitwise on integers, logical on booleans.
and_ = _define("and", torch.bitwise_and, BITS, "ab", None)
or_ = _define("or", torch.bitwise_or, BITS, "ab", None)
xor = _define("xor", torch.bitwise_xor, BITS, "ab", None)
not_ = _define("not", torch.bitwise_not, BITS, "x", None)

eq, ne, lt, le, gt, ge = map(_comparison, ("eq", "ne", "lt", "le", "gt", "ge"))


def _where_type(condition: Value, a: Operand, b: Operand) -> TensorType:
    check_tensor(condition, (torch.bool,))
    common = _common_type((a, b), COMPUTED)
    if (condition.shape, condition.device) != (common.shape, common.device):
        raise InvalidIR(f"needs one shape and device, got {condition} and {common}")
    return common


def _select(condition: torch.Tensor, a: Any, b: Any) -> torch.Tensor:
    return _on_tensors(functools.partial(torch.where, condition))(a, b)


where = Pointwise(
    "prim.where", parameters_of(_where_type, ("a", "b")), _where_type, _select, kind=Kind.POINTWISE
)


@gradient(where)
def _(grad: Value, out: Value, condition: Value, a: Operand, b: Operand) -> Any:
    return None, where(condition, grad, 0), where(condition, 0, grad)


@primitive("cast", Kind.POINTWISE, lambda x, dtype: x.to(dtype, copy=True))
def cast(x: Value, dtype: torch.dtype) -> TensorType:
    """Convert each element. A cast to a narrower float rounds, even if it is widened again."""
    check_tensor(x)
    check_dtype(dtype, STORED)
    return x.type.replace(dtype=dtype)


@gradient(cast)
def _(grad: Value, out: Value, x: Value, dtype: torch.dtype) -> Value:
    return grad.to(x.dtype)
