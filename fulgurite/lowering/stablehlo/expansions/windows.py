"""Pooling, interpolation, and padding by the edge.

Along each dimension in turn, an output is made of a few inputs. These ops gather those, since
`reduce_window` would need windows of one size and static padding.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fulgurite.dialects import prim
from fulgurite.dialects.prim.views import broadcast_to, reshape_to, with_size
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.decompositions.base import along, compute_dtype, floats, widen
from fulgurite.dialects.torch.decompositions.reductions import reduce, total
from fulgurite.ir import sizes
from fulgurite.ir.builder import shape_env
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value
from fulgurite.lowering.stablehlo.expansions.base import expansion, put, take
from fulgurite.lowering.stablehlo.expansions.selection import is_at

_CPU = torch.device("cpu")


class Axis(NamedTuple):
    """One of the dimensions that an op works along."""

    number: int
    inputs: Size
    outputs: Size
    # That of the arithmetic.
    dtype: torch.dtype


class Taps(NamedTuple):
    """Each broadcasts to a row for each output, and a column for each input that that reads."""

    places: Value
    weight: Value | None = None
    # Where this is false the index is valid, but the element does not count.
    counts: Value | None = None


def _column(length: Size) -> Value:
    return along(prim.iota(length, _CPU), 0, 2)


def _pick(option: Any, axis: Axis) -> Any:
    """ATen lets one number stand for every dimension."""
    return option[axis.number % len(option)] if isinstance(option, tuple) else option


def _clamp(index: Value, low: Size, high: Size) -> Value:
    return prim.minimum(prim.maximum(index, low), high)


def _sliding(axis: Axis, kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> Taps:
    size, step, pad, gap = (_pick(x, axis) for x in (kernel, stride or kernel, padding, dilation))
    index = _column(axis.outputs) * step - pad + prim.iota(size, _CPU) * gap
    return Taps(_clamp(index, 0, axis.inputs - 1), None, (index >= 0) & (index < axis.inputs))


def _adaptive(axis: Axis, *_: Any) -> Taps:
    inputs, outputs, dtype = axis.inputs, axis.outputs, axis.dtype
    start = _column(outputs) * inputs / outputs
    stop = ((_column(outputs) + 1) * inputs + (outputs - 1)) / outputs
    widest = sizes.quotient(inputs, outputs) or sizes.call("floordiv", inputs, outputs) + 2
    index = start + prim.iota(widest, _CPU)
    return Taps(prim.minimum(index, inputs - 1), 1 / (stop - start).to(dtype), index < stop)


def _average(axis: Axis, kernel: Any, stride: Any, padding: Any, *options: Any) -> Taps:
    _ceil_mode, counts_padding, divisor = options
    taps, pad = _sliding(axis, kernel, stride, padding), _pick(padding, axis)
    if divisor is not None:
        return taps._replace(
            weight=prim.full(1 if axis.number else 1 / divisor, (), axis.dtype, _CPU)
        )
    start = _column(axis.outputs) * _pick(stride or kernel, axis) - pad
    bounds = (-pad, axis.inputs + pad) if counts_padding else (0, axis.inputs)
    count = _clamp(start + _pick(kernel, axis), *bounds) - _clamp(start, *bounds)
    return taps._replace(weight=1 / count.to(axis.dtype))


def _ratio(axis: Axis, dtype: torch.dtype, scale: Any, less: int = 0) -> Value:
    """How far apart two outputs are in the input, rounded as ATen does."""
    if scale:
        return prim.full(1 / scale, (), dtype, _CPU)
    inputs, outputs = (prim.full(n - less, (), dtype, _CPU) for n in (axis.inputs, axis.outputs))
    return prim.where(outputs > 0, inputs / outputs, 0)


def _require_one_meaning(axis: Axis, scale: Any, *whole: int) -> None:
    """Where the sizes have one of these ratios, some of ATen's kernels ignore the scale."""
    near = [ratio for ratio in whole if scale and ratio < scale < ratio + 0.5]
    # For a symbolic size, asking makes the answer one of the export's assumptions.
    if axis.inputs != 1 and any(shape_env().equal(axis.outputs, r * axis.inputs) for r in near):
        raise Unsupported(f"ATen's kernels disagree about a scale of {scale} here; give a size")


def _nearest(shift: float) -> Callable[..., Taps]:
    def taps(axis: Axis, *scales: Any) -> Taps:
        if not shift:
            _require_one_meaning(axis, scales[axis.number], 1, 2)
        ratio = _ratio(axis, torch.float32, scales[axis.number])
        index = prim.floor((_column(axis.outputs).to(torch.float32) + shift) * ratio)
        return Taps(prim.minimum(index.to(torch.int64), axis.inputs - 1))

    return taps


def _source(axis: Axis, aligns_corners: bool, scale: Any) -> Value:
    place = _column(axis.outputs).to(axis.dtype)
    if aligns_corners:
        return place * _ratio(axis, axis.dtype, None, 1)
    return (place + 0.5) * _ratio(axis, axis.dtype, scale) - 0.5


def _linear(axis: Axis, aligns_corners: bool, *scales: Any) -> Taps:
    if axis.inputs == axis.outputs:
        return Taps(_column(axis.outputs))
    source = prim.maximum(_source(axis, aligns_corners, scales[axis.number]), 0)
    left, side = prim.floor(source), prim.iota(2, _CPU)
    weight = prim.where(prim.eq(side, 0), 1 - (source - left), source - left)
    return Taps(prim.minimum(left.to(torch.int64) + side, axis.inputs - 1), weight)


