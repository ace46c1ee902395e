"""Writes casts to and from float8 in `prim` ops, which have no such dtype, to the very bit.

Kernels round in float32, and store the bits as bytes. A cast that is undone again stores nothing.
"""

import functools
import math
from typing import NamedTuple

import torch
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fulgurite import targets
from fulgurite import torch_internals as internals
from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import STORED
from fulgurite.dialects.torch.aten import Aten, aten
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op, producer
from fulgurite.ir.types import tensor_type
from fulgurite.ir.value import Value

_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# They only say which element goes where.
_MOVES = {"view", "t", "transpose", "permute", "expand", "slice", "select", "clone", "alias"}
_MOVES |= {"squeeze", "unsqueeze"}
_SIGN, _NAN = 0x80, 0x7F


class Format(NamedTuple):
    mantissa: int
    # The least normal number, and the greatest finite one with its bits.
    tiny: float
    largest: float
    largest_bits: int
    # What a cast makes of a greater magnitude. That depends on the release of PyTorch.
    overflow: float
    overflow_bits: int
    has_infinity: bool

    @property
    def _exponent_bits(self) -> list[int]:
        """What each is worth, the greatest first. `log2` and `exp2` would not be exact."""
        return [1 << place for place in reversed(range(7 - self.mantissa))]

    def on_grid(self, magnitude: Value) -> Value:
        """The nearest number with so few bits, and a tie to even. A huge one stays above all."""
        x = prim.minimum(magnitude, 2 * self.largest)
        # Veltkamp's splitting. The product is exact, so a fused multiply-add would do no harm.
        spread = x + x * 2.0 ** (23 - self.mantissa)
        # In a sum with this, the last bit is worth one step between subnormal numbers.
        offset = self.tiny * 2.0 ** (23 - self.mantissa)
        return prim.where(x < self.tiny, (x + offset) - offset, spread - (spread - x))

    def rounded(self, x: Value) -> Value:
        y = self.on_grid(prim.abs(x))
        return prim.copysign(prim.where(y > self.largest, self.overflow, y), x)

    def encoded(self, x: Value) -> Value:
        y = self.on_grid(prim.abs(x))
        significand, exponent = y / self.tiny, prim.full_like(y, 0.0)
        for bit in self._exponent_bits:
            is_set = significand >= 2.0**bit
            significand = prim.where(is_set, significand * 2.0**-bit, significand)
            exponent = prim.where(is_set, exponent + bit, exponent)
        bits = (exponent + significand) * 2.0**self.mantissa
        bits = prim.where(y > self.largest, float(self.overflow_bits), bits)
        bits = prim.where(prim.eq(x, x), bits, float(_NAN))
        bits = prim.where(prim.copysign(1.0, x) < 0, bits + _SIGN, bits)
        return bits.to(torch.int32).to(torch.uint8)

    def decoded(self, byte: Value) -> Value:
        bits = (byte & _NAN).to(torch.float32)
        both = bits / 2.0**self.mantissa
        exponent = prim.maximum(prim.floor(both) - 1, 0.0)
        y = (both - exponent) * self.tiny
        for bit in self._exponent_bits:
            is_set = exponent >= bit
            y = prim.where(is_set, y * 2.0**bit, y)
            exponent = prim.where(is_set, exponent - bit, exponent)
        y = prim.where(bits > self.largest_bits, math.nan, y)
        if self.has_infinity:
            y = prim.where(prim.eq(bits, self.largest_bits + 1), math.inf, y)
        return prim.where(byte >= _SIGN, -y, y)


@functools.cache
def _format(dtype: torch.dtype) -> Format:
    limits = torch.finfo(dtype)
    with internals.on_real_tensors():
        ends = torch.tensor([limits.max, math.inf], dtype=torch.float32, device="cpu").to(dtype)
        (largest, overflow), bits = ends.float().tolist(), ends.view(torch.uint8).tolist()
    mantissa = round(-math.log2(limits.eps))
    has_infinity = dtype == torch.float8_e5m2
    return Format(mantissa, limits.tiny, largest, bits[0], overflow, bits[1], has_infinity)


