"""Matmuls into pooled memory, by ATen or by our own kernel, whichever is quicker."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fulgurite.dialects.torch import head_loss
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import layouts, sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op
from fulgurite.lowering.c.matmul_kernel import is_large
from fulgurite.runtime import pool


@functools.lru_cache(maxsize=1024)
def _result(a: torch.Size, b: torch.Size, dtype: torch.dtype) -> tuple[Any, ...]:
    """What to ask of the pool for the product of these shapes."""
    shape = (*a[:-1], b[-1])
    return math.prod(shape) * dtype.itemsize, shape, layouts.dense_strides(shape), dtype


def _matmul(multiply: head_loss.Multiply, a: Tensor, b: Tensor, start: Any = None) -> list[Tensor]:
    out = pool.POOL.take(*_result(a.shape, b.shape, a.dtype))
    multiply(out, a, b, start)
    return [out]


def _linear(multiply: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    return _matmul(multiply, x, weight.t(), bias)


def _addmm(multiply: Any, bias: Tensor, a: Tensor, b: Tensor, *scales: Any) -> list[Tensor]:
    return _matmul(multiply, a, b, bias)


_IMPLEMENTATIONS: dict[Any, Callable[..., Sequence[Tensor]]] = {
    aten("mm"): _matmul,
    aten("bmm"): _matmul,
    aten("linear"): _linear,
    aten("addmm"): _addmm,
    head_loss.linear_cross_entropy: head_loss.in_chunks,
}


def implementation(op: Op) -> Callable[..., Sequence[Tensor]] | None:
    """What to call with a `multiply` and the op's arguments, if the op is a large matmul."""
    found = _IMPLEMENTATIONS.get(op.operator)
    if found is None or found is head_loss.in_chunks:
        return found
    arguments, out = op.arguments, op.values[0]
    if found is _addmm:
        bias, a, b, *scales = arguments
    else:
        a, b = arguments[:2]
        bias = arguments[2] if found is _linear else None
        scales = []
    is_plain = all(scale == 1 for scale in scales) and (not bias or bias.shape == out.shape[-1:])
    if not is_plain or min(a.ndim, b.ndim) < 2 or len({x.dtype for x in (a, b, bias) if x}) > 1:
        return None
    shape_env = Builder.before(op).facts
    extents = map(shape_env.hint, (sizes.product(out.shape[:-1]), out.shape[-1], a.shape[-1]))
    is_worthwhile = is_large(out.dtype, *extents) and out.dtype.is_floating_point
    return found if is_worthwhile and not shape_env.is_empty(a.type) else None


def dtypes(op: Op) -> set[torch.dtype]:
    """Those in which an op with an implementation multiplies."""
    dtype = op.arguments[0].dtype
    is_loss = op.operator is head_loss.linear_cross_entropy
    return {dtype, op.values[0].dtype} if is_loss else {dtype}
