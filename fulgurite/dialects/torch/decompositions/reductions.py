"""Sums, extrema, variances and softmax."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.dialects import prim
from fulgurite.dialects.prim.combining import LAST_FAN_IN
from fulgurite.dialects.prim.reductions import identity
from fulgurite.dialects.prim.views import broadcast_to, reshape_to
from fulgurite.dialects.torch.decompositions.base import (
    Declined,
    axes,
    axis,
    decline_if,
    decomposition,
    floats,
    positions,
    promote,
    widen,
)
from fulgurite.ir import sizes
from fulgurite.ir.builder import shape_env
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value

Dims = Sequence[int] | int | None


def reduce(operator: prim.Prim, x: Value, dims: Sequence[int]) -> Value:
    dims = [dim for dim in dims if x.shape[dim] != 1]
    return operator(x, dims) if dims else x


def total(x: Value, dims: Sequence[int]) -> Value:
    return reduce(prim.sum, x, dims)


def count(x: Value, dims: Sequence[int]) -> Size:
    return sizes.product(x.shape[dim] for dim in dims)


def mean(x: Value, dims: Sequence[int]) -> Value:
    return total(x, dims) / count(x, dims)


def mean_and_squares(
    x: Value, dims: Sequence[int], dtype: torch.dtype | None = None
) -> tuple[Value, Value]:
    """The mean, and the sum of squared deviations in `dtype`. Two passes, so nothing cancels."""
    # On the CPU a wide sum is free, and makes the mean of equal numbers exactly that number.
    center = mean(x.to(torch.float64) if x.device.type == "cpu" else x, dims).to(x.dtype)
    deviation = x - center
    return center, total((deviation * deviation).to(dtype or x.dtype), dims)


def _running_mean(x: Value, dims: Sequence[int]) -> Value:
    """As Welford's update gives it: it cannot overflow, and is NaN once it passes an infinity."""
    is_last = (prim.eq(positions(x.shape, dim, x.device), x.shape[dim] - 1) for dim in dims)
    passed = prim.where(functools.reduce(prim.and_, is_last), 0, x - x) if dims else 0
    return total(x / count(x, dims) + passed, dims)


@decomposition("sum.dim_IntList", exact_gradient=True)
def _sum(out: TensorType, x: Value, dims: Dims, *_: Any) -> Value:
    x = promote(x, out.dtype)
    x = x if x.dtype.is_floating_point else x.to(torch.int64)
    return reshape_to(total(x, axes(x, dims)), out.shape)


@decomposition("mean.dim", exact_gradient=True)
def _mean(out: TensorType, x: Value, dims: Dims, *_: Any) -> Value:
    decline_if(not out.dtype.is_floating_point)
    return reshape_to(mean(promote(x, out.dtype), axes(x, dims)), out.shape)


decomposition("sum", exact_gradient=True)(lambda out, x, dtype: _sum(out, x, None))
decomposition("mean", exact_gradient=True)(lambda out, x, dtype: _mean(out, x, None))


