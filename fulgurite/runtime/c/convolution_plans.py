"""Writes a convolution, or one of its gradients, as the matmuls that `convolution.c` runs.

A convolution relates an `image`, a `weight` and the `features`, and each follows from the other
two. Pixels that meet the same taps form one matmul, so padding is neither stored nor multiplied.
"""

import itertools
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

# As in `convolution.c`.
LANES, _COLUMNS, _AXES = 8, 16, 4


class Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]


class Window(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    is_depthwise: bool


class _Axis(NamedTuple):
    """A loop, and how far each step of it moves in each tensor."""

    extent: int
    image: int = 0
    weight: int = 0
    features: int = 0


class _Span(NamedTuple):
    """Along one dimension: pixels that all meet the same taps, and where the first two meet."""

    pixels: _Axis
    taps: _Axis
    start: _Axis


class Geometry(NamedTuple):
    """Channels are adjacent in `image` and `features`. `weight` is dense, with its first
    dimension outermost, and its second either next or innermost."""

    image: Layout
    weight: Layout
    features: Layout
    window: Window

    def to_features(self) -> bytes:
        matmuls = (
            _matmul(start, pixels, [*taps, self._channels], "image", "weight", "features")
            for start, pixels, taps in self._regions(self._by_feature, _COLUMNS)
        )
        return self._plan(matmuls, self.features, self.image, (1, self._filter_size))

    def to_image(self) -> bytes:
        count, size = self.weight.shape[0], math.prod(self.weight.shape[2:])
        if self.window.is_depthwise:
            filters, scale, panels = _Axis(1), _COLUMNS, (1, size)
        elif self.weight.strides[1] == 1:
            filters, scale, panels = _Axis(count, 0, self._filter_size, 1), 1, (0, 0)
        else:
            scale, panels = _COLUMNS, (count, size)
            filters = _Axis(count, 0, size * scale, 1)
        matmuls = (
            _matmul(start, pixels, [*taps, filters], "features", "weight", "image")
            for start, pixels, taps in self._regions(self._by_pixel, scale)
        )
        return self._plan(matmuls, self.image, self.features, panels)

    def to_weight(self) -> bytes:
        matmuls = (
            _matmul(start, [*taps, self._channels], pixels, "image", "features", "weight")
            for start, pixels, taps in self._regions(self._by_feature, _COLUMNS)
        )
        panels = 1, self._filter_size
        return self._plan(matmuls, self.features, self.image, panels, gives_weight=True)

    @property
    def multiplications(self) -> int:
        return math.prod(self.features.shape) * self._filter_size

    @property
    def _filter_size(self) -> int:
        return math.prod(self.weight.shape[1:])

    @property
    def _channels(self) -> _Axis:
        """Those that a filter reads, with the weight in panels."""
        return _Axis(self.weight.shape[1], 1, self.weight.strides[1] * _COLUMNS)

    def _plan(
        self,
        matmuls: Iterable[list[int]],
        wide: Layout,
        read: Layout,
        panels: tuple[int, int],
        gives_weight: bool = False,
    ) -> bytes:
        """A `Plan`. The columns are the channels of `wide`."""
        matmuls = list(matmuls)
        counts = self.multiplications, math.prod(read.shape), math.prod(self.weight.shape)
        head = wide.shape[1], self.window.is_depthwise, *counts, gives_weight, *panels, len(matmuls)
        numbers = [*head, *itertools.chain(*matmuls)]
        return struct.pack(f"{len(numbers)}q", *numbers)

    def _regions(
        self, spans_along: "_Spans", scale: int
    ) -> Iterator[tuple[_Axis, list[_Axis], list[_Axis]]]:
        """The start, pixels and taps of each. Panels have the weight's strides times `scale`."""
        batch = _Axis(self.image.shape[0], self.image.strides[0], 0, self.features.strides[0])
        dims = range(2, len(self.image.shape))
        each = [[self._in_memory(span, dim, scale) for span in spans_along(dim)] for dim in dims]
        for spans in itertools.product(*each):
            pixels, taps, starts = zip(*spans, strict=True)
            yield _Axis(*map(sum, zip(*starts, strict=True))), [batch, *pixels], list(taps)

    def _in_memory(self, span: _Span, dim: int, scale: int) -> _Span:
        image, weight, features = (layout.strides[dim] for layout in self[:3])
        return _Span._make(
            _Axis(x.extent, x.image * image, x.weight * weight * scale, x.features * features)
            for x in span
        )

    def _by_feature(self, dim: int) -> Iterator[_Span]:
        stride, padding, dilation = (values[dim - 2] for values in self.window[:3])
        side, kernel = self.image.shape[dim], range(self.weight.shape[dim])

        def taps_of(at: int) -> list[int]:
            return [tap for tap in kernel if 0 <= at * stride - padding + tap * dilation < side]

        for taps, run in itertools.groupby(range(self.features.shape[dim]), taps_of):
            pixels, tap = list(run), min(taps, default=0)
            yield _Span(
                _Axis(len(pixels), image=stride, features=1),
                _Axis(len(taps), image=dilation, weight=1),
                _Axis(0, pixels[0] * stride - padding + tap * dilation, tap, pixels[0]),
            )

    def _by_pixel(self, dim: int) -> Iterator[_Span]:
        """Pixels of the image meet the same taps only if they are a whole stride apart."""
        stride, padding, dilation = (values[dim - 2] for values in self.window[:3])
        reached = range(0, self.features.shape[dim] * stride, stride)
        kernel, step = range(self.weight.shape[dim]), stride // math.gcd(stride, dilation)

        def taps_of(at: int) -> list[int]:
            return [tap for tap in kernel if at + padding - tap * dilation in reached]

        for phase in range(stride):
            for taps, run in itertools.groupby(
                range(phase, self.image.shape[dim], stride), taps_of
            ):
                pixels, tap = list(run), min(taps, default=0)
                yield _Span(
                    _Axis(len(pixels), image=stride, features=1),
                    _Axis(len(taps), weight=step, features=-step * dilation // stride),
                    _Axis(0, pixels[0], tap, (pixels[0] + padding - tap * dilation) // stride),
                )


_Spans = Callable[[int], Iterable[_Span]]


def _matmul(
    start: _Axis, rows: Sequence[_Axis], depth: Sequence[_Axis], a: str, b: str, out: str
) -> list[int]:
    """The fields of a `Matmul`. The last three name the tensor in each role."""
    fields = [getattr(start, role) for role in (a, b, out)]
    fields += (math.prod(axis.extent for axis in axes) for axes in (rows, depth))
    for axes, other in ((rows, out), (depth, b)):
        moving = [axis for axis in axes if axis.extent != 1]
        for axis in [_Axis(1)] * (_AXES - len(moving)) + moving:
            fields += axis.extent, getattr(axis, a), getattr(axis, other)
    return fields
