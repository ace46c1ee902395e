"""Ops that choose where each element comes from."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.dialects.prim.base import (
    Kind,
    check_dim,
    check_scalar,
    check_sizes,
    check_tensor,
    primitive,
    scalar_as_tensor,
)
from fulgurite.dialects.prim.creation import full_like
from fulgurite.dialects.prim.views import (
    reshape,
    slice,
    with_size,
)
from fulgurite.ir import sizes
from fulgurite.ir.builder import shape_env
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.operator import gradient
from fulgurite.ir.sizes import Size
from fulgurite.ir.transforms import batched_alike, linear
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Number, Operand, Value


def check_same_except(a: Value, b: Value, dim: int) -> None:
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
        check_same_except(parts[0], part, dim)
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


linear(cat)
linear(pad, "x value")
batched_alike(cat, pad)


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
