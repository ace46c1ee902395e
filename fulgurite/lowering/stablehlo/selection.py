"""The elements of a tensor that a `gather` reads, or a `scatter` writes."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from fulgurite.ir.sizes import Shape, Size
from fulgurite.lowering.stablehlo import dialect
from fulgurite.lowering.stablehlo.emitter import Emitter, Tensor, is_static


class Index(NamedTuple):
    """Positions in one dimension. `dims` says where the tensor's own are among the elements'."""

    tensor: Tensor
    dims: Sequence[int]


def strided(hlo: Emitter, shape: Shape, steps: Mapping[int, Size]) -> Index:
    """The sum of each element's positions in some dimensions of `shape`, each times its step."""
    dims = sorted(steps)
    own = tuple(shape[dim] for dim in dims)
    terms = (hlo.map("multiply", hlo.iota(own, i), steps[dim]) for i, dim in enumerate(dims))
    total = functools.reduce(
        functools.partial(hlo.map, "add"), terms, hlo.full(0, own, torch.int64)
    )
    return Index(total, dims)


class Selection:
    """Elements of `x`, in a tensor of `shape`.

    For each dimension of `x`, `places` has an `Index` that is in range, or else the dimension of
    the elements that runs along it.
    """

    def __init__(
        self,
        hlo: Emitter,
        x: Tensor,
        shape: Shape,
        places: Sequence[Index | int],
        *,
        in_slices: bool = True,
    ) -> None:
        self.hlo, self.x, self.shape = hlo, x, tuple(shape)
        given = {dim: self._squeezed(p) for dim, p in enumerate(places) if isinstance(p, Index)}
        varying = {dim for index in given.values() for dim in index.dims}
        # The dimensions of `x` that go as one slice, which has to have a static size.
        self.whole = {
            dim: place
            for dim, place in enumerate(places)
            if in_slices and isinstance(place, int) and place not in varying
            if is_static([shape[place]]) and shape[place] == x.shape[dim]
        }
        self.indexed = [dim for dim in range(x.ndim) if dim not in self.whole]
        self.batch = batch = [dim for dim in range(len(shape)) if dim not in self.whole.values()]
        self.grid, columns = tuple(shape[dim] for dim in batch), []
        # A single index needs no dimension for its components, and IREE fails on one at any size.
        grid = (*self.grid, 1) if len(self.indexed) > 1 else self.grid
        for dim in self.indexed:
            if isinstance(place := places[dim], int):
                columns.append(hlo.iota(grid, batch.index(place)))
            else:
                tensor, dims = given[dim]
                columns.append(hlo.broadcast(tensor, grid, list(map(batch.index, dims))))
        self.indices = hlo.concatenate(columns, len(batch))

    def _squeezed(self, index: Index) -> Index:
        kept = {dim: n for dim, n in zip(index.dims, index.tensor.shape, strict=True) if n != 1}
        return Index(self.hlo.with_ones(index.tensor, tuple(kept.values())), list(kept))

    def read(self) -> Tensor:
        numbers = dialect.dimension_numbers(
            "gather",
            offset_dims=self.whole.values(),
            collapsed_slice_dims=self.indexed,
            start_index_map=self.indexed,
            index_vector_dim=len(self.batch),
        )
        extents = [size if dim in self.whole else 1 for dim, size in enumerate(self.x.shape)]
        stated = {"dimension_numbers": numbers, "slice_sizes": extents}
        return self.hlo.op("gather", [self.x, self.indices], self.shape, **stated)
