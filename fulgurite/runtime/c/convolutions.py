"""Convolutions of floats with the channels last, by `convolution.c` and into pooled memory."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulgurite import torch_internals as internals
from fulgurite.runtime import pool
from fulgurite.runtime.c.compiler import (
    FUSED_MULTIPLY_ADD,
    Compiler,
    loaded_or_warned,
    start_library,
)
from fulgurite.runtime.c.convolution_plans import LANES, Geometry, Layout, Window
from fulgurite.runtime.later import remakeable
from fulgurite.runtime.memory import conform
from fulgurite.runtime.strides import channels_last as channels_last_order
from fulgurite.runtime.strides import dense_strides

SOURCE = Path(__file__).with_name("convolution.c").read_text(encoding="utf-8")
# oneDNN has twice our width there, but spends a tenth of a millisecond on each call.
_MOST_WORK_BESIDE_AVX512 = 1 << 24
Call = Callable[..., Sequence[Any]]


class Library(NamedTuple):
    convolve: Any
    # A convolution with more multiplications is left to ATen.
    most_work: float = math.inf


def load(compiler: Compiler) -> Library:
    """`convolution.c`, which is right on any processor."""
    return Library(_convolve(compiler))


@remakeable
@functools.cache
def _convolve(compiler: Compiler) -> Any:
    function = compiler.load(SOURCE, FUSED_MULTIPLY_ADD).convolve
    function.argtypes = [ctypes.c_int64, ctypes.c_char_p, *[ctypes.c_void_p] * 4]
    return function


def _suits(compiler: Compiler) -> bool:
    """The kernel is made for the registers of AVX2."""
    return all(f"#define __{name}__" in compiler.identity for name in ("AVX2", "FMA"))


def start_building(compiler: Compiler) -> None:
    if _suits(compiler):
        start_library(compiler, SOURCE, FUSED_MULTIPLY_ADD)


@functools.cache
def _library(compiler: Compiler) -> Library | None:
    if not _suits(compiler) or not (library := loaded_or_warned("convolutions", load, compiler)):
        return None
    is_wide = "#define __AVX512F__" in compiler.identity
    return library._replace(most_work=_MOST_WORK_BESIDE_AVX512) if is_wide else library


def build(compiler: Compiler, in_aten: Call, dtype: torch.dtype, gives_last: bool | None) -> Call:
    """`gives_last` is as for `backward`, or None for forward."""
    if (library := _library(compiler)) is None:
        call = in_aten
    elif gives_last is None:
        call = functools.partial(forward, library, in_aten)
    else:
        call = functools.partial(backward, library, in_aten, gives_last)
    return call if dtype == torch.float32 else functools.partial(_widened, call, in_aten, dtype)


def _widened(call: Call, in_aten: Call, dtype: torch.dtype, *arguments: Any) -> Sequence[Any]:
    """Where oneDNN lacks a half precision, ATen's own convolution is many times slower."""
    if any(isinstance(x, Tensor) and x.dtype != dtype for x in arguments):
        return in_aten(*arguments)
    results = call(*(x.float() if isinstance(x, Tensor) else x for x in arguments))
    return [None if y is None else y.to(dtype) for y in results]


