"""The general matmul."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch

from fulgurite.dialects.prim.base import (
    FLOATS,
    HALVES,
    Kind,
    check_dim,
    check_sizes,
    check_tensor,
    primitive,
)
from fulgurite.dialects.prim.views import permute
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.operator import gradient
from fulgurite.ir.transforms import Batch, batching, linear
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value

# Some dimensions of the first operand, and those of the second that they pair with.
Pairs: TypeAlias = Sequence[Sequence[int]]


def free_dims(rank: int, side: int, contracted: Pairs, batch: Pairs) -> list[int]:
    """The dimensions of operand number `side` that pair with none of the other's."""
    return [dim for dim in range(rank) if dim not in (*contracted[side], *batch[side])]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _dot_general(a: torch.Tensor, b: torch.Tensor, contracted: Pairs, batch: Pairs) -> torch.Tensor:
    shape, matrices = [a.shape[dim] for dim in batch[0]], []
    for side, x in enumerate((a, b)):
        groups = batch[side], free_dims(x.ndim, side, contracted, batch), contracted[side]
        merged = [math.prod(x.shape[dim] for dim in group) for group in groups]
        ordered = x.permute([dim for group in groups for dim in group])
        matrices.append(ordered.reshape(merged).to(_wide(x.dtype)))
        shape += (x.shape[dim] for dim in groups[1])
    return torch.bmm(matrices[0], matrices[1].mT).view(shape)


@primitive("dot_general", Kind.CONTRACTION, _dot_general, optional=True)
def dot_general(a: Value, b: Value, contracted: Pairs, batch: Pairs = ((), ())) -> TensorType:
    """Sums the products of `a` and `b` over the `contracted` pairs of dimensions.

    The result has the `batch` dimensions, then the others of `a`, then those of `b`.
    Half precision is summed in f32, which the result keeps.
    """
    check_tensor(a, (*FLOATS, *HALVES))
    check_tensor(b, (a.dtype,))
    require(a.device == b.device, f"needs one device, got {a} and {b}")
    for pairs in (contracted, batch):
        is_paired = isinstance(pairs, tuple | list) and len(pairs) == 2
        require(is_paired, f"needs a list of dimensions for each operand, got {pairs}")
        for x, dims in zip((a, b), pairs, strict=True):
            check_sizes(dims)
            for dim in dims:
                check_dim(x, dim)
        if [a.shape[dim] for dim in pairs[0]] != [b.shape[dim] for dim in pairs[1]]:
            raise InvalidIR(f"needs equal sizes in the dimensions {pairs} of {a} and {b}")
    shape = [a.shape[dim] for dim in batch[0]]
    for side, x in enumerate((a, b)):
        paired = (*contracted[side], *batch[side])
        require(len(set(paired)) == len(paired), f"pairs a dimension of {x} twice")
        shape += (x.shape[dim] for dim in free_dims(x.ndim, side, contracted, batch))
    return a.type.replace(shape=shape, dtype=_wide(a.dtype), grad=a.grad or b.grad)


@gradient(dot_general)
def _(grad: Value, out: Value, a: Value, b: Value, contracted: Pairs, batch: Pairs) -> list[Value]:
    free = [free_dims(x.ndim, side, contracted, batch) for side, x in enumerate((a, b))]
    leading, middle = len(batch[0]), len(batch[0]) + len(free[0])
    in_result = tuple(range(leading, middle)), tuple(range(middle, out.ndim))

    def by(side: int, other: Value) -> Value:
        summed = in_result[1 - side], free[1 - side]
        paired = tuple(range(leading)), batch[1 - side]
        product = dot_general(grad, other.to(grad.dtype), summed, paired)
        partners = sorted(zip(contracted[1 - side], contracted[side], strict=True))
        dims = [*batch[side], *free[side], *(own for _, own in partners)]
        return permute(product, [dims.index(dim) for dim in range(len(dims))]).to(other.dtype)

    return [by(0, b), by(1, a)]


linear(dot_general, "a", "b")


@batching(dot_general)
def _(examples: Batch, a: Value, b: Value, contracted: Pairs, batch: Pairs) -> Value:
    has = a in examples, b in examples
    contracted, batch = (
        [[dim + shift for dim in dims] for dims, shift in zip(pairs, has, strict=True)]
        for pairs in (contracted, batch)
    )
    if all(has):
        return dot_general(a, b, contracted, [[0, *dims] for dims in batch])
    # The examples are the first free dimension of their operand.
    product = dot_general(a, b, contracted, batch)
    at = len(batch[0]) if has[0] else a.ndim - len(contracted[0])
    return permute(product, [at, *(dim for dim in range(product.ndim) if dim != at)])
