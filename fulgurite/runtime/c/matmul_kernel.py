"""Builds and calls `matmul.c`, where it is quicker than ATen.

On AMD processors, the MKL in PyTorch reaches two thirds of the peak with AVX2 and under half with
AVX-512, and multiplies a matrix with a vector on one thread. Where oneDNN lacks the instructions
for a half-precision type, ATen multiplies it in plain loops, at a tenth of the speed of floats.
"""

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from fulgurite import torch_internals as internals
from fulgurite.runtime.c.compiler import (
    FUSED_MULTIPLY_ADD,
    Compiler,
    loaded_or_warned,
    start_library,
)
from fulgurite.runtime.later import remakeable

SOURCE = Path(__file__).with_name("matmul.c").read_text(encoding="utf-8")
_ARGUMENTS = struct.Struct("20q")
_FLAGS = {
    torch.float32: (),
    torch.bfloat16: ("-DWIDEN=from_bf16", "-DNARROW=to_bf16"),
    torch.float16: ("-DWIDEN=from_f16", "-DNARROW=to_f16"),
}
# By an element's bytes. Below these, a call is mostly overhead, or a tile mostly padding.
_MIN_MULTIPLICATIONS, _MIN_COLUMNS = {2: 1 << 16, 4: 1 << 19}, {2: 8, 4: 32}
# Fewer rows take as long as these, since the time goes into reading the other matrix.
_FREE_ROWS = 4

# Takes the number of threads and a packed `Matmul`, and gives whether memory ran out.
Function = Callable[[int, bytes], int]


# `multiply(out, a, b, start)` sets `out` to `start + a @ b`. `start` is None, a row, or `out`.
# `out` is contiguous. `b` is a matrix, or like `a` a batch of them.
Multiply = Callable[..., None]


def multiply_in_aten(out: Tensor, a: Tensor, b: Tensor, start: Tensor | None = None) -> None:
    if a.ndim > b.ndim:
        out, a = out.flatten(0, -2), a.flatten(0, -2)
    if start is None:
        torch.matmul(a, b, out=out)
    else:
        torch.addmm(start, a, b, out=out)


def is_large(dtype: torch.dtype, rows: int, columns: int, length: int) -> bool:
    fewest = _MIN_MULTIPLICATIONS[2 if dtype.itemsize == 2 else 4]
    return rows > 0 and max(rows, _FREE_ROWS) * columns * length >= fewest


def is_quicker(compiler: Compiler, dtype: torch.dtype) -> bool:
    if dtype == torch.float32:
        is_amd = all(f"#define {name}" in compiler.identity for name in ("__AVX2__", "__znver"))
        return is_amd and torch.backends.mkl.is_available()
    return dtype in _FLAGS and not internals.onednn_multiplies(dtype)


@functools.cache
def load(compiler: Compiler, dtype: torch.dtype, *flags: str) -> Function:
    """`matmul.c`, which is right on any processor."""
    function = compiler.load(SOURCE, (*FUSED_MULTIPLY_ADD, *_FLAGS[dtype], *flags)).matmul
    function.argtypes = [ctypes.c_int64, ctypes.c_char_p]
    return function


def start_building(compiler: Compiler, dtypes: Iterable[torch.dtype]) -> None:
    for dtype in dtypes:
        if is_quicker(compiler, dtype):
            start_library(compiler, SOURCE, (*FUSED_MULTIPLY_ADD, *_FLAGS[dtype]))


@functools.cache
def _function(compiler: Compiler, dtype: torch.dtype) -> Function | None:
    is_wanted = is_quicker(compiler, dtype)
    return loaded_or_warned("matmuls", load, compiler, dtype) if is_wanted else None


@remakeable
def multiplier(compiler: Compiler, dtypes: Iterable[torch.dtype]) -> Multiply:
    functions = {dtype: found for dtype in dtypes if (found := _function(compiler, dtype))}
    if not functions:
        return functools.partial(multiply_in_aten)
    can_narrow = internals.onednn_multiplies(torch.bfloat16)

    def multiply(out: Tensor, a: Tensor, b: Tensor, start: Tensor | None = None) -> None:
        dtype = out.dtype
        if (
            dtype in functions
            and _suits(dtype, a.shape, b.shape, None if start is None else start.shape)
            and _is_plain(a, dtype)
            and _is_plain(b, dtype)
            and (start is None or _is_plain(start, dtype))
            and not (can_narrow and dtype == torch.float32 and _may_narrow())
        ):
            call(functions[dtype], out, a, b, start)
        else:
            multiply_in_aten(out, a, b, start)

    return multiply


@functools.lru_cache(maxsize=1024)
def _suits(dtype: torch.dtype, a: torch.Size, b: torch.Size, start: torch.Size | None) -> bool:
    """Shapes may not fit after a custom op with a wrong fake. ATen then raises eager's error."""
    if len(b) not in (2, 3) or len(a) < 2 or a[-1] != b[-2] or b[:-2] not in ((), a[:-2]):
        return False
    is_wide = b[-1] >= _MIN_COLUMNS[dtype.itemsize]
    fits = start in (None, b[-1:], (*a[:-1], b[-1]))
    return fits and is_wide and is_large(dtype, math.prod(a[:-1]), b[-1], b[-2])


def _is_plain(x: Tensor, dtype: torch.dtype) -> bool:
    """A saved tensor's hook may have changed the dtype. `z.conj().imag` is negated when read."""
    return x.dtype is dtype and x.is_cpu and not x.is_neg()


def _may_narrow() -> bool:
    """The user may have let PyTorch multiply floats in bfloat16, which is faster still."""
    return torch.backends.mkldnn.matmul.fp32_precision == "bf16"  # pyright: ignore


def call(
    function: Function, out: Tensor, a: Tensor, b: Tensor, start: Tensor | None = None
) -> None:
    """A `Multiply` of tensors that are not empty. It makes no view that it can do without, since
    each takes a tenth as long as a matrix-vector product."""
    count, length, width = (1, *b.shape)[-3:]
    height = out.numel() // (count * width)
    if a.ndim == b.ndim:
        of_a = (0, *a.stride())[-3:]
    else:
        of_a = (0, length, 1) if a.is_contiguous() else (0, *(a := a.flatten(0, -2)).stride())
    of_start = (0, 0, 0, 0)
    if start is not None:
        steps = (0, 0, 1) if start.ndim == 1 else (height * width, width, 1)
        of_start = ((start := start.contiguous()).data_ptr(), *steps)
    given = _ARGUMENTS.pack(
        *(out.data_ptr(), height * width, width, 1, *of_start),
        *(a.data_ptr(), *of_a, b.data_ptr(), *(0, *b.stride())[-3:]),
        *(count, height, width, length),
    )
    if function(torch.get_num_threads(), given):
        raise torch.OutOfMemoryError("a matmul cannot allocate its buffers")
