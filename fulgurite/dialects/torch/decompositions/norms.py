"""Layer, RMS, group and batch normalization."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.dialects import prim
from fulgurite.dialects.prim.views import reshape_to
from fulgurite.dialects.torch.decompositions.base import (
    along,
    decline_if,
    decomposition,
    floats,
    widen,
)
from fulgurite.dialects.torch.decompositions.reductions import count, mean, mean_and_squares, total
from fulgurite.ir import sizes
from fulgurite.ir.builder import shape_env
from fulgurite.ir.sizes import Shape
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value

Types = Sequence[TensorType]
Optional = Value | None
# Eager's running mean cannot overflow, and nor can a sum of numbers divided by this. A power of two
# changes no digit, but for those of squares that vanish beside an `eps` of at least the second.
_SHRINKAGE, _MIN_EPS = 2.0**32, 1e-12


def _check_dtypes(x: Value, *parameters: Optional, mixes_on_cuda: bool = True) -> None:
    """ATen refuses some mixtures, so only those that it always takes are compiled."""
    dtypes = {parameter.dtype for parameter in parameters if parameter is not None}
    decline_if(not x.dtype.is_floating_point or len(dtypes) > 1)
    mixes = mixes_on_cuda or x.device.type == "cpu"
    decline_if(dtypes and dtypes != {x.dtype} and not (mixes and dtypes == {widen(x).dtype}))


def _affine(x: Value, weight: Optional, bias: Optional = None) -> Value:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _statistics(x: Value, dims: Sequence[int], eps: Any) -> tuple[Value, Value, Value]:
    """The mean, the inverse standard deviation and the sum of squared deviations."""
    if x.device.type != "cpu" and isinstance(eps, float) and eps >= _MIN_EPS:
        center, squares = mean_and_squares(x * (1 / _SHRINKAGE), dims)
        center, squares = center * _SHRINKAGE, squares * _SHRINKAGE**2
    else:
        center, squares = mean_and_squares(x, dims)
    return center, prim.rsqrt(squares / count(x, dims) + eps), squares


def _row_statistics(x: Value, dims: Sequence[int], eps: Any) -> tuple[Value, Value]:
    """The CPU's layer and group norms give NaN where the square of a single element overflows."""
    if x.device.type != "cpu":
        return _statistics(x, dims, eps)[:2]
    center, wide = mean_and_squares(x, dims, torch.float64)
    scale = prim.rsqrt(wide.to(x.dtype) / count(x, dims) + eps)
    return center, prim.where(wide + (center * center).to(wide.dtype) < math.inf, scale, math.nan)


def _input_gradient(grad: Value, normal: Value, scale: Value, dims: Sequence[int]) -> Value:
    """Through `normal = (x - mean) * scale`, where both statistics depend on `x`."""
    return (grad - mean(grad, dims) - normal * mean(grad * normal, dims)) * scale


def _shaped(outs: Sequence[Any], values: Sequence[Value]) -> list[Optional]:
    return [
        reshape_to(value, out.shape) if isinstance(out, TensorType) else None
        for out, value in zip(outs, values, strict=True)
    ]


def _trailing(x: Value, shape: Shape) -> tuple[range, range]:
    return range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)


@decomposition("native_layer_norm")
def _(outs: Types, x: Value, shape: Shape, weight: Optional, bias: Optional, eps: float) -> Any:
    _check_dtypes(x, weight, bias, mixes_on_cuda=False)
    x = widen(x)
    center, scale = _row_statistics(x, _trailing(x, shape)[1], eps)
    return _shaped(outs, (_affine((x - center) * scale, weight, bias), center, scale))


@decomposition("native_layer_norm_backward")
def _(
    outs: Types, grad: Value, x: Value, shape: Shape, center: Value, scale: Value, *rest: Any
) -> Any:
    weight, _bias, _mask = rest
    grad, x, center, scale = floats(grad, x, center, scale)
    rows, columns = _trailing(x, shape)
    normal = (x - center) * scale
    by_input = _input_gradient(_affine(grad, weight), normal, scale, columns)
    return _shaped(outs, (by_input, total(grad * normal, rows), total(grad, rows)))


@decomposition("_fused_rms_norm")
def _(outs: Types, x: Value, shape: Shape, weight: Optional, eps: float | None) -> Any:
    _check_dtypes(x, weight)
    x = widen(x)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    scale = prim.rsqrt(mean(x * x, _trailing(x, shape)[1]) + eps)
    return _shaped(outs, (_affine(x * scale, weight), scale))


@decomposition("_fused_rms_norm_backward")
def _(
    outs: Types, grad: Value, x: Value, shape: Shape, scale: Value, weight: Any, mask: Any
) -> Any:
    grad, x, scale = floats(grad, x, scale)
    rows, columns = _trailing(x, shape)
    normal = x * scale
    scaled = _affine(grad, weight)
    by_input = (scaled - normal * mean(scaled * normal, columns)) * scale
    return _shaped(outs, (by_input, total(grad * normal, rows)))