class _Step(NamedTuple):
    """One call of `convolve`."""

    plan: bytes
    # Of its two operands, and then the arguments for `take`.
    strides: tuple[Sequence[int], Sequence[int]]
    result: tuple[int, Sequence[int], Sequence[int], torch.dtype]

    def run(self, library: Library, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        plan, (a_strides, b_strides), result = self
        a = a if a.stride() == a_strides else conform(a, a_strides)
        b = b if b.stride() == b_strides else conform(b, b_strides)
        out, start = pool.POOL.take(*result), None if bias is None else bias.data_ptr()
        threads = torch.get_num_threads()
        if library.convolve(threads, plan, out.data_ptr(), a.data_ptr(), b.data_ptr(), start):
            raise torch.OutOfMemoryError("a convolution cannot allocate its buffers")
        return out


def forward(
    library: Library, in_aten: Call, x: Tensor, weight: Tensor, bias: Any, *options: Any
) -> Sequence[Tensor | None]:
    step = _forward_step(x.shape, weight.shape, weight.stride(1) == 1, options, library.most_work)
    has_plain_bias = bias is None or (step and bias.shape == step.result[1][1:2])
    if step is None or not has_plain_bias or not _are_exact(x, weight, x if bias is None else bias):
        return in_aten(x, weight, bias, *options)
    return [step.run(library, x, weight, None if bias is None else bias.contiguous())]


def backward(
    library: Library, in_aten: Call, gives_last: bool, *arguments: Any
) -> Sequence[Tensor | None]:
    """`gives_last` says whether the weight's gradient has its channels last."""
    grad, x, weight, _, *options, (for_x, for_weight, for_bias) = arguments
    shapes, are_last = (grad.shape, x.shape, weight.shape), (weight.stride(1) == 1, gives_last)
    steps = _backward_steps(*shapes, *are_last, tuple(options), library.most_work)
    if steps is None or not _are_exact(grad, x, weight):
        return in_aten(*arguments)
    image, features = (grad, x) if options[3] else (x, grad)
    return [
        steps[0].run(library, grad, weight) if for_x else None,
        steps[1].run(library, image, features) if for_weight else None,
        grad.sum((0, *range(2, grad.ndim))) if for_bias else None,
    ]


def _are_exact(a: Tensor, b: Tensor, c: Tensor) -> bool:
    """The user may have let PyTorch multiply floats in a narrower type, which is faster still."""
    precision = internals.float_precision("mkldnn", "conv")
    is_negated = a.is_neg() or b.is_neg() or c.is_neg()  # As `z.conj().imag` is, when it is read.
    is_plain = a.dtype is b.dtype is c.dtype is torch.float32 and not is_negated
    return is_plain and precision in ("none", "ieee")


def _layout(shape: Sequence[int], channels_last: bool = True) -> Layout:
    order = channels_last_order(len(shape)) if channels_last else None
    return Layout(tuple(shape), dense_strides(tuple(shape), order))


def _geometry(x: Sequence[int], weight: Layout, options: Any, most_work: float) -> Geometry | None:
    """None for what ATen does better, or refuses."""
    *given, transposed, extra, groups = options
    count, width, *kernel = weight.shape
    stride, padding, dilation, extra = (
        v * len(kernel) if len(v) == 1 else v for v in (*given, extra)
    )
    is_depthwise = groups == count and width == 1 and count % LANES == 0
    channels = (count, width * groups) if transposed else (width * groups, count)
    if (groups != 1 and not is_depthwise) or len(x) != len(weight.shape) or x[1] != channels[0]:
        return None
    sides = []
    for side, taps, step, pad, gap, more in zip(
        x[2:], kernel, stride, padding, dilation, extra, strict=True
    ):
        if min(step, gap) < 1 or pad < 0 or (transposed and not 0 <= more < max(step, gap)):
            return None
        reach = (taps - 1) * gap + 1 - 2 * pad
        sides.append((side - 1) * step + reach + more if transposed else (side - reach) // step + 1)
    if min(*x, *weight.shape, *sides) < 1:
        return None
    ends = _layout(x), _layout((x[0], channels[1], *sides))
    image, features = reversed(ends) if transposed else ends
    window = Window(stride, padding, dilation, is_depthwise)
    geometry = Geometry(image, weight, features, window)
    return geometry if geometry.multiplications <= most_work else None


def _step(plan: bytes, a: Layout, b: Layout, out: Layout) -> _Step:
    result = 4 * math.prod(out.shape), out.shape, out.strides, torch.float32
    return _Step(plan, (a.strides, b.strides), result)


def _across(geometry: Geometry, *, to_image: bool) -> _Step:
    image, weight, features, _ = geometry
    if to_image:
        return _step(geometry.to_image(), features, weight, image)
    return _step(geometry.to_features(), image, weight, features)


@functools.lru_cache(maxsize=1024)
def _forward_step(
    x: Any, weight: Any, is_last: bool, options: Any, most_work: float
) -> _Step | None:
    geometry = _geometry(x, _layout(weight, is_last), options, most_work)
    return geometry and _across(geometry, to_image=options[3])


@functools.lru_cache(maxsize=1024)
def _backward_steps(
    grad: Any, x: Any, weight: Any, is_last: bool, gives_last: bool, options: Any, most_work: float
) -> tuple[_Step, _Step] | None:
    geometry, transposed = _geometry(x, _layout(weight, is_last), options, most_work), options[3]
    if geometry is None or grad != (geometry.image if transposed else geometry.features).shape:
        return None
    image, result, features, _ = gradient = geometry._replace(weight=_layout(weight, gives_last))
    by_weight = _step(gradient.to_weight(), image, features, result)
    return _across(geometry, to_image=not transposed), by_weight
