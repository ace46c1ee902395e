"""Reshaping and padding. With symbolic sizes they gather, as IREE lacks their dynamic forms."""

from collections.abc import Iterator, Sequence
from typing import Any

from fulgurite.ir import sizes
from fulgurite.ir.sizes import Shape, Size
from fulgurite.lowering.stablehlo.emitter import Emitter, Tensor, is_static, without_ones
from fulgurite.lowering.stablehlo.selection import Index, Selection, strided


def reshape(hlo: Emitter, x: Tensor, shape: Sequence[Size]) -> Tensor:
    shape = tuple(map(sizes.normalize, shape))
    if without_ones(x.shape) == without_ones(shape):
        return hlo.with_ones(x, shape)
    if is_static((*x.shape, *shape)):
        return hlo.op("reshape", [x], shape)
    x, new = hlo.with_ones(x, without_ones(x.shape) or (1,)), without_ones(shape) or (1,)
    places: list[Index | int] = []
    for old_dims, new_dims in _groups(x.shape, new):
        if [x.shape[dim] for dim in old_dims] == [new[dim] for dim in new_dims]:
            places += new_dims
            continue
        flat, dims = strided(hlo, new, _steps(new, new_dims))
        for dim, step in _steps(x.shape, old_dims).items():
            index = flat if step == 1 else hlo.map("divide", flat, step)
            index = index if dim == old_dims[0] else hlo.map("remainder", index, x.shape[dim])
            places.append(Index(index, dims))
    return hlo.with_ones(Selection(hlo, x, new, places).read(), shape)


def _steps(shape: Shape, dims: range) -> dict[int, Size]:
    return {dim: sizes.product(shape[dim + 1 : dims.stop]) for dim in dims}


def _groups(old: Shape, new: Shape) -> Iterator[tuple[range, range]]:
    """The shortest runs of dimensions that hold the same elements in both shapes."""
    start = 0, 0
    for stop in ((i, j) for i in range(1, len(old)) for j in range(1, len(new))):
        is_later = stop[0] > start[0] and stop[1] > start[1]
        if is_later and sizes.product(old[: stop[0]]) == sizes.product(new[: stop[1]]):
            yield range(start[0], stop[0]), range(start[1], stop[1])
            start = stop
    yield range(start[0], len(old)), range(start[1], len(new))


def pad(
    hlo: Emitter, x: Tensor, value: Any, dim: int, before: Size, after: Size, step: int = 1
) -> Tensor:
    """The elements come `step` apart. Padding that is negative cuts some off."""
    if (before, after, step) == (0, 0, 1):
        return x
    span = (x.shape[dim] - 1) * step + 1
    shape = (*x.shape[:dim], sizes.normalize(before + span + after), *x.shape[dim + 1 :])
    if is_static((before, after, *shape)):
        amounts = {
            "edge_padding_low": before,
            "edge_padding_high": after,
            "interior_padding": step - 1,
        }
        stated = {k: [n if d == dim else 0 for d in range(x.ndim)] for k, n in amounts.items()}
        return hlo.op("pad", [x, hlo.scalar(value, x.dtype)], shape, **stated)
    place = hlo.map("subtract", hlo.iota((shape[dim],), 0), before)
    index = hlo.map("divide", hlo.clamp(place, span - 1), step)
    is_element = hlo.compare("EQ", hlo.map("multiply", index, step), place)
    places = [Index(index, [dim]) if d == dim else d for d in range(x.ndim)]
    elements = Selection(hlo, x, shape, places).read()
    return hlo.select(
        hlo.broadcast(is_element, shape, [dim]), elements, hlo.full(value, shape, x.dtype)
    )