def _extremum(operator: prim.Prim, *names: str, logical: bool = False) -> None:
    @decomposition(*names)
    def _(out: TensorType, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        # For `any` and `all`, an empty list means no dimension.
        decline_if(logical and dims == ())
        x = x.to(torch.bool) if logical else widen(x)
        return reshape_to(reduce(operator, x, axes(x, dims)), out.shape)


_extremum(prim.amax, "amax", "max")
_extremum(prim.amin, "amin", "min")
_extremum(prim.amax, "any", "any.dim", "any.dims", logical=True)
_extremum(prim.amin, "all", "all.dim", "all.dims", logical=True)


def _along_one(x: Value, dim: int | None) -> tuple[Value, int]:
    """The tensor and its one dimension to reduce. Along a longer one, ATen is about as quick."""
    x, dim = (reshape_to(x, (x.numel,)), 0) if dim is None or not x.ndim else (x, axis(x, dim))
    decline_if(
        x.dtype == torch.bool or sizes.is_symbolic(x.shape[dim]) or x.shape[dim] > LAST_FAN_IN
    )
    return x, dim


@decomposition("prod.dim_int", exact_gradient=True)
def _product(out: TensorType, x: Value, dim: int | None, *_: Any) -> Value:
    x, dim = _along_one(promote(x, out.dtype), dim)
    return reshape_to(prim.reduce([x], dim, [1], [("mul", "a0", "b0")]), out.shape)


decomposition("prod", exact_gradient=True)(lambda out, x, dtype: _product(out, x, None))


def _extremum_and_index(name: str, is_no_better: str) -> None:
    def find(x: Value, dim: int | None) -> Sequence[Value]:
        x, dim = _along_one(widen(x), dim)
        # The first of equals stays, and so does the first NaN. That has a flag of its own: gcc
        # vectorizes no loop that tests what it has just chosen for NaN.
        places = broadcast_to(positions(x.shape, dim, x.device).to(torch.int32), x.shape)
        stays = "or", (is_no_better, "b0", "a0"), "a2"
        combiner = ("where", stays, "a0", "b0"), ("where", stays, "a1", "b1"), ("or", "a2", "b2")
        identities = identity(f"a{name}", x.dtype), 0, False
        return prim.reduce([x, places, prim.ne(x, x)], dim, identities, combiner)[:2]

    @decomposition(f"{name}.dim", exact_gradient=True)
    def _(outs: Sequence[TensorType], x: Value, dim: int, keepdim: bool) -> list[Value]:
        return [reshape_to(found, outs[0].shape) for found in find(x, dim)]

    decomposition(f"arg{name}")(lambda out, x, dim, _: reshape_to(find(x, dim)[1], out.shape))


_extremum_and_index("max", "le")
_extremum_and_index("min", "ge")


def _precise(x: Value) -> Value:
    """The CPU's kernel works in double precision, where no square overflows or vanishes."""
    (x,) = floats(x)
    return x.to(torch.float64) if x.device.type == "cpu" else x


def _variance(out: TensorType, x: Value, dims: Dims, correction: Any, keepdim: bool) -> Value:
    correction = 1 if correction is None else correction
    if isinstance(correction, Value) or correction != int(correction):
        raise Declined
    dtype, x, dims = x.dtype, _precise(x), axes(x, dims)
    freedom = count(x, dims) - int(correction)
    decline_if(shape_env().at_most(freedom, 0))
    squares = mean_and_squares(x, dims)[1]
    if x.dtype == dtype or x.device.type != "cpu":
        # Eager has no sum to overflow. Numbers that large have a finite variance only if equal.
        spread = reduce(prim.amax, x, dims) - reduce(prim.amin, x, dims)
        squares = prim.where(prim.eq(spread, 0), 0, squares)
    return reshape_to(squares / freedom, out.shape)


decomposition("var.correction")(_variance)
decomposition("std.correction")(lambda *arguments: prim.sqrt(_variance(*arguments)))


@decomposition("var_mean.correction")
def _(outs: Sequence[TensorType], x: Value, dims: Dims, *options: Any) -> Any:
    variance = _variance(outs[0], x, dims, *options)
    return variance, reshape_to(_running_mean(_precise(x), axes(x, dims)), outs[1].shape)


@decomposition("linalg_vector_norm")
def _(out: TensorType, x: Value, order: Any, dims: Dims, *_: Any) -> Value:
    decline_if(order not in (1, 2))
    x, dims = promote(x, out.dtype), axes(x, dims)
    if order == 1 or count(x, dims) == 1:
        return reshape_to(total(prim.abs(x), dims), out.shape)
    return reshape_to(prim.sqrt(total(x * x, dims)), out.shape)


@decomposition("logsumexp")
def _(out: TensorType, x: Value, dims: Dims, keepdim: bool) -> Value:
    decline_if(dims == ())
    x, dims = promote(x, out.dtype), axes(x, dims)
    peak = reduce(prim.amax, x, dims)
    peak = prim.where(prim.eq(prim.abs(peak), math.inf), 0, peak)
    return reshape_to(prim.log(total(prim.exp(x - peak), dims)) + peak, out.shape)


def _softmax_and_peak(x: Value, dim: int) -> tuple[Value, Value]:
    (x,), dims = floats(x), axes(x, dim)
    peak = reduce(prim.amax, x, dims)
    weights = prim.exp(x - peak)
    return weights * (1 / total(weights, dims)), peak


@decomposition("_softmax")
def _(out: TensorType, x: Value, dim: int, half_to_float: bool) -> Value:
    return _softmax_and_peak(x, dim)[0]


@decomposition("_safe_softmax")
def _(out: TensorType, x: Value, dim: int, dtype: Any) -> Value:
    decline_if(x.dtype != out.dtype)
    shares, peak = _softmax_and_peak(x, dim)
    return prim.where(prim.eq(peak, -math.inf), 0, shares)


@decomposition("_log_softmax")
def _(out: TensorType, x: Value, dim: int, half_to_float: bool) -> Value:
    (x,), dims = floats(x), axes(x, dim)
    shifted = x - reduce(prim.amax, x, dims)
    return shifted - prim.log(total(prim.exp(shifted), dims))


@decomposition("_softmax_backward_data")
def _(out: TensorType, grad: Value, y: Value, dim: int, dtype: Any) -> Value:
    grad, y = floats(grad, y)
    return y * (grad - total(grad * y, axes(y, dim)))