def expand_float8(func: FuncOp, target: str | None) -> None:
    """`target` is that of `decompose`. What it could not fuse whole stays a cast of ATen's."""
    casts = list(filter(_is_cast, functions.body(func)))
    for op in casts:
        x, y = op.arguments[0], op.values[0]
        passed = torch.float32 if _is_cast(producer(_unmoved(x))) else torch.uint8
        if y.dtype not in _DTYPES and _fuses(target, y.device, passed):
            with Builder.before(op):
                functions.replace_op(op, [_numbers(x).to(y.dtype).ssa])
    for y in (op.values[0] for op in casts if op.parent is not None):
        if y.dtype in _DTYPES and _fuses(target, y.device, torch.uint8):
            _store_as_bytes(y.ssa)


def _fuses(wanted: str | None, device: torch.device, dtype: torch.dtype) -> bool:
    if wanted is None:
        return True
    trial = [prim.full.create([0, (), dtype, device], [tensor_type((), dtype, device)])]
    target = targets.choose(wanted, device, ops=trial)
    return not isinstance(target, str) and targets.unsupported(target, trial) is None


def _unmoved(x: Value) -> Value:
    return _unmoved(op.arguments[0]) if (op := producer(x)) and _is_move(op) else x


def _is_cast(op: Op | None) -> bool:
    if op is None or op.operator is not aten("_to_copy"):
        return False
    x, y = op.arguments[0], op.values[0]
    if not isinstance(x, Value) or not x.is_tensor or {x.dtype, y.dtype}.isdisjoint(_DTYPES):
        return False
    is_plain = x.device == y.device and not (x.grad or y.grad or op.argument("pin_memory"))
    other = y.dtype if x.dtype in _DTYPES else x.dtype
    return is_plain and x.numel != 0 and other in STORED and other.is_floating_point


def _is_move(op: object) -> bool:
    if not (isinstance(op, Op) and isinstance(op.operator, Aten)):
        return False
    name = op.operator.overload.overloadpacket.__name__
    return name in _MOVES and op.operator is not aten("view.dtype") and not op.values[0].grad


def _moved(op: Op, x: Value) -> Value:
    type = op.values[0].type.replace(dtype=x.dtype)
    return op.operator.emit([x, *op.arguments[1:]], [type]).values[0]


def _numbers(x: Value) -> Value:
    """The elements of a float8 tensor, in float32."""
    if (op := producer(x)) and _is_move(op):
        return _moved(op, _numbers(op.arguments[0]))
    if op and _is_cast(op):
        return _format(x.dtype).rounded(op.arguments[0].to(torch.float32))
    return _format(x.dtype).decoded(_viewed(x, torch.uint8))


def _bytes(x: Value) -> Value:
    op = producer(x)
    assert op is not None
    if _is_move(op):
        return _moved(op, _bytes(op.arguments[0]))
    return _format(x.dtype).encoded(op.arguments[0].to(torch.float32))


def _viewed(x: Value, dtype: torch.dtype) -> Value:
    return aten("view.dtype").emit([x, dtype], [x.type.replace(dtype=dtype)]).values[0]


def _store_as_bytes(x: SSAValue) -> None:
    """For whatever needs real float8, such as a matmul. The moves before that join the kernel."""
    users = list(dict.fromkeys(functions.users(x)))
    for move in filter(_is_move, users):
        _store_as_bytes(move.results[0])
    if not all(map(_is_move, users)):
        with Builder.before(x.owner):  # pyright: ignore[reportArgumentType]
            stored = _viewed(_bytes(Value(x)), Value(x).dtype)
        x.replace_uses_with_if(stored.ssa, lambda use: not _is_move(use.operation))
