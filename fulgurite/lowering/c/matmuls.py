"""Matmuls into pooled memory.

On AMD processors, the MKL in PyTorch leaves the 512-bit vectors unused and runs at half speed.
There, `matmul.c` does the work. Everywhere else ATen does.
"""

import ctypes
import functools
import math
import struct
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fulgurite.dialects.torch import head_loss
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import layouts
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op
from fulgurite.lowering.c.compiler import Compiler, CompilerFailed
from fulgurite.runtime import pool

SOURCE = Path(__file__).with_name("matmul.c").read_text(encoding="utf-8")
_ARGUMENTS = struct.Struct("20q")
# Below these, a call is mostly overhead, or a tile mostly padding.
_MIN_MULTIPLICATIONS, _MIN_ROWS, _MIN_COLUMNS = 1 << 19, 12, 32


@functools.cache
def multiplier(compiler: Compiler) -> head_loss.Multiply:
    is_wide_amd = all(f"#define {name}" in compiler.identity for name in ("__AVX512F__", "__znver"))
    if is_wide_amd and torch.backends.mkl.is_available():
        try:
            return load(compiler)
        except CompilerFailed as failure:
            warnings.warn(f"matmuls run through ATen: {failure}", stacklevel=2)
    return head_loss.multiply


def load(compiler: Compiler) -> head_loss.Multiply:
    """`matmul.c`, which is right on any processor."""
    function = compiler.load(SOURCE, ("-ffp-contract=fast",)).matmul
    function.argtypes = [ctypes.c_int64, ctypes.c_char_p]

    def multiply(out: Tensor, a: Tensor, b: Tensor, start: Tensor | None = None) -> None:
        (*batch, height, width), length = out.shape, a.shape[-1]
        is_narrow = height < _MIN_ROWS or width < _MIN_COLUMNS or out.dtype != torch.float32
        if is_narrow or out.numel() * length < _MIN_MULTIPLICATIONS or not _is_exact():
            return head_loss.multiply(out, a, b, start)
        if start is not None and start is not out:
            start = start.contiguous()
        sizes = (math.prod(batch), height, width, length)
        given = _ARGUMENTS.pack(*_matrix(out), *_matrix(start), *_matrix(a), *_matrix(b), *sizes)
        if function(torch.get_num_threads(), given):
            raise torch.OutOfMemoryError("a matmul cannot allocate its buffers")

    return multiply


def _is_exact() -> bool:
    """The user may have let PyTorch multiply floats in a narrower type, which is faster still."""
    return torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # pyright: ignore


def _matrix(tensor: Tensor | None) -> Sequence[int]:
    if tensor is None:
        return (0, 0, 0, 0)
    return (tensor.data_ptr(), *(0, 0, *tensor.stride())[-3:])


_strides = functools.lru_cache(maxsize=1024)(layouts.dense_strides)


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return pool.POOL.take(math.prod(shape) * dtype.itemsize, shape, _strides(shape), dtype)


def _matmul(multiply: head_loss.Multiply, a: Tensor, b: Tensor, start: Any = None) -> list[Tensor]:
    out = _empty((*a.shape[:-1], b.shape[-1]), a.dtype)
    if a.ndim == b.ndim:
        multiply(out, a, b, start)
    else:
        multiply(out.flatten(0, -2), a.flatten(0, -2), b, start)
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
    is_large = shape_env.hint(out.numel * a.shape[-1]) >= _MIN_MULTIPLICATIONS
    is_worthwhile = is_large and out.dtype.is_floating_point and not shape_env.is_empty(a.type)
    return found if is_worthwhile else None
