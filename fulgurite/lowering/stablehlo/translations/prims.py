"""The `prim` ops, and the ops of `torch` that hold data or change no value."""

from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.dialects import prim
from fulgurite.dialects.prim.creation import SPLITMIX_ROUNDS, SPLITMIX_STEP, UNIFORM_BITS
from fulgurite.dialects.prim.elementwise import spelling
from fulgurite.dialects.torch import boundary, constants, saving
from fulgurite.ir import sizes
from fulgurite.ir.layouts import dense_strides
from fulgurite.ir.op import Op
from fulgurite.ir.operator import Rule
from fulgurite.ir.sizes import Shape, Size
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value
from fulgurite.lowering.stablehlo.emitter import Emitter, Tensor, for_dtype, is_static
from fulgurite.lowering.stablehlo.movement import pad, reshape
from fulgurite.lowering.stablehlo.selection import strided
from fulgurite.lowering.stablehlo.translations.base import translation

_RENAMED = {
    **{"neg": "negate", "sub": "subtract", "mul": "multiply", "div": "divide", "rem": "remainder"},
    **{"round": "round_nearest_even", "sin": "sine", "cos": "cosine"},
    **{"exp": "exponential", "expm1": "exponential_minus_one", "log1p": "log_plus_one"},
}
_SAME = ("add", "floor", "ceil", "sqrt", "rsqrt", "log", "tan", "tanh")
_SAME += ("maximum", "minimum", "and", "or", "xor", "not")


def as_tensors(hlo: Emitter, shape: Shape, operands: Sequence[Any]) -> list[Tensor]:
    """The operands of a pointwise `prim` op, of which a scalar takes the tensors' dtype."""
    dtype = next(x.dtype for x in operands if isinstance(x, Tensor) and not x.is_scalar)
    return [
        x if isinstance(x, Tensor) and not x.is_scalar else hlo.full(x, shape, dtype)
        for x in operands
    ]


def _elementwise(name: str) -> Rule:
    return lambda hlo, out, *xs: hlo.map(
        for_dtype(name, out.dtype), *as_tensors(hlo, out.shape, xs)
    )


def _comparison(direction: str) -> Rule:
    return lambda hlo, out, *xs: hlo.compare(direction, *as_tensors(hlo, out.shape, xs))


def spelled(op: Op) -> Rule | None:
    """For a `prim` op that a user has added, with the name of a StableHLO op."""
    name = prim.kind_of(op) and spelling(op.name.removeprefix("prim."), "stablehlo")
    return _elementwise(name) if name else None


for _ours, _theirs in (_RENAMED | dict(zip(_SAME, _SAME, strict=True))).items():
    translation(f"prim.{_ours}")(_elementwise(_theirs))
for _ours in sizes.PREDICATES:
    translation(f"prim.{_ours}")(_comparison(_ours.upper()))

translation(prim.abs)(lambda hlo, out, x: hlo.map("abs", x) if x.dtype.is_signed else x)
translation(prim.where)(
    lambda hlo, out, mask, *xs: hlo.select(mask, *as_tensors(hlo, out.shape, xs))
)
translation(prim.cast)(lambda hlo, out, x, dtype: hlo.convert(x, dtype))
translation(prim.broadcast)(lambda hlo, out, x, shape: hlo.broadcast(x, out.shape))
translation(prim.reshape)(lambda hlo, out, x, shape: reshape(hlo, x, out.shape))
translation(prim.permute)(lambda hlo, out, x, dims: hlo.transpose(x, dims))
translation(prim.cat)(lambda hlo, out, parts, dim: hlo.concatenate(parts, dim))
translation(prim.full)(lambda hlo, out, value, *_: hlo.full(value, out.shape, out.dtype))
translation(prim.iota)(lambda hlo, out, *_: hlo.iota(out.shape, 0))
translation(boundary.result)(lambda hlo, out, x, *_: x)
# IREE cannot take a barrier of symbolic size.
translation(saving.pin)(
    lambda hlo, _, x: hlo.map("optimization_barrier", x) if is_static(x.shape) else x
)


def _written_out(operator: Any) -> None:
    translation(operator)(lambda hlo, out, *arguments: hlo.constant(operator.impl(*arguments)))


for _operator in constants.WRITTEN_OUT:
    _written_out(_operator)


def bitcast(hlo: Emitter, x: Tensor, dtype: torch.dtype) -> Tensor:
    return hlo.op("bitcast_convert", [x], x.shape, dtype=dtype)


def _keeps_width(op: Op) -> bool:
    dtypes = Value(op.operands[0]).dtype, op.values[0].dtype
    return dtypes[0].itemsize == dtypes[1].itemsize and torch.bool not in dtypes


translation("view.dtype", takes=_keeps_width)(lambda hlo, out, x, dtype: bitcast(hlo, x, dtype))


@translation(prim.slice)
def _(
    hlo: Emitter, out: TensorType, x: Tensor, dim: int, start: Size, _: Size, step: int
) -> Tensor:
    return hlo.slice(x, dim, start, out.shape[dim], step)


@translation(prim.pad)
def _(hlo: Emitter, out: Any, x: Tensor, dim: int, before: Size, after: Size, value: Any) -> Tensor:
    return pad(hlo, x, value, dim, before, after)


def _reduction(name: str) -> Rule:
    return lambda hlo, out, x, dims: hlo.with_ones(hlo.reduce(name, x, dims), out.shape)


translation(prim.sum)(_reduction("add"))
translation(prim.amax)(_reduction("maximum"))
translation(prim.amin)(_reduction("minimum"))


@translation(prim.uniform)
def _(hlo: Emitter, out: TensorType, seed: Tensor, shape: Shape) -> Tensor:
    counter = strided(hlo, out.shape, dict(enumerate(dense_strides(out.shape)))).tensor
    bits = hlo.map("add", hlo.map("multiply", counter, SPLITMIX_STEP), seed)
    for shift, multiplier in SPLITMIX_ROUNDS:
        mixed = hlo.map("xor", bits, hlo.map("shift_right_logical", bits, shift))
        bits = hlo.map("multiply", mixed, multiplier)
    top = hlo.map("shift_right_logical", bits, 64 - UNIFORM_BITS)
    return hlo.map("multiply", hlo.convert(top, torch.float32), 2.0**-UNIFORM_BITS)
