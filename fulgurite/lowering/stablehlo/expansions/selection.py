"""Ops that find elements, or write to some of them."""

from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.dialects import prim
from fulgurite.dialects.prim import scans
from fulgurite.dialects.prim.combining import as_tree
from fulgurite.dialects.prim.views import broadcast_to, reshape_to
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.decompositions.base import axis, decline_if, fitting, positions, widen
from fulgurite.dialects.torch.decompositions.reductions import reduce
from fulgurite.ir.builder import shape_env
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value, is_tensor
from fulgurite.lowering.stablehlo.expansions.base import expansion, put, take


def is_at(x: Value, extreme: Value) -> Value:
    """An extreme is NaN if any element is."""
    return prim.eq(x, extreme) | prim.ne(x, x)


def _extremum(name: str, operator: prim.Prim) -> None:
    def find(x: Value, dim: int | None) -> tuple[Value, Value]:
        if dim is None or x.ndim == 0:
            x, dim = reshape_to(x, (x.numel,)), 0
        x, dim = widen(x), axis(x, dim)
        extreme = reduce(operator, x, [dim])
        places = prim.where(is_at(x, extreme), positions(x.shape, dim, x.device), x.shape[dim])
        return extreme, reduce(prim.amin, places, [dim])

    @expansion(f"{name}.dim")
    def _(outs: Sequence[TensorType], x: Value, dim: int, keepdim: bool) -> list[Value]:
        return [reshape_to(found, outs[0].shape) for found in find(x, dim)]

    expansion(f"arg{name}")(lambda out, x, dim, keepdim: reshape_to(find(x, dim)[1], out.shape))


_extremum("max", prim.amax)
_extremum("min", prim.amin)


expansion(prim.reduce)(lambda outs, *arguments: as_tree(*arguments))
expansion(prim.linear_scan)(lambda out, *arguments: scans.as_tree(*arguments))


@expansion("sort")
def _(outs: Any, x: Value, dim: int, descending: bool) -> Sequence[Value]:
    return aten("sort.stable").emit([x, True, dim, descending], outs).values


@expansion("topk")
def _(outs: Any, x: Value, k: Size, dim: int, largest: bool, is_sorted: bool) -> list[Value]:
    decline_if(x.ndim == 0)
    types = [out.replace(shape=x.shape) for out in outs]
    ranked = aten("sort.stable").emit([x, True, dim, largest], types).values
    return [prim.slice(part, axis(x, dim), 0, k) for part in ranked]


@expansion("scatter.value")
def _(out: TensorType, x: Value, dim: int, index: Value, value: Any) -> Value:
    filled = prim.full(fitting(value, x.dtype), index.shape, x.dtype, x.device)
    return aten("scatter.src")(x, dim, index, filled)


def _on_vectors(name: str) -> None:
    """These take a tensor with no dimensions for one of one element."""

    @expansion(name)
    def _(out: TensorType, *arguments: Any) -> Value:
        given = [reshape_to(x, (1,)) if is_tensor(x) and not x.ndim else x for x in arguments]
        decline_if(given == list(arguments))
        return reshape_to(aten(name).emit(given).values[0], out.shape)


for _name in ("gather", "index_select", "scatter.src", "scatter_add", "scatter_reduce.two"):
    _on_vectors(_name)


@expansion("embedding_dense_backward")
def _(out: TensorType, grad: Value, index: Value, rows: Size, padding: Size, scales: bool) -> Value:
    decline_if(scales)
    grad = widen(grad)
    if padding != -1:
        grad = prim.where(prim.eq(reshape_to(index, (*index.shape, 1)), padding), 0, grad)
    return put(prim.full(0, out.shape, grad.dtype, out.device), [index], grad, add=True)


@expansion("_unsafe_index.Tensor")
def _(out: TensorType, x: Value, indices: Any) -> Value:
    return aten("index.Tensor").emit([x, indices], [out]).values[0]


@expansion("_unsafe_index_put", "_index_put_impl")
def _(out: TensorType, x: Value, indices: Any, values: Value, add: bool, *_: Any) -> Value:
    return put(x, indices, values, add=add)


@expansion("index_put")
def _(out: TensorType, x: Value, indices: Any, values: Value, add: bool) -> Value:
    """`x[mask] = value`. With more values than one, their count would depend on the mask."""
    *skipped, mask = indices
    decline_if(any(map(is_tensor, skipped)) or values.numel != 1)
    mask = reshape_to(mask, (*mask.shape, *[1] * (x.ndim - len(skipped) - mask.ndim)))
    old, new = widen(x), widen(reshape_to(values, ()).to(x.dtype))
    if add:
        new = old | new if x.dtype == torch.bool else old + new
    return prim.where(mask.to(torch.bool), new, old)


def _steps(shape: Sequence[Size], strides: Sequence[Size], offset: Size, like: Value) -> Value:
    index = prim.full(offset, (), torch.int64, like.device)
    for dim, stride in enumerate(strides):
        index = index + positions(shape, dim, like.device) * stride
    return broadcast_to(index, tuple(shape))


@expansion("as_strided")
def _(out: TensorType, x: Value, shape: Any, strides: Any, offset: Size | None) -> Value:
    return take(reshape_to(x, (x.numel,)), 0, _steps(out.shape, strides, offset or 0, x))


@expansion("unfold")
def _(out: TensorType, x: Value, dim: int, size: Size, step: Size) -> Value:
    decline_if(x.ndim == 0)
    dim = axis(x, dim)
    windows = take(x, dim, _steps((out.shape[dim], size), (step, 1), 0, x))
    return prim.permute(windows, [*range(dim + 1), *range(dim + 2, windows.ndim), dim + 1])


def _diagonal(x: Value, offset: int, length: Size) -> list[Value]:
    steps = prim.iota(length, x.device)
    return [steps + max(-offset, 0), steps + max(offset, 0)]


def _order(x: Value, first: int, second: int) -> list[int]:
    last = [axis(x, first), axis(x, second)]
    return [*(dim for dim in range(x.ndim) if dim not in last), *last]


@expansion("diagonal")
def _(out: TensorType, x: Value, offset: int, *dims: int) -> Value:
    indices = [*[None] * (x.ndim - 2), *_diagonal(x, offset, out.shape[-1])]
    return aten("index.Tensor").emit([prim.permute(x, _order(x, *dims)), indices], [out]).values[0]


@expansion("diagonal_scatter")
def _(out: TensorType, x: Value, part: Value, offset: int, *dims: int) -> Value:
    order = _order(x, *dims)
    indices = [*[None] * (x.ndim - 2), *_diagonal(x, offset, part.shape[-1])]
    written = put(prim.permute(x, order), indices, part.to(x.dtype), add=False)
    return prim.permute(written, [order.index(dim) for dim in range(x.ndim)])


@expansion("slice_scatter")
def _(out: TensorType, x: Value, part: Value, dim: int, start: Any, stop: Any, step: Size) -> Value:
    if part.numel == 0:
        return x
    dim, start, at_most = axis(x, dim), start or 0, shape_env().at_most
    start = start if at_most(0, start) else start + x.shape[dim]
    start = start if at_most(0, start) else 0
    index = prim.iota(part.shape[dim], x.device) * step + start
    return put(x, [*[None] * dim, index], part.to(x.dtype), add=False)
