"""Ops that only renumber elements. Outside a kernel they cost nothing."""

from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.dialects.prim.base import Kind, check_dim, check_sizes, check_tensor, primitive
from fulgurite.ir import sizes
from fulgurite.ir.builder import shape_env
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.interfaces import Axis, IndexMap, fold, index_map, made_by
from fulgurite.ir.op import Op
from fulgurite.ir.operator import gradient
from fulgurite.ir.sizes import Shape, Size, format_shape
from fulgurite.ir.transforms import Batch, batched_alike, batching, linear
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value


@primitive("broadcast", Kind.VIEW, torch.Tensor.expand)
def broadcast(x: Value, shape: Shape) -> TensorType:
    """Repeat along new leading dimensions, and along those of size 1."""
    check_tensor(x)
    check_sizes(shape)
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if len(shape) < x.ndim or any(old not in (1, new) for old, new in pairs):
        raise InvalidIR(f"cannot take {format_shape(x.shape)} to {format_shape(shape)}")
    return x.type.replace(shape=shape)


@gradient(broadcast)
def _(grad: Value, out: Value, x: Value, shape: Shape) -> Value:
    return grad


@batching(broadcast)
def _(batch: Batch, x: Value, shape: Shape) -> Value:
    aligned = reshape_to(x, (batch.size, *[1] * (len(shape) + 1 - x.ndim), *x.shape[1:]))
    return broadcast(aligned, (batch.size, *shape))


@index_map.of(broadcast)
def _(op: Op) -> IndexMap:
    x, shape = op.arguments
    dims = enumerate(x.shape, len(shape) - x.ndim)
    return IndexMap(Axis(None if size == 1 else dim) for dim, size in dims)


@primitive("reshape", Kind.VIEW, torch.reshape)
def reshape(x: Value, shape: Shape) -> TensorType:
    """The same elements in the same order. Copies where the strides allow no view."""
    check_tensor(x)
    check_sizes(shape)
    if not shape_env().equal(x.numel, sizes.product(shape)):
        raise InvalidIR(f"cannot take {format_shape(x.shape)} to {format_shape(shape)}")
    return x.type.replace(shape=shape)


@gradient(reshape)
def _(grad: Value, out: Value, x: Value, shape: Shape) -> Value:
    return reshape(grad, x.shape)


@batching(reshape)
def _(batch: Batch, x: Value, shape: Shape) -> Value:
    return reshape(x, (batch.size, *shape))


@primitive("permute", Kind.VIEW, torch.permute)
def permute(x: Value, dims: Sequence[int]) -> TensorType:
    """The dimensions of `x`, in the order `dims`."""
    check_tensor(x)
    check_sizes(dims)
    if len(dims) != x.ndim or set(dims) != set(range(x.ndim)):
        raise InvalidIR(f"needs each of {x.ndim} dimensions once, got {list(dims)}")
    return x.type.replace(shape=[x.shape[dim] for dim in dims])


@gradient(permute)
def _(grad: Value, out: Value, x: Value, dims: Sequence[int]) -> Value:
    return permute(grad, [dims.index(dim) for dim in range(x.ndim)])


@batching(permute)
def _(batch: Batch, x: Value, dims: Sequence[int]) -> Value:
    return permute(x, [0, *(dim + 1 for dim in dims)])


@index_map.of(permute)
def _(op: Op) -> IndexMap:
    x, dims = op.arguments
    return IndexMap(Axis(dims.index(dim)) for dim in range(x.ndim))


def with_size(shape: Shape, dim: int, size: Size) -> Shape:
    return (*shape[:dim], sizes.normalize(size), *shape[dim + 1 :])


@primitive("slice", Kind.VIEW, torch.ops.aten.slice.Tensor)
def slice(x: Value, dim: int, start: Size, stop: Size, step: int = 1) -> TensorType:
    """Elements `start`, `start + step`, ... before `stop`. Bounds are never clamped."""
    check_tensor(x)
    check_dim(x, dim)
    check_sizes((start, stop))
    bounds = (0, start, stop, x.shape[dim])
    if type(step) is not int or step < 1 or not all(map(shape_env().at_most, bounds, bounds[1:])):
        raise InvalidIR(f"needs 0 <= start <= stop <= size and a step, got {bounds[1:]}, {step}")
    length = sizes.call("floordiv", stop - start + step - 1, step)
    return x.type.replace(shape=with_size(x.shape, dim, length))


@index_map.of(slice)
def _(op: Op) -> IndexMap:
    x, sliced, start, _, step = op.arguments
    return IndexMap(Axis(dim, step, start) if dim == sliced else Axis(dim) for dim in range(x.ndim))


batched_alike(slice)
for _view in (broadcast, reshape, permute, slice):
    linear(_view)


@fold(reshape, broadcast, slice)
def same_type(op: Op, x: Value, *_: Any) -> Value | None:
    """For an op that changes nothing unless it changes the type."""
    return x if x.type == op.values[0].type else None


@fold(reshape)
def _reshape_twice(op: Op, x: Value, shape: Shape) -> Value | None:
    inner = made_by(x, reshape)
    return reshape_to(inner[0], shape) if inner else None


@fold(broadcast)
def _broadcast_twice(op: Op, x: Value, shape: Shape) -> Value | None:
    inner = made_by(x, broadcast)
    return broadcast(inner[0], shape) if inner else None


@fold(permute)
def _permute_twice(op: Op, x: Value, dims: Sequence[int]) -> Value | None:
    if inner := made_by(x, permute):
        return permute(inner[0], [inner[1][dim] for dim in dims])
    return x if list(dims) == sorted(dims) else None


def reshape_to(x: Value, shape: Sequence[Size]) -> Value:
    """`reshape`, unless `x` has that shape."""
    shape = tuple(map(sizes.normalize, shape))
    return x if x.shape == shape else reshape(x, shape)


def broadcast_to(x: Value, shape: Shape) -> Value:
    """`broadcast`, unless `x` has that shape. Equal sizes may be written differently."""
    if x.shape == shape:
        return x
    trailing = zip(x.shape, shape[len(shape) - x.ndim :], strict=True)
    x = reshape_to(
        x, [new if old != 1 and shape_env().equal(old, new) else 1 for old, new in trailing]
    )
    return x if x.shape == shape else broadcast(x, shape)


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """The shape that all of `shapes` broadcast to."""
    common: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(common) - len(shape)):
            if size not in (1, common[dim]) and shape_env().equal(common[dim], 1):
                common[dim] = size
    return tuple(common)
