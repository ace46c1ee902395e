"""The pointwise ops, reductions and random ops that are more than one call of `fd.ops`."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch

from fulgurite.dialects.prim.creation import SPLITMIX_ROUNDS, SPLITMIX_STEP, UNIFORM_BITS
from fulgurite.lowering.nvfuser.builder import Builder, Operand, Tensor
from fulgurite.lowering.nvfuser.groups import SQUARES, Axes, elements_of

# Called with the builder, the result's dtype and the operands, of which one at least is a tensor.
Lowering: TypeAlias = Callable[..., Tensor]


def pointwise(name: str, on_bools: str | None = None) -> Lowering:
    def lower(fd: Builder, dtype: torch.dtype, *operands: Operand) -> Tensor:
        chosen = on_bools if on_bools and dtype == torch.bool else name
        return fd.pointwise(chosen, *operands, dtype=dtype)

    return lower


def wrapping(name: str) -> Lowering:
    """nvFuser prints C++, in which only unsigned integers may overflow."""

    def lower(fd: Builder, dtype: torch.dtype, *operands: Operand) -> Tensor:
        if dtype.is_floating_point:
            return fd.pointwise(name, *operands)
        unsigned = (fd.cast(x, torch.uint64) if isinstance(x, Tensor) else x for x in operands)
        return fd.cast(fd.pointwise(name, *unsigned), dtype)

    return lower


def negative(fd: Builder, dtype: torch.dtype, x: Tensor) -> Tensor:
    return fd.pointwise("neg", x) if dtype.is_floating_point else wrapping("sub")(fd, dtype, 0, x)


def absolute(fd: Builder, dtype: torch.dtype, x: Tensor) -> Tensor:
    if not dtype.is_floating_point:
        is_negative = fd.pointwise("lt", x, 0, dtype=torch.bool)
        return fd.where(is_negative, negative(fd, dtype, x), x, dtype)
    # nvFuser's `abs` negates whatever is not positive, 0.0 included. Adding 0.0 clears the sign.
    return fd.pointwise("add", fd.pointwise("abs", x), 0.0)


def sign(fd: Builder, dtype: torch.dtype, x: Tensor) -> Tensor:
    """0 for NaN, which nvFuser's `sign` passes on."""
    sides = (fd.pointwise(name, x, 0, dtype=torch.bool) for name in ("gt", "lt"))
    return fd.pointwise("sub", *(fd.cast(side, dtype) for side in sides))


def copysign(fd: Builder, dtype: torch.dtype, a: Operand, b: Operand) -> Tensor:
    magnitude = absolute(fd, dtype, fd.tensor(a, dtype))
    is_negative = fd.pointwise("signbit", fd.tensor(b, dtype), dtype=torch.bool)
    return fd.where(is_negative, fd.pointwise("neg", magnitude), magnitude, dtype)


def where(fd: Builder, dtype: torch.dtype, test: Operand, a: Operand, b: Operand) -> Tensor:
    return fd.where(fd.tensor(test, torch.bool), a, b, dtype)


def check(fd: Builder, dtype: torch.dtype, x: Operand, holds: Operand) -> Tensor:
    """A bad index reads a valid element. The host reports it."""
    return where(fd, dtype, holds, x, 0)


def uniform(fd: Builder, dtype: torch.dtype, *operands: Operand) -> Tensor:
    seed, number = (fd.cast(fd.tensor(x, torch.int64), torch.uint64) for x in operands)
    bits = fd.pointwise("add", fd.pointwise("mul", number, SPLITMIX_STEP), seed)
    for shift, multiplier in SPLITMIX_ROUNDS:
        mixed = fd.pointwise("bitwise_xor", bits, fd.pointwise("bitwise_right_shift", bits, shift))
        bits = fd.pointwise("mul", mixed, multiplier)
    top = fd.cast(fd.pointwise("bitwise_right_shift", bits, 64 - UNIFORM_BITS), dtype)
    return fd.pointwise("mul", top, 2.0**-UNIFORM_BITS)


def reduce(fd: Builder, reduction: str, x: Tensor, axes: Axes) -> Tensor:
    result = _REDUCTIONS[reduction](fd, x, axes)
    # It still has the reduced dimensions, which could not be given a place in an output's layout.
    return fd.copy(result, result.axes) if len(result.axes) > 1 else result


def _sum(fd: Builder, x: Tensor, axes: Axes) -> Tensor:
    total = _reduced(fd, "sum", x, axes)
    if not (repeated := [axis for axis in axes if axis not in x.axes]):
        return total
    count = fd.size(elements_of(repeated))
    count = fd.cast(count, x.dtype) if isinstance(count, Tensor) else count
    return wrapping("mul")(fd, x.dtype, total, count)


def _squares(fd: Builder, x: Tensor, axes: Axes) -> Tensor:
    whole = fd.in_order({*x.axes, *axes})
    return _reduced(fd, "welford", x if x.axes == whole else fd.copy(x, whole), axes)


def _extremum(name: str, fd: Builder, x: Tensor, axes: Axes) -> Tensor:
    # nvFuser cannot give one tensor two initial values, as a sum and a maximum of it would need.
    wide = fd.cast(x, torch.int32) if x.dtype == torch.bool else x
    own = fd.op("set", wide, dtype=wide.dtype, axes=wide.axes, use=name)
    extremum = _reduced(fd, name, own, axes)
    # Unless a `where` follows, it drops NaN wherever it believes that a sum carries it instead.
    return fd.cast(fd.copy(extremum, extremum.axes), x.dtype)


def _reduced(fd: Builder, name: str, x: Tensor, axes: Axes) -> Tensor:
    dims = [dim for dim, axis in enumerate(x.axes) if axis in axes]
    kept = tuple(axis for axis in x.axes if axis not in axes)
    return fd.op(name, x, dims, dtype=x.dtype, axes=kept) if dims else x


_REDUCTIONS = {
    "sum": _sum,
    SQUARES: _squares,
    "amax": partial(_extremum, "max"),
    "amin": partial(_extremum, "min"),
}
