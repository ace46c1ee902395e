"""Functions of one element that StableHLO lacks, and ops that only fill or join."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fulgurite import torch_internals as internals
from fulgurite.dialects import prim
from fulgurite.dialects.prim.elementwise import as_tensors
from fulgurite.dialects.prim.views import reshape_to
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.decompositions.base import axis, promote, widen
from fulgurite.ir.op import Effect, Op
from fulgurite.ir.operator import Rule
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value
from fulgurite.lowering.stablehlo.expansions.base import expansion
from fulgurite.runtime.functions import flatten


def own_expansion(op: Op) -> Rule | None:
    """Of a `prim` op that a user has added."""
    rule = getattr(op.operator, "expansion", None)
    return rule and (lambda out, *operands: rule(*as_tensors(operands)))


def has_only_empty_results(op: Op) -> bool:
    is_empty = (isinstance(y.type, TensorType) and 0 in y.type.shape for y in op.results)
    return bool(op.results) and op.effect is not Effect.OBSERVABLE and all(is_empty)


@expansion("empty.memory_format", "empty_like", "empty_strided", "empty_permuted")
@expansion("new_empty", "new_empty_strided")
def empty_results(outs: Any, *_: Any) -> list[Value]:
    return [prim.full_like(out, False) for out in flatten(outs)]


@expansion("cat")
def _(out: TensorType, parts: Sequence[Value], dim: int) -> Value:
    return prim.cat([x.to(out.dtype) for x in parts if x.numel != 0], axis(out, dim))


@expansion("one_hot")
def _(out: TensorType, x: Value, classes: int) -> Value:
    return prim.eq(reshape_to(x, (*x.shape, 1)), prim.iota(out.shape[-1], out.device))


expansion(prim.sign)(lambda out, x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
expansion(prim.trunc)(lambda out, x: prim.where(x < 0, prim.ceil(x), prim.floor(x)))
expansion(prim.exp2)(lambda out, x: prim.pow(2.0, x))
expansion(prim.log2)(lambda out, x: prim.log(x) / math.log(2))
expansion(prim.log10)(lambda out, x: prim.log(x) / math.log(10))
expansion(prim.atan)(lambda out, x: prim.atan2(x, 1.0))
expansion(prim.asin)(lambda out, x: prim.atan2(x, prim.sqrt((1 - x) * (1 + x))))
expansion(prim.acos)(lambda out, x: prim.atan2(prim.sqrt((1 - x) * (1 + x)), x))


def _half_of_exp(x: Value) -> Value:
    """Finite a little further than `exp(x)` is."""
    root = prim.exp(x * 0.5)
    return root * 0.5 * root


@expansion(prim.cosh)
def _(out: TensorType, x: Value) -> Value:
    return _half_of_exp(x) + _half_of_exp(-x)


@expansion(prim.sinh)
def _(out: TensorType, x: Value) -> Value:
    near_zero = (prim.expm1(x) - prim.expm1(-x)) * 0.5
    return prim.where(prim.abs(x) < 1, near_zero, _half_of_exp(x) - _half_of_exp(-x))


@expansion("signbit")
def _(out: TensorType, x: Value) -> Value:
    return (prim.copysign(1.0, widen(x)) if x.dtype.is_floating_point else x) < False


@expansion("atanh")
def _(out: TensorType, x: Value) -> Value:
    x = promote(x, out.dtype)
    return (prim.log1p(x) - prim.log1p(-x)) * 0.5


@expansion("asinh")
def _(out: TensorType, x: Value) -> Value:
    """Beyond 2**28 the square could overflow, and the 1 beside it is lost anyway."""
    size = prim.abs(x := promote(x, out.dtype))
    near = prim.log1p(size + size * size / (1 + prim.sqrt(1 + size * size)))
    return prim.copysign(prim.where(size < 2**28, near, prim.log(size) + math.log(2)), x)


@expansion("acosh")
def _(out: TensorType, x: Value) -> Value:
    x = promote(x, out.dtype)
    near = prim.log1p(x - 1 + prim.sqrt(x - 1) * prim.sqrt(x + 1))
    return prim.where(x < 2**28, near, prim.log(x) + math.log(2))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    *lower, highest = coefficients
    return functools.reduce(lambda total, c: total * x + c, reversed(lower), highest)  # pyright: ignore


@functools.cache
def _erfc_coefficients(degree: int) -> list[float]:
    """Of `p` in `erfc(x) = t * exp(-x * x) * p(2 * t - 1)`, where `t = 2 / (2 + x)`."""

    def exact(u: Any) -> Any:
        t = (u + 1) / 2
        with internals.on_real_tensors():
            return torch.special.erfcx(torch.from_numpy(2 / t - 2)).numpy() / t

    return np.polynomial.chebyshev.cheb2poly(
        np.polynomial.chebyshev.chebinterpolate(exact, degree)
    ).tolist()


def _erfc_of_magnitude(x: Value) -> Value:
    t = 2 / (2 + prim.abs(x))
    coefficients = _erfc_coefficients(26 if x.dtype == torch.float64 else 11)
    return t * prim.exp(-(x * x)) * _polynomial(2 * t - 1, coefficients)


@expansion(prim.erf)
def _(out: TensorType, x: Value) -> Value:
    """Near zero `1 - erfc(x)` would cancel, so there it is Taylor's series."""
    terms = range(13 if x.dtype == torch.float64 else 6)
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in terms]
    tail = _erfc_of_magnitude(x)
    far = prim.where(x < 0, tail - 1, 1 - tail)
    return prim.where(prim.abs(x) < 0.5, x * _polynomial(x * x, series), far)


@expansion(aten("erfc"))
def _(out: TensorType, x: Value) -> Value:
    x = promote(x, out.dtype)
    tail = _erfc_of_magnitude(x)
    return prim.where(x < 0, 2 - tail, tail)
