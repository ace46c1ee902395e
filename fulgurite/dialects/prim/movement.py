"""Ops that choose where each element comes from, or goes to."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.dialects.prim.base import (
    FLOATS,
    Kind,
    check_dim,
    check_scalar,
    check_sizes,
    check_tensor,
    primitive,
    scalar_as_tensor,
)
from fulgurite.dialects.prim.creation import full, full_like
from fulgurite.dialects.prim.pointwise import eq
from fulgurite.dialects.prim.views import reshape, slice, with_size
from fulgurite.ir import sizes
from fulgurite.ir.builder import shape_env
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.interfaces import may_fail
from fulgurite.ir.operator import gradient
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Number, Operand, Value


def _check_same_except(a: Value, b: Value, dim: int) -> None:
    if (with_size(a.shape, dim, 1), a.device) != (with_size(b.shape, dim, 1), b.device):
        raise InvalidIR(f"needs operands that differ only in dimension {dim}, got {a} and {b}")


@primitive("cat", Kind.MOVEMENT, torch.cat, cost=1)
def cat(parts: Sequence[Value], dim: int) -> TensorType:
    """The parts, one after another along `dim`."""
    require(isinstance(parts, tuple | list) and parts, "needs a list of tensors")
    check_tensor(parts[0])
    for part in parts:
        check_tensor(part, (parts[0].dtype,))
        check_dim(part, dim)
        _check_same_except(parts[0], part, dim)
    shape = with_size(parts[0].shape, dim, sum(part.shape[dim] for part in parts))
    return parts[0].type.replace(shape=shape, grad=any(part.grad for part in parts))


def offsets(parts: Sequence[Any], dim: int) -> list[Size]:
    """Where each part of a `cat` starts, and where the last one ends."""
    return list(itertools.accumulate((part.shape[dim] for part in parts), initial=0))


@gradient(cat)
def _(grad: Value, out: Value, parts: Sequence[Value], dim: int) -> Any:
    bounds = itertools.pairwise(offsets(parts, dim))
    return ([slice(grad, dim, start, stop) for start, stop in bounds],)


def _pad(x: torch.Tensor, dim: int, before: int, after: int, value: Number) -> torch.Tensor:
    filler = scalar_as_tensor(value, x.dtype, x.device)
    low, high = (filler.expand(with_size(x.shape, dim, size)) for size in (before, after))
    return torch.cat((low, x, high), dim)


@primitive("pad", Kind.MOVEMENT, _pad, scalars=("value",), cost=1)
def pad(x: Value, dim: int, before: Size, after: Size, value: Operand) -> TensorType:
    """`x`, with `before` and `after` elements of `value` around it along `dim`."""
    check_tensor(x)
    check_dim(x, dim)
    check_sizes((before, after))
    check_scalar(value, x.dtype)
    require(
        shape_env().at_most(0, before) and shape_env().at_most(0, after), "cannot remove elements"
    )
    return x.type.replace(shape=with_size(x.shape, dim, before + x.shape[dim] + after))


@gradient(pad)
def _(grad: Value, out: Value, x: Value, dim: int, before: Size, after: Size, value: Any) -> Value:
    return slice(grad, dim, before, before + x.shape[dim])


@gradient(slice)
def _(grad: Value, out: Value, x: Value, dim: int, start: Size, stop: Size, step: int) -> Value:
    if not shape_env().at_most(1, length := grad.shape[dim]):
        return full_like(x, 0.0)
    span = sizes.normalize((length - 1) * step + 1)
    if step != 1:  # Zeros go between the elements.
        column = reshape(grad, (*grad.shape[: dim + 1], 1, *grad.shape[dim + 1 :]))
        spaced = pad(column, dim + 1, 0, step - 1, 0.0)
        grad = slice(reshape(spaced, with_size(grad.shape, dim, length * step)), dim, 0, span)
    return pad(grad, dim, start, sizes.normalize(x.shape[dim] - start - span), 0.0)


def _check_index(x: Value, dim: int, index: Value) -> None:
    check_tensor(index, (torch.int64,))
    check_dim(x, dim)
    check_dim(index, dim)
    _check_same_except(x, index, dim)


@primitive("gather", Kind.MOVEMENT, torch.gather, cost=2)
def gather(x: Value, dim: int, index: Value) -> TensorType:
    """Along `dim`, the element at `index`. An index outside [0, size) is an error."""
    check_tensor(x)
    _check_index(x, dim, index)
    return x.type.replace(shape=index.shape)


def _scatter(
    x: torch.Tensor, dim: int, index: torch.Tensor, updates: torch.Tensor, reduction: str
) -> torch.Tensor:
    if reduction == "sum":
        return torch.scatter_add(x, dim, index, updates)
    return torch.scatter_reduce(x, dim, index, updates, reduction)


@primitive("scatter", Kind.SCATTER, _scatter, cost=2, optional=True)
def scatter(x: Value, dim: int, index: Value, updates: Value, reduction: str = "sum") -> TensorType:
    """`x`, with each of `updates` reduced into the element at its `index` along `dim`.

    `reduction` is "sum", "amax" or "amin". An index outside [0, size) is an error.
    """
    check_tensor(x, (*FLOATS, torch.int64))
    check_tensor(updates, (x.dtype,))
    _check_index(x, dim, index)
    if (index.shape, index.device) != (updates.shape, updates.device):
        raise InvalidIR(f"needs an index for each update, got {index} and {updates}")
    if reduction not in ("sum", "amax", "amin"):
        raise InvalidIR(f'needs the reduction "sum", "amax" or "amin", got {reduction!r}')
    return x.type.replace(grad=x.grad or updates.grad)


may_fail.of(gather, scatter)(lambda op: True)


@gradient(gather)
def _(grad: Value, out: Value, x: Value, dim: int, index: Value) -> Value:
    wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
    return scatter(full(0.0, x.shape, wide.dtype, x.device), dim, index, wide).to(x.dtype)


@gradient(scatter)
def _(
    grad: Value, out: Value, x: Value, dim: int, index: Value, updates: Value, reduction: str
) -> Any:
    if reduction == "sum":
        return grad, None, None, gather(grad, dim, index)
    kept, taken = eq(x, out).to(x.dtype), eq(updates, gather(out, dim, index)).to(x.dtype)
    share = grad / scatter(kept, dim, index, taken)
    return share * kept, None, None, gather(share, dim, index) * taken
