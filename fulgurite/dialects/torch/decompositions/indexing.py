"""Reads and reductions at positions that a tensor holds."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import FLOATS
from fulgurite.dialects.prim.lookups import needs_an_order
from fulgurite.dialects.prim.reductions import identity
from fulgurite.dialects.prim.views import broadcast_to, common_shape, reshape_to, with_size
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.decompositions.base import (
    DECOMPOSITIONS,
    Declined,
    along,
    as_tensor,
    axis,
    compute_dtype,
    decline_if,
    decomposition,
    fitting,
    widen,
)
from fulgurite.ir import sizes
from fulgurite.ir.builder import shape_env
from fulgurite.ir.interfaces import made_by
from fulgurite.ir.op import Op, producer
from fulgurite.ir.sizes import Shape
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value


def _as_index(index: Value) -> Value:
    decline_if(index.dtype not in (torch.int32, torch.int64))
    return index.to(torch.int64)


def _spread(x: Value, dim: int, index: Value) -> Value:
    """Each element of `index` in order, repeated over a whole slice of `x`."""
    shape = with_size(x.shape, dim, index.numel)
    return broadcast_to(along(_as_index(index), dim, x.ndim), shape)


def _take(x: Value, dim: int, index: Value) -> Value:
    return prim.gather(x, dim, _spread(x, dim, index))


def _corner(x: Value, shape: Shape) -> Value:
    """The first elements along each dimension."""
    for dim, size in enumerate(shape):
        if size != x.shape[dim]:
            decline_if(not shape_env().at_most(size, x.shape[dim]))
            x = prim.slice(x, dim, 0, size)
    return x


@decomposition("embedding")
def _(out: TensorType, table: Value, index: Value, *_: Any) -> Value:
    return reshape_to(_take(table, 0, index), out.shape)


@decomposition("index_select")
def _(out: TensorType, x: Value, dim: int, index: Value) -> Value:
    decline_if(x.ndim == 0 or index.ndim > 1)
    return _take(x, axis(x, dim), index)


@decomposition("gather")
def _(out: TensorType, x: Value, dim: int, index: Value, sparse_grad: bool) -> Value:
    decline_if(x.ndim == 0 or index.ndim != x.ndim)
    dim = axis(x, dim)
    return prim.gather(_corner(x, with_size(index.shape, dim, x.shape[dim])), dim, _as_index(index))


class _Selection(NamedTuple):
    """What `x[indices]` selects, as one index into a reshape of `x`."""

    merged: Shape
    dim: int
    places: Value

    @property
    def shape(self) -> Shape:
        return *self.merged[: self.dim], *self.places.shape, *self.merged[self.dim + 1 :]


def _select(x: Value, indices: Sequence[Value | None]) -> _Selection:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    decline_if(not dims or dims[-1] - dims[0] + 1 != len(dims))
    extents = [x.shape[dim] for dim in dims]
    given = [_as_index(index) for index in indices if index is not None]
    given = [prim.where(i < 0, i + size, i) for i, size in zip(given, extents, strict=True)]
    flat = given[0]
    if len(given) > 1:
        for index, size in zip(given[1:], extents[1:], strict=True):
            flat = flat * size + index
        # One bad index could add up to a good position, so it becomes one that is refused.
        tests = ((i >= 0) & (i < size) for i, size in zip(given, extents, strict=True))
        flat = prim.where(functools.reduce(prim.and_, tests), flat, -1)
    merged = *x.shape[: dims[0]], sizes.product(extents), *x.shape[dims[-1] + 1 :]
    return _Selection(merged, dims[0], broadcast_to(flat, common_shape([i.shape for i in given])))


@decomposition("index.Tensor")
def _(out: TensorType, x: Value, indices: Sequence[Value | None]) -> Value:
    merged, dim, index = _select(x, indices)
    return reshape_to(_take(reshape_to(x, merged), dim, index), out.shape)


def _scattered(x: Value, updates: Value) -> tuple[Value, Value]:
    """Both in a dtype that `prim.scatter` takes."""
    decline_if(x.dtype != updates.dtype)
    dtype = compute_dtype(x.dtype) if x.dtype.is_floating_point else torch.int64
    # A wider copy of all of `x` would cost more than a few updates do.
    decline_if(dtype != x.dtype and _exceeds(x, updates))
    return x.to(dtype), updates.to(dtype)


def _exceeds(x: Value, updates: Value) -> bool:
    return shape_env().hint(x.numel) > shape_env().hint(updates.numel)


def _fits(x: Value, shape: Shape) -> bool:
    """Shape functions let through some operands that the kernels refuse."""
    return x.ndim == len(shape) and all(map(shape_env().equal, x.shape, shape))


def _sum_by_atomics(x: Value) -> str:
    """The reduction of `scatter_add` and `index_add`, which off the CPU add in any order."""
    is_ordered = x.device.type == "cpu" or torch.are_deterministic_algorithms_enabled()
    return "sum" if is_ordered else "atomic_sum"


def _follows_from_scores(x: Value) -> bool:
    """Whether only fusible ops stand between it and a batched matmul, as for a bias's gradient."""
    waiting, seen = [x.ssa], set[Op]()
    while waiting:
        if (op := producer(waiting.pop())) is None or op in seen:
            continue
        seen.add(op)
        if op.operator in (aten("bmm"), aten("baddbmm")):
            return True
        if prim.kind_of(op) or op.operator.is_view or op.name in DECOMPOSITIONS:
            waiting += op.operands
    return False


