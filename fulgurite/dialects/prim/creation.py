"""Ops that make a tensor out of its own indices."""

import math
from typing import Any

import torch

from fulgurite.dialects.prim.base import (
    STORED,
    Kind,
    check_dtype,
    check_scalar,
    check_sizes,
    check_tensor,
    primitive,
    scalar_as_tensor,
)
from fulgurite.dialects.prim.views import broadcast, permute, reshape, slice
from fulgurite.ir.errors import require
from fulgurite.ir.interfaces import fold, made_by
from fulgurite.ir.op import Op
from fulgurite.ir.sizes import Shape, Size
from fulgurite.ir.types import TensorType, tensor_type
from fulgurite.ir.value import Number, Operand, Value


def _full(value: Number, shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device).copy_(
        scalar_as_tensor(value, dtype, device)
    )


@primitive("full", Kind.CREATION, _full, scalars=("value",), cost=0)
def full(value: Operand, shape: Shape, dtype: torch.dtype, device: torch.device) -> TensorType:
    """`value` in every element."""
    check_dtype(dtype, STORED)
    check_scalar(value, dtype)
    check_sizes(shape)
    require(isinstance(device, torch.device), f"needs a device, got {device}")
    return tensor_type(shape, dtype, device)


def full_like(like: Value | TensorType, value: Operand) -> Value:
    return full(value, like.shape, like.dtype, like.device)


@fold(reshape, broadcast, slice, permute)
def _view_of_constant(op: Op, x: Value, *_: Any) -> Value | None:
    inner = made_by(x, full)
    return full_like(op.values[0], inner[0]) if inner else None


@primitive(
    "iota", Kind.CREATION, lambda length, device: torch.arange(length, device=device), cost=0
)
def iota(length: Size, device: torch.device) -> TensorType:
    """0, 1, ... up to `length - 1`, in i64."""
    check_sizes((length,))
    require(isinstance(device, torch.device), f"needs a device, got {device}")
    return tensor_type((length,), torch.int64, device)


def _signed(bits: int) -> int:
    return bits - (1 << 64) if bits >> 63 else bits


# The constants of SplitMix64 (Steele, Lea and Flood, 2014, with Stafford's mix 13), as i64.
SPLITMIX_STEP = _signed(0x9E3779B97F4A7C15)
SPLITMIX_ROUNDS = ((30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB)))
UNIFORM_BITS = 24


def _logical_shift_right(bits: torch.Tensor, count: int) -> torch.Tensor:
    return (bits >> count) & ((1 << (64 - count)) - 1)


def _uniform(seed: torch.Tensor, shape: Shape) -> torch.Tensor:
    bits = torch.arange(math.prod(shape), device=seed.device) * SPLITMIX_STEP + seed
    for shift, multiplier in SPLITMIX_ROUNDS:
        bits = (bits ^ _logical_shift_right(bits, shift)) * multiplier
    top = _logical_shift_right(bits, 64 - UNIFORM_BITS)
    return (top.to(torch.float32) * 2.0**-UNIFORM_BITS).view(shape)


@primitive("uniform", Kind.CREATION, _uniform)
def uniform(seed: Value, shape: Shape) -> TensorType:
    """Samples of [0, 1): the top 24 bits of SplitMix64 at `seed` and the element's number.

    Being a pure function, it gives the same samples on every target, and backward can repeat it.
    """
    check_tensor(seed, (torch.int64,))
    check_sizes(shape)
    require(seed.shape == (), f"needs a seed with no dimensions, got {seed}")
    return tensor_type(shape, torch.float32, seed.device)
