"""Constant tensors, ranges and random ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fulgurite.dialects import prim
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.decompositions.base import (
    decline_if,
    decomposition,
    fitting,
    floats,
)
from fulgurite.dialects.torch.random import keeps_eager_rng
from fulgurite.ir.builder import current_builder
from fulgurite.ir.types import TensorType, tensor_type
from fulgurite.ir.value import Operand, Value, is_tensor


def _filled(value_of: Callable[..., Any], *names: str) -> None:
    @decomposition(*names)
    def _(out: TensorType, *arguments: Any) -> Value:
        value = value_of(*arguments)
        return value if is_tensor(value) else prim.full_like(out, fitting(value, out.dtype))


_filled(lambda *_: 0, "zeros", "zeros_like", "new_zeros", "zero")
_filled(lambda *_: 1, "ones", "ones_like", "new_ones")
_filled(lambda value, *_: value, "scalar_tensor")
_filled(lambda _, value, *rest: value, "full", "full_like", "fill.Scalar", "fill.Tensor")
_filled(lambda _, shape, value, *rest: value, "new_full")


def _arange(out: TensorType, start: Operand, step: Operand) -> Value:
    whole = all(
        isinstance(x, int) or getattr(x, "dtype", None) == torch.int64 for x in (start, step)
    )
    decline_if(not whole)
    index = prim.iota(out.shape[0], out.device)
    index = index if step == 1 else index * step
    return index if start == 0 else index + start


decomposition("arange")(lambda out, *_: _arange(out, 0, 1))
decomposition("arange.start")(lambda out, start, *_: _arange(out, start, 1))
decomposition("arange.start_step")(lambda out, start, end, step, *_: _arange(out, start, step))


def _uniform(like: TensorType) -> Value:
    """Samples from one seed, which comes from the device's generator as a tensor."""
    decline_if(keeps_eager_rng(current_builder().module))
    randint = aten("randint.low")
    arguments = randint.bind((-(2**63), 2**63 - 1, ()), {"device": like.device})
    (seed,) = randint.emit(arguments, [tensor_type((), torch.int64, like.device)]).values
    return prim.uniform(seed, like.shape)


@decomposition("rand", "rand_like", exact_gradient=True)
def _(out: TensorType, *_: Any) -> Value:
    decline_if(out.dtype != torch.float32)
    return _uniform(out)


@decomposition("native_dropout", exact_gradient=True)
def _(outs: Sequence[TensorType], x: Value, p: float, training: bool | None) -> Any:
    decline_if(training is False or not 0 < p < 1)
    (x,) = floats(x)
    kept = _uniform(outs[0]) >= p
    return x * kept.to(x.dtype) * (1 / (1 - p)), kept


@decomposition("native_dropout_backward")
def _(out: TensorType, grad: Value, kept: Value, scale: float) -> Value:
    (grad,) = floats(grad)
    return grad * kept.to(grad.dtype) * scale