def _scatter(x: Value, dim: int, index: Value, updates: Value, reduction: str) -> Value:
    result = prim.scatter(x, dim, index, updates, reduction)
    if x.device.type != "cpu" and (op := producer(result)) and needs_an_order(op):
        # On a GPU it stays a library call, so as a `prim` op it gains only by joining attention.
        decline_if(not _follows_from_scores(updates))
    return result


def _add_slices(x: Value, dim: int, index: Value, updates: Value, reduction: str = "sum") -> Value:
    """The mirror of `_take`."""
    places = _spread(x, dim, index)
    x, updates = _scattered(x, reshape_to(updates, places.shape))
    return _scatter(x, dim, places, updates, reduction)


@decomposition("embedding_dense_backward")
def _(out: TensorType, grad: Value, index: Value, rows: Any, padding: Any, scales: bool) -> Value:
    decline_if(scales or not _fits(grad, (*index.shape, out.shape[1])))
    if padding != -1:
        is_padding = prim.eq(reshape_to(_as_index(index), (*index.shape, 1)), padding)
        grad = prim.where(is_padding, 0, widen(grad)).to(grad.dtype)
    return _add_slices(prim.full_like(out, 0), 0, index, grad)


@decomposition("index_add")
def _(out: TensorType, x: Value, dim: int, index: Value, source: Value, alpha: Any) -> Value:
    decline_if(x.ndim == 0 or index.ndim > 1)
    dim = axis(x, dim)
    decline_if(not _fits(source, with_size(x.shape, dim, index.numel)))
    if alpha != 1:
        decline_if(x.dtype not in FLOATS or isinstance(alpha, complex))
        source = source * fitting(alpha, x.dtype)
    return _add_slices(x, dim, index, source, _sum_by_atomics(x))


