"""Gradients of the ATen ops for which recording PyTorch's formula is not good enough.

These formulas branch on a scalar or on strides, cannot take symbolic sizes or save too much, or
the op is common enough for the time to matter.
"""

import functools
from typing import Any

import torch

from fulgurite.dialects.torch import scalars
from fulgurite.dialects.torch.aten import aten, view
from fulgurite.ir import sizes
from fulgurite.ir.op import producer
from fulgurite.ir.operator import gradient
from fulgurite.ir.sizes import Shape
from fulgurite.ir.value import Operand, Value, is_tensor

_mul, _mm, _t = aten("mul.Tensor"), aten("mm"), aten("t")


def _scaled(grad: Value, factor: Operand) -> Value:
    return grad if factor == 1 else _mul(grad, factor)


@gradient(aten("view"), aten("squeeze.dim"), aten("unsqueeze"))
def _(grad: Value, out: Value, x: Value, *_: Any) -> Value:
    return view(grad, x.shape)


@gradient(aten("alias"), aten("clone"), aten("expand"))
def _(grad: Value, out: Value, *_: Any) -> Value:
    return grad


@gradient(aten("add.Tensor"))
def _(grad: Value, out: Value, a: Operand, b: Operand, alpha: Operand) -> Any:
    return NotImplemented if out.dtype.is_complex else (grad, _scaled(grad, alpha))


@gradient(aten("sub.Tensor"))
def _(grad: Value, out: Value, a: Operand, b: Operand, alpha: Operand) -> Any:
    return NotImplemented if out.dtype.is_complex else (grad, _scaled(aten("neg")(grad), alpha))


@gradient(aten("pow.Tensor_Scalar"))
def _(grad: Value, out: Value, x: Value, exponent: Operand) -> Any:
    if not isinstance(exponent, Value) or out.dtype.is_complex:
        return NotImplemented
    lower = aten("pow.Tensor_Scalar")(x, scalars.ARITHMETIC["sub"](exponent, 1))
    power = aten("scalar_tensor")(exponent, dtype=torch.float64, device=x.device)
    slope = _mul(grad, _mul(lower, exponent))
    return aten("masked_fill.Scalar")(slope, aten("eq.Scalar")(power, 0), 0)


@gradient(aten("lerp.Scalar"))
def _(grad: Value, out: Value, start: Value, end: Value, weight: Operand) -> Any:
    if not isinstance(weight, Value) or out.dtype.is_complex:
        return NotImplemented
    return _mul(grad, scalars.ARITHMETIC["sub"](1, weight)), _mul(grad, weight)


def _is_transposed(matrix: Value) -> bool:
    op = producer(matrix)
    return op is not None and op.operator is _t


def _matrix_gradients(grad: Value, a: Value, b: Value) -> tuple[Value, Value]:
    """Each in the layout of its matrix, so that a weight's gradient needs no copy."""
    by_a = _t(_mm(b, _t(grad))) if _is_transposed(a) else _mm(grad, _t(b))
    by_b = _t(_mm(_t(grad), a)) if _is_transposed(b) else _mm(_t(a), grad)
    return by_a, by_b


@gradient(_mm)
def _(grad: Value, out: Value, a: Value, b: Value) -> Any:
    return NotImplemented if out.dtype.is_complex else _matrix_gradients(grad, a, b)


@gradient(aten("addmm"))
def _(grad: Value, out: Value, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Any:
    if out.dtype.is_complex or (beta, alpha) != (1, 1):
        return NotImplemented
    return grad, *_matrix_gradients(grad, a, b)


def _as_matrix(shape: Shape) -> Shape:
    return sizes.product(shape[:-1]), shape[-1]


@gradient(aten("linear"))
def _(grad: Value, out: Value, x: Value, weight: Value, bias: Value | None) -> Any:
    if out.dtype.is_complex or weight.ndim != 2:
        return NotImplemented
    rows = view(grad, _as_matrix(grad.shape))
    by_weight = _mm(_t(rows), view(x, _as_matrix(x.shape)))
    return view(_mm(rows, weight), x.shape), by_weight, grad if is_tensor(bias) else None


@gradient(aten("index_fill.int_Tensor"))
def _(grad: Value, out: Value, x: Value, dim: int, index: Value, value: Value) -> Any:
    """PyTorch's formula first finds the distinct indices, whose count depends on the data."""
    fill = aten("index_fill.int_Scalar")
    untouched = fill(aten("ones_like")(grad, dtype=torch.bool), dim, index, False)
    filled = aten("masked_fill.Scalar")(grad, untouched, 0)
    return fill(grad, dim, index, 0), None, None, aten("sum")(filled)


@gradient(aten("max_pool2d_with_indices"))
def _(grad: Any, out: Any, x: Value, *window: Any) -> Any:
    return aten("max_pool2d_with_indices_backward")(grad[0], x, *window, out[1])


@gradient(aten("convolution_backward"))
def _(grad: Any, out: Any, by_y: Value, x: Value, weight: Value, _: Any, *rest: Any) -> Any:
    """It is linear in each operand. PyTorch's formula convolves transposed images instead."""
    if x.dtype.is_complex:
        return NotImplemented
    by_dx, by_dweight, by_dbias = grad
    *window, _ = rest
    convolve, backward = aten("convolution"), aten("convolution_backward")
    terms, by_x, by_weight = [], None, None
    if by_dx is not None:
        terms.append(convolve(by_dx, weight, None, *window))
        by_weight = backward(by_y, by_dx, weight, None, *window, (False, True, False))[1]
    if by_dweight is not None:
        terms.append(convolve(x, by_dweight, None, *window))
        by_x = backward(by_y, x, by_dweight, None, *window, (True, False, False))[0]
    if by_dbias is not None:
        channels = view(by_dbias, (*by_dbias.shape, *[1] * (x.ndim - 2)))
        terms.append(aten("expand")(channels, by_y.shape))
    return functools.reduce(aten("add.Tensor"), terms), by_x, by_weight


def _resampling(name: str) -> None:
    @gradient(aten(name))
    def _(grad: Value, out: Value, x: Value, size: Shape, *options: Any) -> Value:
        return aten(f"{name}_backward")(grad, size, x.shape, *options)


for _rank in (1, 2, 3):
    _resampling(f"upsample_nearest{_rank}d")
    _resampling(f"_upsample_nearest_exact{_rank}d")
for _kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d"):
    _resampling(f"upsample_{_kind}")
