"""Functions that look at the sign bit of a float.

IREE's `power` and `atan2` are wrong at zeros and infinities, so here they get only magnitudes.
"""

import math
from typing import Any

import torch

from fulgurite.dialects import prim
from fulgurite.ir.types import TensorType
from fulgurite.lowering.stablehlo.emitter import Emitter, Tensor
from fulgurite.lowering.stablehlo.translations.base import translation
from fulgurite.lowering.stablehlo.translations.prims import as_tensors, bitcast


def _bits(hlo: Emitter, x: Tensor) -> Tensor:
    return bitcast(hlo, x, torch.int64 if x.dtype == torch.float64 else torch.int32)


def _has_sign_bit(hlo: Emitter, x: Tensor) -> Tensor:
    return hlo.compare("LT", _bits(hlo, x), 0)


@translation(prim.copysign)
def _copysign(hlo: Emitter, out: TensorType, *operands: Any) -> Tensor:
    a, b = as_tensors(hlo, out.shape, operands)
    magnitude = hlo.map("abs", a)
    return hlo.select(_has_sign_bit(hlo, b), hlo.map("negate", magnitude), magnitude)


@translation(prim.atan2)
def _(hlo: Emitter, out: TensorType, *operands: Any) -> Tensor:
    a, b = as_tensors(hlo, out.shape, operands)
    up, right = hlo.map("abs", a), hlo.map("abs", b)
    on_diagonal = hlo.select(hlo.compare("EQ", up, 0), up, math.pi / 4)
    angle = hlo.select(hlo.compare("EQ", up, right), on_diagonal, hlo.map("atan2", up, right))
    angle = hlo.select(_has_sign_bit(hlo, b), hlo.map("subtract", math.pi, angle), angle)
    return _copysign(hlo, out, angle, a)


@translation(prim.pow)
def _(hlo: Emitter, out: TensorType, *operands: Any) -> Tensor:
    def is_whole(x: Tensor) -> Tensor:
        return hlo.compare("EQ", hlo.map("floor", x), x)

    a, b = as_tensors(hlo, out.shape, operands)
    base = hlo.map("abs", a)
    is_one = hlo.map("or", hlo.compare("EQ", base, 1), hlo.compare("EQ", b, 0))
    power = hlo.select(is_one, 1, hlo.map("power", base, b))
    is_odd = hlo.map("xor", is_whole(b), is_whole(hlo.map("multiply", b, 0.5)))
    power = hlo.select(
        hlo.map("and", is_odd, _has_sign_bit(hlo, a)), hlo.map("negate", power), power
    )
    is_negative = hlo.map("and", hlo.compare("LT", a, 0), hlo.compare("GT", a, -math.inf))
    return hlo.select(hlo.map("and", is_negative, hlo.map("not", is_whole(b))), math.nan, power)