def _grouped(batch: Any, channels: Any, pixels: Any, groups: int) -> Shape:
    return batch, groups, sizes.call("floordiv", channels, groups), pixels


def _per_group(parameter: Optional, shape: Shape) -> Optional:
    return None if parameter is None else reshape_to(parameter, (*shape[1:3], 1))


@decomposition("native_group_norm")
def _(outs: Types, x: Value, weight: Optional, bias: Optional, *layout_and_eps: Any) -> Any:
    _check_dtypes(x, weight, bias, mixes_on_cuda=False)
    *layout, eps = layout_and_eps
    x = reshape_to(widen(x), _grouped(*layout))
    center, scale = _row_statistics(x, (2, 3), eps)
    y = _affine((x - center) * scale, _per_group(weight, x.shape), _per_group(bias, x.shape))
    return _shaped(outs, (y, center, scale))


@decomposition("native_group_norm_backward")
def _(outs: Types, grad: Value, x: Value, center: Value, scale: Value, *rest: Any) -> Any:
    weight, *layout, _ = rest
    shape = _grouped(*layout)
    grad, x, center, scale = floats(grad, x, center, scale)
    grad, x = reshape_to(grad, shape), reshape_to(x, shape)
    center, scale = (reshape_to(statistic, (*shape[:2], 1, 1)) for statistic in (center, scale))
    normal = (x - center) * scale
    by_input = _input_gradient(_affine(grad, _per_group(weight, shape)), normal, scale, (2, 3))
    return _shaped(outs, (by_input, total(grad * normal, (0, 3)), total(grad, (0, 3))))


def _channels(x: Value, *vectors: Any) -> list[Any]:
    """Vectors with one entry a channel, ready to combine with `x`."""
    return [None if v is None else along(v.to(x.dtype), 1, x.ndim) for v in vectors]


def _all_but_channels(x: Value) -> list[int]:
    return [0, *range(2, x.ndim)]


def _train(outs: Types, x: Value, weight: Optional, bias: Optional, eps: float) -> Any:
    x = widen(x)
    center, scale, squares = _statistics(x, _all_but_channels(x), eps)
    y = _affine((x - center) * scale, *_channels(x, weight, bias))
    return y, *(reshape_to(statistic, outs[1].shape) for statistic in (center, scale, squares))


@decomposition("_native_batch_norm_legit.no_stats")
def _(
    outs: Types, x: Value, weight: Any, bias: Any, training: bool, momentum: Any, eps: Any
) -> Any:
    _check_dtypes(x, weight, bias)
    decline_if(not training)
    return _train(outs, x, weight, bias, eps)[:3]


@decomposition("_native_batch_norm_legit", "_native_batch_norm_legit_functional")
def _(outs: Types, x: Value, weight: Any, bias: Any, *rest: Any) -> Any:
    running_mean, running_var, training, momentum, eps = rest
    _check_dtypes(x, weight, bias, running_mean, running_var)
    freedom = count(x, _all_but_channels(x)) - 1
    decline_if(not training or shape_env().at_most(freedom, 0))
    y, center, scale, squares = _train(outs, x, weight, bias, eps)
    moved = (
        momentum * new + (1 - momentum) * old.to(new.dtype)
        for new, old in ((center, running_mean), (squares / freedom, running_var))
    )
    return y, center, scale, *moved


@decomposition("_native_batch_norm_legit_no_training", takes_empty=True)
def _(
    outs: Types, x: Value, weight: Any, bias: Any, center: Value, variance: Value, *rest: Any
) -> Any:
    _check_dtypes(x, weight, bias, center, variance)
    decline_if(x.numel == 0)
    x = widen(x)
    _momentum, eps = rest
    scale = prim.rsqrt(variance.to(x.dtype) + eps)
    shift, factor, weight, bias = _channels(x, center, scale, weight, bias)
    # On the CPU, the statistics that it gives back are empty.
    given_back = (center, scale) if outs[1].numel != 0 else [prim.full_like(outs[1], 0)] * 2
    return _affine((x - shift) * factor, weight, bias), *given_back


@decomposition("native_batch_norm_backward", takes_empty=True)
def _(outs: Types, grad: Value, x: Value, weight: Optional, *rest: Any) -> Any:
    running_mean, running_var, center, scale, training, eps, _ = rest
    decline_if(x.numel == 0)
    grad, x = floats(grad, x)
    dims = _all_but_channels(x)
    if not training:
        center, scale = running_mean, prim.rsqrt(running_var.to(x.dtype) + eps)
    center, scale, weight = _channels(x, center, scale, weight)
    normal, scale = (x - center) * scale, _affine(scale, weight)
    by_input = _input_gradient(grad, normal, scale, dims) if training else grad * scale
    return _shaped(outs, (by_input, total(grad * normal, dims), total(grad, dims)))
