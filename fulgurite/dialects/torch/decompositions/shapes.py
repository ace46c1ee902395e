"""Views, and the ops that join, pad and overwrite slices."""

from collections.abc import Sequence
from typing import Any

from fulgurite.dialects import prim
from fulgurite.dialects.prim.movement import offsets
from fulgurite.dialects.prim.views import broadcast_to, reshape_to, with_size
from fulgurite.dialects.torch.decompositions.base import (
    axis,
    decline_if,
    decomposition,
    fitting,
    positions,
    widen,
)
from fulgurite.ir import sizes
from fulgurite.ir.builder import shape_env
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Operand, Value

# Above this, a kernel that chooses among the parts for each element loses to ATen's copies.
_MAX_PARTS = 8


@decomposition(
    *("view", "_unsafe_view", "alias", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims"),
    exact_gradient=True,
)
def _(out: TensorType, x: Value, *_: Any) -> Value:
    return reshape_to(x, out.shape)


@decomposition("expand", exact_gradient=True)
def _(out: TensorType, x: Value, *_: Any) -> Value:
    return broadcast_to(x, out.shape)


@decomposition("permute", exact_gradient=True)
def _(out: TensorType, x: Value, dims: Sequence[int]) -> Value:
    return prim.permute(x, [axis(x, dim) for dim in dims])


@decomposition("transpose.int", "t", exact_gradient=True)
def _(out: TensorType, x: Value, first: int = 0, second: int = -1) -> Value:
    a, b = axis(x, first), axis(x, second)
    return x if a == b else prim.permute(x, [{a: b, b: a}.get(d, d) for d in range(x.ndim)])


def _from_start(index: Size, size: Size) -> Size:
    return index if shape_env().at_most(0, index) else index + size


def _start_of(start: Size | None, size: Size) -> Size:
    """The first index of a slice that is not empty."""
    start = 0 if start is None else _from_start(start, size)
    return start if shape_env().at_most(0, start) else 0


def _window(x: Value, dim: int, start: Size, length: Size, step: int = 1) -> Value:
    may_be_empty = step == 1 and sizes.depends_on_data(length)
    decline_if(not (may_be_empty or shape_env().at_most(1, length)))
    if step == 1 and start == 0 and length == x.shape[dim]:
        return x
    window = prim.slice(x, dim, start, start + (length - 1) * step + 1, step)
    return reshape_to(window, with_size(x.shape, dim, length))


@decomposition("slice.Tensor", exact_gradient=True)
def _(out: TensorType, x: Value, dim: int, start: Size, stop: Size, step: Size) -> Value:
    decline_if(not isinstance(step, int))
    dim = axis(x, dim)
    return _window(x, dim, _start_of(start, x.shape[dim]), out.shape[dim], step)


@decomposition("select.int", exact_gradient=True)
def _(out: TensorType, x: Value, dim: int, index: Size) -> Value:
    dim = axis(x, dim)
    return reshape_to(_window(x, dim, _from_start(index, x.shape[dim]), 1), out.shape)


@decomposition("split.Tensor", "split_with_sizes", "unsafe_split.Tensor", "unsafe_split_with_sizes")
def _(outs: Any, x: Value, lengths: Any, dim: int) -> list[Value]:
    parts = outs if isinstance(outs, tuple) else (outs,)
    dim = axis(x, dim)
    starts = offsets(parts, dim)
    return [_window(x, dim, starts[index], part.shape[dim]) for index, part in enumerate(parts)]


@decomposition("unbind.int")
def _(outs: Any, x: Value, dim: int) -> list[Value]:
    parts = outs if isinstance(outs, tuple) else (outs,)
    return [
        reshape_to(_window(x, axis(x, dim), index, 1), p.shape) for index, p in enumerate(parts)
    ]


def _join(out: TensorType, parts: Sequence[Value], dim: int, lengths: Sequence[Size]) -> Value:
    decline_if(len(parts) > _MAX_PARTS)
    parts = [
        reshape_to(part.to(out.dtype), with_size(out.shape, dim, length))
        for part, length in zip(parts, lengths, strict=True)
    ]
    return prim.cat(parts, dim) if len(parts) > 1 else parts[0]


@decomposition("cat", exact_gradient=True, takes_empty=True)
def _(out: TensorType, parts: Sequence[Value], dim: int) -> Value:
    decline_if(out.numel == 0 or any(part.grad and part.numel == 0 for part in parts))
    parts, dim = [part for part in parts if part.numel != 0], axis(out, dim)
    return _join(out, parts, dim, [part.shape[dim] for part in parts])


@decomposition("stack", exact_gradient=True)
def _(out: TensorType, parts: Sequence[Value], dim: int) -> Value:
    return _join(out, parts, axis(out, dim), [1] * len(parts))


@decomposition("repeat", exact_gradient=True)
def _(out: TensorType, x: Value, repeats: Sequence[Size]) -> Value:
    shape = (*[1] * (len(repeats) - x.ndim), *x.shape)
    spaced = reshape_to(x, [extent for size in shape for extent in (1, size)])
    tiled = tuple(extent for pair in zip(repeats, shape, strict=True) for extent in pair)
    return reshape_to(broadcast_to(spaced, tiled), out.shape)


def _pad(x: Value, dim: int, before: Size, after: Size, value: Operand) -> Value:
    decline_if(not (shape_env().at_most(0, before) and shape_env().at_most(0, after)))
    return x if before == 0 and after == 0 else prim.pad(x, dim, before, after, value)


@decomposition("constant_pad_nd", exact_gradient=True)
def _(out: TensorType, x: Value, widths: Sequence[Size], value: Operand) -> Value:
    for pair in range(len(widths) // 2):
        before, after = widths[2 * pair : 2 * pair + 2]
        x = _pad(x, x.ndim - 1 - pair, before, after, fitting(value, x.dtype))
    return x


def _embed(out: TensorType, part: Value, dim: int, start: Size) -> Value:
    """`part` at `start` of `dim`, among zeros."""
    length = part.shape[dim]
    part = reshape_to(part, with_size(out.shape, dim, length))
    return _pad(part, dim, start, out.shape[dim] - start - length, False)


@decomposition("slice_backward")
def _(
    out: TensorType, grad: Value, shape: Any, dim: int, start: Size, stop: Size, step: Size
) -> Any:
    decline_if(step != 1)
    dim = axis(out, dim)
    return _embed(out, grad, dim, _start_of(start, out.shape[dim]))


@decomposition("select_backward")
def _(out: TensorType, grad: Value, shape: Any, dim: int, index: Size) -> Value:
    dim = axis(out, dim)
    row = reshape_to(grad, with_size(out.shape, dim, 1))
    return _embed(out, row, dim, _from_start(index, out.shape[dim]))


def _overwrite(x: Value, part: Value, dim: int, start: Size) -> Value:
    index = positions(x.shape, dim, x.device)
    inside = (index >= start) & (index < start + part.shape[dim])
    return prim.where(inside, widen(_embed(x.type, part.to(x.dtype), dim, start)), widen(x))


@decomposition("slice_scatter")
def _(out: TensorType, x: Value, part: Value, dim: int, start: Size, stop: Size, step: Size) -> Any:
    decline_if(step != 1)
    dim = axis(x, dim)
    return _overwrite(x, part, dim, _start_of(start, x.shape[dim]))


@decomposition("select_scatter")
def _(out: TensorType, x: Value, part: Value, dim: int, index: Size) -> Value:
    dim = axis(x, dim)
    row = reshape_to(part, with_size(x.shape, dim, 1))
    return _overwrite(x, row, dim, _from_start(index, x.shape[dim]))


def _on_diagonal(part: Value, out: TensorType, others: Any, offset: Size, *dims: int) -> Value:
    first, second = sorted(axis(out, dim) for dim in dims)
    decline_if(offset != 0 or out.shape[first] != out.shape[second])
    order = [*range(part.ndim - 1)]
    order.insert(first, part.ndim - 1)
    spread = reshape_to(prim.permute(part, order), with_size(out.shape, second, 1))
    row, column = (positions(out.shape, dim, out.device) for dim in (first, second))
    return prim.where(prim.eq(row, column), widen(spread.to(out.dtype)), others)


@decomposition("diagonal_backward")
def _(out: TensorType, grad: Value, shape: Any, *place: Any) -> Value:
    return _on_diagonal(grad, out, False, *place)


@decomposition("diagonal_scatter")
def _(out: TensorType, x: Value, part: Value, *place: Any) -> Value:
    return _on_diagonal(part, out, widen(x), *place)


def _triangle(name: str, keeps: prim.Pointwise) -> None:
    @decomposition(name, exact_gradient=True)
    def _(out: TensorType, x: Value, diagonal: Size) -> Value:
        row, column = (positions(x.shape[-2:], dim, x.device) for dim in (0, 1))
        return prim.where(keeps(column - row, diagonal), widen(x), False)


_triangle("tril", prim.le)
_triangle("triu", prim.ge)
