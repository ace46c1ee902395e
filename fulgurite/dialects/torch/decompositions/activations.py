"""Activation functions and their derivatives."""

import math
from typing import Any

import torch

from fulgurite.dialects import prim
from fulgurite.dialects.torch.decompositions.base import (
    as_tensor,
    decline_if,
    decomposition,
    fitting,
    floats,
    promote,
    widen,
)
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Operand, Value

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + prim.exp(-x))


def _static(*scalars: Any) -> None:
    decline_if(any(isinstance(scalar, Value) for scalar in scalars))


def _in_vectors(x: Value) -> bool:
    """Whether eager uses the CPU's vector code, which at a NaN differs from its other kernels."""
    # Older releases take scalar code for less than two vectors.
    is_tiny = torch.__version__ < "2.14" and isinstance(x.numel, int) and x.numel < 16
    return x.device.type == "cpu" and not is_tiny


@decomposition("relu")
def _(out: TensorType, x: Value) -> Value:
    decline_if(x.dtype == torch.bool)
    x = widen(x)
    return prim.where(x < 0, 0, x)


@decomposition("threshold")
def _(out: TensorType, x: Value, threshold: Operand, value: Operand) -> Value:
    (x,) = floats(x)
    return prim.where(x <= fitting(threshold, x.dtype), fitting(value, out.dtype), x)


@decomposition("threshold_backward")
def _(out: TensorType, grad: Value, x: Value, threshold: Operand) -> Value:
    grad, x = floats(grad, x)
    return prim.where(x <= threshold, 0, grad)


@decomposition("hardtanh_backward")
def _(out: TensorType, grad: Value, x: Value, low: Operand, high: Operand) -> Value:
    grad, x = floats(grad, x)
    if _in_vectors(x):
        return prim.where((x > low) & (x < high), grad, 0)
    return prim.where((x <= low) | (x >= high), 0, grad)


@decomposition("leaky_relu")
def _(out: TensorType, x: Value, slope: Operand) -> Value:
    (x,) = floats(x)
    return prim.where(x > 0, x, x * slope)


@decomposition("leaky_relu_backward")
def _(out: TensorType, grad: Value, x: Value, slope: Operand, is_result: bool) -> Value:
    decline_if(is_result)
    grad, x = floats(grad, x)
    return prim.where(x > 0, grad, grad * slope)


@decomposition("sigmoid")
def _(out: TensorType, x: Value) -> Value:
    return _sigmoid(promote(x, out.dtype))


@decomposition("sigmoid_backward")
def _(out: TensorType, grad: Value, y: Value) -> Value:
    grad, y = floats(grad, y)
    return grad * (1 - y) * y


@decomposition("tanh_backward")
def _(out: TensorType, grad: Value, y: Value) -> Value:
    grad, y = floats(grad, y)
    return grad * (1 - y * y)


@decomposition("silu")
def _(out: TensorType, x: Value) -> Value:
    (x,) = floats(x)
    return x * _sigmoid(x)


@decomposition("silu_backward")
def _(out: TensorType, grad: Value, x: Value) -> Value:
    grad, x = floats(grad, x)
    gate = _sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _gelu_tanh(x: Value) -> Value:
    return prim.tanh(_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x)))


@decomposition("gelu")
def _(out: TensorType, x: Value, approximate: str) -> Value:
    decline_if(approximate not in ("none", "tanh"))
    (x,) = floats(x)
    step = _gelu_tanh(x) if approximate == "tanh" else prim.erf(x * math.sqrt(0.5))
    return 0.5 * x * (1 + step)


@decomposition("gelu_backward")
def _(out: TensorType, grad: Value, x: Value, approximate: str) -> Value:
    grad, x = floats(grad, x)
    if approximate == "tanh":
        step, inner_slope = _gelu_tanh(x), _GELU_SCALE * (1 + 3 * _GELU_CUBIC * (x * x))
        return grad * (0.5 * (1 + step) + 0.5 * x * (1 - step * step) * inner_slope)
    density = prim.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + prim.erf(x * math.sqrt(0.5))) + x * density)


@decomposition("elu")
def _(out: TensorType, x: Value, alpha: Any, scale: Any, input_scale: Any) -> Value:
    _static(alpha, scale, input_scale)
    (x,) = floats(x)
    return prim.where(x < 0, prim.expm1(x * input_scale) * (alpha * scale), x * scale)


@decomposition("elu_backward")
def _(
    out: TensorType,
    grad: Value,
    alpha: Any,
    scale: Any,
    input_scale: Any,
    is_result: bool,
    x: Value,
) -> Value:
    _static(alpha, scale, input_scale)
    decline_if(is_result)
    grad, x = floats(grad, x)
    below = grad * (input_scale * alpha * scale) * prim.exp(x * input_scale)
    if _in_vectors(x):
        return prim.where(x > 0, grad * scale, below)
    return prim.where(x <= 0, below, grad * scale)


@decomposition("softplus")
def _(out: TensorType, x: Value, beta: Operand, threshold: Operand) -> Value:
    (x,) = floats(x)
    return prim.where(x * beta > threshold, x, prim.log1p(prim.exp(x * beta)) / beta)


@decomposition("softplus_backward")
def _(out: TensorType, grad: Value, x: Value, beta: Operand, threshold: Operand) -> Value:
    grad, x = floats(grad, x)
    growth = prim.exp(x * beta)
    return prim.where(x * beta > threshold, grad, grad * growth / (growth + 1))


def _relu6(x: Value) -> Value:
    low, high = (as_tensor(bound, x.dtype, x.device) for bound in (0, 6))
    return prim.minimum(prim.maximum(x, low), high)


@decomposition("hardsigmoid")
def _(out: TensorType, x: Value) -> Value:
    (x,) = floats(x)
    return _relu6(x + 3) / 6


@decomposition("hardsigmoid_backward")
def _(out: TensorType, grad: Value, x: Value) -> Value:
    grad, x = floats(grad, x)
    return prim.where((x > -3) & (x < 3), grad * (1 / 6), 0)


@decomposition("hardswish")
def _(out: TensorType, x: Value) -> Value:
    (x,) = floats(x)
    return x * _relu6(x + 3) / 6


@decomposition("hardswish_backward")
def _(out: TensorType, grad: Value, x: Value) -> Value:
    grad, x = floats(grad, x)
    between = grad * (x / 3 + 0.5)
    above = (
        prim.where(x >= 3, grad, between) if _in_vectors(x) else prim.where(x < 3, between, grad)
    )
    return prim.where(x <= -3, 0, above)


@decomposition("mish")
def _(out: TensorType, x: Value) -> Value:
    (x,) = floats(x)
    return x * prim.tanh(prim.log1p(prim.exp(x)))


@decomposition("mish_backward")
def _(out: TensorType, grad: Value, x: Value) -> Value:
    grad, x = floats(grad, x)
    gate = prim.tanh(prim.log1p(prim.exp(x)))
    return grad * (gate + x * _sigmoid(x) * (1 - gate * gate))
