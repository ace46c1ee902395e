"""Ops that read or write at positions which a tensor holds."""

from typing import Any

import torch
from torch import Tensor

from fulgurite.dialects.prim.base import FLOATS, Kind, check_dim, check_tensor, primitive
from fulgurite.dialects.prim.creation import full, full_like
from fulgurite.dialects.prim.movement import check_same_except
from fulgurite.dialects.prim.pointwise import eq
from fulgurite.dialects.prim.views import broadcast, broadcast_to, reshape_to
from fulgurite.ir.builder import shape_env
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.interfaces import fold, made_by, may_fail
from fulgurite.ir.op import Op
from fulgurite.ir.operator import gradient
from fulgurite.ir.transforms import TangentOf, batched_alike, linear, linear_in, tangent
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value

# What a scatter can state, with the reduction that each stands for.
REDUCTIONS = {"sum": "sum", "atomic_sum": "sum", "amax": "amax", "amin": "amin"}


def _check_index(x: Value, dim: int, index: Value) -> None:
    check_tensor(index, (torch.int64,))
    check_dim(x, dim)
    check_dim(index, dim)
    check_same_except(x, index, dim)


@primitive("gather", Kind.MOVEMENT, torch.gather, cost=2)
def gather(x: Value, dim: int, index: Value) -> TensorType:
    """Along `dim`, the element at `index`. An index outside [0, size) is an error."""
    check_tensor(x)
    _check_index(x, dim, index)
    return x.type.replace(shape=index.shape)


def _scatter(x: Tensor, dim: int, index: Tensor, updates: Tensor, reduction: str) -> Tensor:
    if reduction in ("amax", "amin"):
        return torch.scatter_reduce(x, dim, index, updates, reduction)
    if reduction == "atomic_sum" or x.device.type == "cpu" or not x.is_floating_point():
        return torch.scatter_add(x, dim, index, updates)
    return _sorted_sum(x.movedim(dim, 0), index.movedim(dim, 0), updates.movedim(dim, 0)).movedim(
        0, dim
    )


def _sorted_sum(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    """An embedding's gradient sorts its indices, where `scatter_add` uses atomics."""
    if not updates.numel():
        return x.clone()
    takes_rows = all(
        n == 1 or step == 0 for n, step in zip(index.shape[1:], index.stride()[1:], strict=True)
    )
    width = x.shape[1:].numel()
    places = index[(..., *[0] * (x.ndim - 1))] if takes_rows else index.reshape(-1, width)
    # That op checks no index, and this lookup does.
    places = torch.arange(len(x), device=x.device).index_select(0, places.flatten())
    if not takes_rows:
        places = (places.view(-1, width) * width + torch.arange(width, device=x.device)).flatten()
    rows = updates.reshape(len(places), -1)
    sums = torch.ops.aten.embedding_dense_backward(
        rows, places, x.numel() // rows.shape[1], -1, False
    )
    return x + sums.view(x.shape)


@primitive("scatter", Kind.SCATTER, _scatter, cost=2, optional=True)
def scatter(x: Value, dim: int, index: Value, updates: Value, reduction: str = "sum") -> TensorType:
    """`x`, with each of `updates` reduced into the element at its `index` along `dim`.

    `reduction` is "sum", "amax", "amin", or "atomic_sum", which may round differently in each run.
    An index outside [0, size) is an error.
    """
    check_tensor(x, (*FLOATS, torch.int64))
    check_tensor(updates, (x.dtype,))
    _check_index(x, dim, index)
    if (index.shape, index.device) != (updates.shape, updates.device):
        raise InvalidIR(f"needs an index for each update, got {index} and {updates}")
    if reduction not in tuple(REDUCTIONS):
        raise InvalidIR(f"needs the reduction {' or '.join(REDUCTIONS)}, got {reduction!r}")
    return x.type.replace(grad=x.grad or updates.grad)


may_fail.of(gather, scatter)(lambda op: True)


def reduction_of(op: Op) -> str | None:
    """What a scatter computes, in whichever order. None for any other op."""
    return REDUCTIONS[op.argument("reduction")] if op.operator is scatter else None


def needs_an_order(op: Op) -> bool:
    """Whether it is a scatter that has to give the same bits in each run, and atomics would not."""
    is_sum = op.operator is scatter and op.argument("reduction") == "sum"
    return is_sum and op.values[0].dtype.is_floating_point


@gradient(gather)
def _(grad: Value, out: Value, x: Value, dim: int, index: Value) -> Value:
    wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
    return scatter(full(0.0, x.shape, wide.dtype, x.device), dim, index, wide).to(x.dtype)


@gradient(scatter)
def _(
    grad: Value, out: Value, x: Value, dim: int, index: Value, updates: Value, reduction: str
) -> Any:
    if REDUCTIONS[reduction] == "sum":
        return grad, None, None, gather(grad, dim, index)
    kept, taken = eq(x, out).to(x.dtype), eq(updates, gather(out, dim, index)).to(x.dtype)
    share = grad / scatter(kept, dim, index, taken, "atomic_sum")  # Counts are exact.
    return share * kept, None, None, gather(share, dim, index) * taken


linear(gather)
linear_in.of(scatter)(lambda op: [("x", "updates")] if reduction_of(op) == "sum" else ())
batched_alike(gather, scatter)


@tangent(scatter)
def _(
    tangent_of: TangentOf, out: Value, x: Value, dim: int, index: Value, updates: Value, how: str
) -> Any:
    if REDUCTIONS[how] == "sum":
        return NotImplemented
    kept, taken = eq(x, out).to(x.dtype), eq(updates, gather(out, dim, index)).to(x.dtype)
    by_x, by_updates = (tangent_of(y) or full_like(y, 0.0) for y in (x, updates))
    total = scatter(kept * by_x, dim, index, taken * by_updates)
    return total / scatter(kept, dim, index, taken, "atomic_sum")


def _repeated(x: Value) -> Value:
    """What `x` is a broadcast of, with its rank."""
    if inner := made_by(x, broadcast):
        return reshape_to(inner[0], (*[1] * (x.ndim - inner[0].ndim), *inner[0].shape))
    inner = made_by(x, full)
    return full(inner[0], (1,) * x.ndim, x.dtype, x.device) if inner else x


def _varies(x: Value, dim: int) -> bool:
    if inner := made_by(x, broadcast):
        return (*[1] * x.ndim, *inner[0].shape)[dim - x.ndim] != 1
    return not made_by(x, full)


@fold(scatter)
def _alike_in_every_column(
    op: Op, x: Value, dim: int, index: Value, updates: Value, reduction: str
) -> Value | None:
    """Such as the number of edges at each node, which `mean` counts anew for each feature."""
    operands = x, index, updates
    alike = [
        other
        for other, size in enumerate(x.shape)
        if other != dim and size != 1 and not any(_varies(y, other) for y in operands)
    ]
    if not alike or op.values[0].grad or shape_env().is_empty(x.type):
        return None
    first, index, updates = (
        broadcast_to(_repeated(y), tuple(1 if d in alike else n for d, n in enumerate(y.shape)))
        for y in operands
    )
    return broadcast(scatter(first, dim, index, updates, reduction), x.shape)