def _put_by_selecting(x: Value, indices: Sequence[Value | None], values: Value) -> Value:
    """For `x[mask] = number` and `x[arange(len(x)), labels] = values`, which repeat no position."""
    given = [index for index in indices if index is not None]
    decline_if(values.dtype != x.dtype or len(given) != len(indices))
    match given:
        case [mask] if mask.dtype == torch.bool and values.numel == 1 and values.ndim <= 1:
            decline_if(not _fits(mask, x.shape[: mask.ndim]))
            chosen = reshape_to(mask, (*mask.shape, *[1] * (x.ndim - mask.ndim)))
            return prim.where(chosen, reshape_to(values, ()), x)
        case [rows, labels] if x.ndim == 2 and made_by(rows, aten("arange"), prim.iota):
            decline_if(not all(_fits(_as_index(index), x.shape[:1]) for index in given))
            decline_if(values.shape != () and not _fits(values, x.shape[:1]))
            columns = prim.iota(x.shape[1], x.device)
            # Looking each label up raises for one that is out of range.
            labels = _take(columns, 0, _select(columns, [labels]).places)
            chosen = prim.eq(along(labels, 0, 2), along(columns, 1, 2))
            return prim.where(chosen, along(values, 0, 2), x)
    raise Declined


@decomposition("index_put", "_unsafe_index_put", "_index_put_impl")
def _(out: TensorType, x: Value, indices: Any, values: Value, accumulate: bool, *_: Any) -> Value:
    if not accumulate and producer(x) is not None:
        return _put_by_selecting(x, indices, values)
    # A few elements of an argument, such as a cache, are better written in place.
    decline_if(not accumulate or (producer(x) is None and _exceeds(x, values)))
    selection = _select(x, indices)
    pairs = zip(reversed(values.shape), reversed(selection.shape), strict=False)
    decline_if(values.ndim > len(selection.shape))
    decline_if(not all(given == 1 or shape_env().equal(given, size) for given, size in pairs))
    (merged, dim, index), values = selection, broadcast_to(values, selection.shape)
    return reshape_to(_add_slices(reshape_to(x, merged), dim, index, values), out.shape)


@decomposition("scatter_reduce.two")
def _scatter_reduce(
    out: TensorType,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str = "sum",
    include_self: bool = True,
) -> Value:
    decline_if(x.ndim == 0 or index.ndim != x.ndim or source.ndim != x.ndim)
    decline_if(reduce not in ("sum", "mean", "amax", "amin"))
    decline_if(reduce == "mean" and not x.dtype.is_floating_point)
    dim = axis(x, dim)
    shape = with_size(x.shape, dim, index.shape[dim])
    decline_if(not _fits(index, shape))
    (x, source), index = (
        _scattered(x, _corner(source, shape)),
        broadcast_to(_as_index(index), shape),
    )
    if reduce in ("sum", "mean"):
        start = x if include_self else prim.full_like(x, 0)
        total = _scatter(start, dim, index, source, _sum_by_atomics(x))
    else:
        # Atomics keep a NaN only if they have written it themselves.
        total = prim.scatter(
            prim.full_like(x, identity(reduce, x.dtype)), dim, index, source, reduce
        )
        total = (
            (prim.maximum if reduce == "amax" else prim.minimum)(x, total)
            if include_self
            else total
        )
    if include_self and reduce != "mean":
        return total
    count = _count(x, dim, index) + int(include_self)
    return prim.where(count > 0, total / count.to(x.dtype) if reduce == "mean" else total, x)


decomposition("scatter_add")(_scatter_reduce)


def _count(x: Value, dim: int, index: Value) -> Value:
    """How often each element of `x` is chosen."""
    zeros = prim.full(0, x.shape, torch.int64, x.device)
    return prim.scatter(zeros, dim, index, prim.full_like(index, 1))


@decomposition("scatter.value")
def _(out: TensorType, x: Value, dim: int, index: Value, value: Any) -> Value:
    """As in the gradient of a reduction that leaves `x` out."""
    decline_if(x.ndim == 0 or index.ndim != x.ndim or _exceeds(x, index))
    dim = axis(x, dim)
    decline_if(not _fits(index, shape := with_size(x.shape, dim, index.shape[dim])))
    is_chosen = _count(x, dim, broadcast_to(_as_index(index), shape)) > 0
    return prim.where(is_chosen, as_tensor(fitting(value, x.dtype), x.dtype, x.device), widen(x))
