"""ATen's matmuls, by a given `multiply` and into pooled memory."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fulgurite.runtime import pool
from fulgurite.runtime.c.matmul_kernel import Multiply
from fulgurite.runtime.strides import dense_strides


@functools.lru_cache(maxsize=1024)
def _result(a: torch.Size, b: torch.Size, dtype: torch.dtype) -> tuple[Any, ...]:
    """What to ask of the pool for the product of these shapes."""
    shape = (*a[:-1], b[-1])
    return math.prod(shape) * dtype.itemsize, shape, dense_strides(shape), dtype


def matmul(
    multiply: Multiply, a: Tensor, b: Tensor, start: Any = None, *, varies: bool = False
) -> list[Tensor]:
    out = pool.POOL.take(*_result(a.shape, b.shape, a.dtype), varies=varies)
    multiply(out, a, b, start)
    return [out]


def linear(
    multiply: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, varies: bool = False
) -> list[Tensor]:
    return matmul(multiply, x, weight.t(), bias, varies=varies)


def addmm(
    multiply: Any, bias: Tensor, a: Tensor, b: Tensor, *scales: Any, varies: bool = False
) -> list[Tensor]:
    return matmul(multiply, a, b, bias, varies=varies)


def accumulate(multiply: Any, total: Tensor, a: Tensor, b: Tensor, *scales: Any) -> list[Tensor]:
    multiply(total, a, b, total)
    return [total]
