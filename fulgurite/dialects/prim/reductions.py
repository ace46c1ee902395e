"""Ops that reduce dimensions to size 1. The rank stays."""

import math
from collections.abc import Collection, Sequence

import torch

from fulgurite.dialects.prim.base import (
    COMPUTED,
    FLOATS,
    Kind,
    Prim,
    check_dim,
    check_sizes,
    check_tensor,
    primitive,
)
from fulgurite.dialects.prim.pointwise import eq
from fulgurite.dialects.prim.views import broadcast_to
from fulgurite.ir.builder import shape_env
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.operator import gradient
from fulgurite.ir.transforms import TangentOf, batched_alike, linear, tangent
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value


def _reduction(name: str, doc: str, dtypes: Collection[torch.dtype], *, of_nothing: bool) -> Prim:
    function = getattr(torch, name)

    def infer(x: Value, dims: Sequence[int]) -> TensorType:
        check_tensor(x, dtypes)
        check_sizes(dims)
        for dim in dims:
            check_dim(x, dim)
            if not of_nothing and not shape_env().at_most(1, x.shape[dim]):
                raise InvalidIR(f"has no value over the empty dimension {dim} of {x}")
        if not dims or list(dims) != sorted(set(dims)):
            raise InvalidIR(f"needs dimensions in rising order, got {list(dims)}")
        return x.type.replace(shape=[1 if d in dims else size for d, size in enumerate(x.shape)])

    infer.__doc__ = doc
    return primitive(name, Kind.REDUCTION, lambda x, dims: function(x, dims, keepdim=True))(infer)


sum = _reduction("sum", "The sum over `dims`.", (*FLOATS, torch.int64), of_nothing=True)
amax = _reduction("amax", "The largest over `dims`, or NaN if any is.", COMPUTED, of_nothing=False)
amin = _reduction("amin", "The least over `dims`, or NaN if any is.", COMPUTED, of_nothing=False)


@gradient(sum)
def _(grad: Value, out: Value, x: Value, dims: Sequence[int]) -> Value:
    return broadcast_to(grad, x.shape)


@gradient(amax, amin)
def _(grad: Value, out: Value, x: Value, dims: Sequence[int]) -> Value:
    tied = eq(x, out).to(x.dtype)
    return grad / sum(tied, dims) * tied


@tangent(amax, amin)
def _(tangent_of: TangentOf, out: Value, x: Value, dims: Sequence[int]) -> Value:
    tied = eq(x, out).to(x.dtype)
    return sum(tied * tangent_of(x), dims) / sum(tied, dims)


linear(sum)
batched_alike(sum, amax, amin)


def identity(reduction: str, dtype: torch.dtype) -> int | float:
    """The value that a reduction starts from."""
    if reduction == "sum":
        return 0
    if dtype.is_floating_point:
        return -math.inf if reduction == "amax" else math.inf
    if dtype == torch.bool:
        return int(reduction == "amin")
    return torch.iinfo(dtype).min if reduction == "amax" else torch.iinfo(dtype).max