def _cubic(axis: Axis, aligns_corners: bool, *scales: Any) -> Taps:
    """Keys' kernel, with PyTorch's `a = -0.75`."""
    if not aligns_corners:
        _require_one_meaning(axis, scales[axis.number], 1)
    source = _source(axis, aligns_corners, scales[axis.number])
    index = prim.floor(source).to(torch.int64) + prim.iota(4, _CPU) - 1
    d = prim.abs(source - index.to(axis.dtype))
    weight = prim.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, ((-0.75 * d + 3.75) * d - 6) * d + 3)
    return Taps(_clamp(index, 0, axis.inputs - 1), weight)


def _replicating(axis: Axis, padding: Sequence[Size]) -> Taps:
    before = padding[::2][-1 - axis.number]
    return Taps(_clamp(_column(axis.outputs) - before, 0, axis.inputs - 1))


def _axes(rank: int, x: Any, y: Any) -> list[tuple[int, Axis]]:
    """From the last dimension to the first."""
    first, dtype = len(x.shape) - rank, compute_dtype(x.dtype)
    dims = reversed(range(first, len(x.shape)))
    return [(dim, Axis(dim - first, x.shape[dim], y.shape[dim], dtype)) for dim in dims]


def _beside(part: Value, windows: Value, dim: int) -> Value:
    """A part of `Taps`, ready to broadcast to windows whose rows are along `dim`."""
    return reshape_to(part, (*part.shape, *[1] * (windows.ndim - dim - 2)))


def _weighted(windows: Value, dim: int, taps: Taps) -> Value:
    if taps.weight is not None:
        windows = windows * _beside(taps.weight, windows, dim)
    if taps.counts is not None:
        windows = prim.where(_beside(taps.counts, windows, dim), windows, 0)
    return windows


def _without(x: Value, dim: int) -> Value:
    return reshape_to(x, (*x.shape[:dim], *x.shape[dim + 1 :]))


def _linear_map(name: str, rank: int, taps_of: Callable[..., Taps], skipped: Sequence[int]) -> None:
    """`skipped` says how many arguments precede those of `taps_of`, in forward and in backward."""

    @expansion(name)
    def _(out: TensorType, *arguments: Any) -> Value:
        (x,) = floats(arguments[0])
        for dim, axis in _axes(rank, x, out):
            taps = taps_of(axis, *arguments[skipped[0] :])
            x = _without(total(_weighted(take(x, dim, taps.places), dim, taps), [dim + 1]), dim + 1)
        return x

    @expansion(f"{name}_backward")
    def _(out: TensorType, *arguments: Any) -> Value:
        grad = widen(arguments[0])
        for dim, axis in _axes(rank, out, grad):
            taps, before, after = (
                taps_of(axis, *arguments[skipped[1] :]),
                grad.shape[:dim],
                grad.shape[dim + 1 :],
            )
            spread = reshape_to(grad, (*before, axis.outputs, 1, *after))
            spread = _weighted(
                broadcast_to(spread, (*before, *taps.places.shape, *after)), dim, taps
            )
            zeros = prim.full(0, with_size(grad.shape, dim, axis.inputs), grad.dtype, _CPU)
            grad = put(zeros, [*[None] * dim, taps.places], spread, add=True)
        return grad


def _max_pool(name: str, rank: int, taps_of: Callable[..., Taps]) -> None:
    @expansion(name)
    def _(outs: Sequence[TensorType], x: Value, *options: Any) -> tuple[Value, Value]:
        """Like the kernel, it picks the first of equal elements, and the last NaN."""
        x, places, stride = widen(x), None, 1
        lowest = -torch.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
        for dim, axis in _axes(rank, x, outs[0]):
            index, _, counts = taps_of(axis, *options[:4])
            assert counts is not None
            windows = take(x, dim, index)
            counts, own = _beside(counts, windows, dim), _beside(index, windows, dim) * stride
            windows = prim.where(counts, windows, lowest)
            places = own if places is None else own + take(places, dim, index)
            peak = reduce(prim.amax, windows, [dim + 1])
            stride = stride * axis.inputs
            order = prim.where(prim.ne(windows, windows), -places, places)
            first = reduce(
                prim.amin, prim.where(counts & is_at(windows, peak), order, stride), [dim + 1]
            )
            x, places = _without(peak, dim + 1), _without(prim.abs(first), dim + 1)
        assert places is not None
        return x, places

    @expansion(f"{name}_backward")
    def _(out: TensorType, grad: Value, *rest: Any) -> Value:
        def flat(x: Any) -> tuple[Size, ...]:
            return *x.shape[:-rank], sizes.product(x.shape[-rank:])

        grad, places = (reshape_to(x, flat(x)) for x in (widen(grad), rest[-1]))
        zeros = prim.full(0, flat(out), grad.dtype, _CPU)
        summed = aten("scatter_add").emit([zeros, grad.ndim - 1, places, grad], [zeros.type])
        return reshape_to(summed.values[0], out.shape)


for _rank in (2, 3):
    _max_pool(f"max_pool{_rank}d_with_indices", _rank, _sliding)
    _max_pool(f"adaptive_max_pool{_rank}d", _rank, _adaptive)
    _linear_map(f"avg_pool{_rank}d", _rank, _average, (1, 2))
    _linear_map(f"_adaptive_avg_pool{_rank}d", _rank, _adaptive, (1, 1))
for _rank, _kind in enumerate(("linear", "bilinear", "trilinear"), 1):
    _linear_map(f"replication_pad{_rank}d", _rank, _replicating, (1, 2))
    _linear_map(f"upsample_nearest{_rank}d", _rank, _nearest(0), (2, 3))
    _linear_map(f"_upsample_nearest_exact{_rank}d", _rank, _nearest(0.5), (2, 3))
    _linear_map(f"upsample_{_kind}{_rank}d", _rank, _linear, (2, 3))
_linear_map("upsample_bicubic2d", 2, _cubic, (2, 3))
