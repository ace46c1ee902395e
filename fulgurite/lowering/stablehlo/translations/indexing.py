"""Reads and writes at positions that tensors hold.

StableHLO cannot fail. So an index that is out of range is clamped, and a float that is read or
written there becomes NaN, which shows in the loss.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.dialects import prim
from fulgurite.dialects.torch.decompositions.base import compute_dtype
from fulgurite.ir import sizes
from fulgurite.ir.op import Op
from fulgurite.ir.sizes import Shape
from fulgurite.ir.types import TensorType
from fulgurite.lowering.stablehlo import dialect
from fulgurite.lowering.stablehlo.emitter import Emitter, Tensor, identity, is_static
from fulgurite.lowering.stablehlo.movement import reshape
from fulgurite.lowering.stablehlo.selection import Index, Selection
from fulgurite.lowering.stablehlo.translations.base import translation

_COMBINERS = {"sum": "add", "add": "add", "prod": "multiply", "multiply": "multiply"}
_COMBINERS |= {"amax": "maximum", "amin": "minimum", "atomic_sum": "add"}


class _Checked:
    """A `Selection` by indices that may be out of range."""

    def __init__(
        self, hlo: Emitter, x: Tensor, shape: Shape, places: Sequence[Index | int]
    ) -> None:
        self.hlo, self.shape, self._inside, places = hlo, shape, list[Index](), list(places)
        for dim, place in enumerate(places):
            if isinstance(place, Index):
                index = hlo.convert(place.tensor, torch.int64)
                clamped = hlo.clamp(index, x.shape[dim] - 1)
                places[dim] = Index(clamped, place.dims)
                self._inside.append(Index(hlo.compare("EQ", index, clamped), place.dims))
        self._x, self._places = x, places

    def _marked(self, elements: Tensor) -> Tensor:
        for inside, dims in self._inside if elements.dtype.is_floating_point else ():
            elements = self.hlo.select(
                self.hlo.broadcast(inside, self.shape, dims), elements, math.nan
            )
        return elements

    def read(self) -> Tensor:
        return self._marked(Selection(self.hlo, self._x, self.shape, self._places).read())

    def write(self, x: Tensor, elements: Tensor, combiner: str | None) -> Tensor:
        """`x` with the elements in place of its own, or combined with those."""
        hlo, dtype = self.hlo, compute_dtype(x.dtype) if combiner else x.dtype
        elements = self._marked(hlo.broadcast(hlo.convert(elements, dtype), self.shape))
        # IREE scatters whole slices wrongly into a tensor of symbolic size.
        selection = Selection(hlo, x, self.shape, self._places, in_slices=is_static(x.shape))
        written = _scatter_rows(selection, hlo.convert(x, dtype), elements, combiner)
        return hlo.convert(written, x.dtype)


def _scatter_rows(
    selection: Selection, x: Tensor, elements: Tensor, combiner: str | None
) -> Tensor:
    """In the one form that IREE takes at any size: a list of slices, for the first dimensions."""
    hlo, whole, depth = selection.hlo, selection.whole, len(selection.indexed)
    order, rows = [*selection.indexed, *whole], sizes.product(selection.grid)
    x, elements = (
        hlo.transpose(x, order),
        hlo.transpose(elements, [*selection.batch, *whole.values()]),
    )
    indices = hlo.convert(reshape(hlo, selection.indices, (rows, depth)), torch.int32)
    elements = reshape(hlo, elements, (rows, *x.shape[depth:]))
    numbers = dialect.dimension_numbers(
        "scatter",
        update_window_dims=range(1, elements.ndim),
        inserted_window_dims=range(depth),
        scatter_dims_to_operand_dims=range(depth),
        index_vector_dim=1,
    )
    body = (
        hlo.combiner(combiner, x.dtype) if combiner else hlo.body((x.dtype,) * 2, lambda _, a, b: b)
    )
    x = hlo.op(
        "scatter", [x, indices, elements], x.shape, body=body, scatter_dimension_numbers=numbers
    )
    return hlo.transpose(x, [order.index(dim) for dim in range(x.ndim)])


def _along(hlo: Emitter, x: Tensor, dim: int, index: Tensor) -> _Checked:
    """As `torch.gather` selects. An embedding's index is broadcast, and so it reads whole rows."""
    place = Index(*(index.unbroadcast or (index, range(index.ndim))))
    return _Checked(hlo, x, index.shape, [place if d == dim % x.ndim else d for d in range(x.ndim)])


def _advanced(hlo: Emitter, x: Tensor, indices: Sequence[Tensor | None]) -> _Checked:
    """As `x[indices]` selects."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    rank = max(index.ndim for index in given.values())
    padded = ((1,) * (rank - index.ndim) + index.shape for index in given.values())
    common = [next((n for n in extents if n != 1), 1) for extents in zip(*padded, strict=True)]
    are_adjacent = max(given) - min(given) + 1 == len(given)
    first, others = min(given) if are_adjacent else 0, [d for d in range(x.ndim) if d not in given]
    places: dict[int, Index | int] = {d: i if i < first else i + rank for i, d in enumerate(others)}
    for dim, index in given.items():
        index = hlo.convert(index, torch.int64)
        index = hlo.select(hlo.compare("LT", index, 0), hlo.map("add", index, x.shape[dim]), index)
        places[dim] = Index(index, range(first + rank - index.ndim, first + rank))
    extents = [x.shape[dim] for dim in others]
    shape = (*extents[:first], *common, *extents[first:])
    return _Checked(hlo, x, shape, [places[dim] for dim in range(x.ndim)])


def _has_no_mask(op: Op) -> bool:
    dtypes = {index.dtype for index in op.argument("indices") if index is not None}
    return bool(dtypes) and dtypes <= {torch.int64, torch.int32}


def _has_dimensions(op: Op) -> bool:
    ranks = {x.ndim for x in op.arguments if hasattr(x, "ndim")}
    return len(ranks) == 1 and 0 not in ranks and "mean" not in op.arguments


translation(prim.gather)(lambda hlo, out, x, dim, index: _along(hlo, x, dim, index).read())


@translation("index.Tensor", takes=_has_no_mask)
def _(hlo: Emitter, out: TensorType, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return _advanced(hlo, x, indices).read()


@translation("index_put", takes=_has_no_mask)
def _(hlo: Emitter, out: Any, x: Tensor, indices: Any, values: Tensor, accumulate: bool) -> Tensor:
    selection = _advanced(hlo, x, indices)
    values = hlo.with_ones(values, values.shape[max(values.ndim - len(selection.shape), 0) :])
    return selection.write(x, values, "add" if accumulate else None)


def _scatter(
    hlo: Emitter,
    out: TensorType,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    selection, combiner = _along(hlo, x, dim, index), reduce and _COMBINERS[reduce]
    for other, length in enumerate(index.shape):
        source = hlo.slice(source, other, 0, length)
    if combiner and not include_self:
        x = selection.write(x, hlo.scalar(identity(combiner, x.dtype), x.dtype), None)
    return selection.write(x, source, combiner)


translation("scatter.src", "scatter.reduce", "scatter_reduce.two", takes=_has_dimensions)(_scatter)
translation(prim.scatter)(_scatter)
translation("scatter_add", takes=_has_dimensions)(functools.partial(_scatter, reduce="sum"))
