"""Random ops, as functions of one explicit seed."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from xdsl.ir import Block, SSAValue

from fulgurite.dialects import prim
from fulgurite.dialects.prim.creation import SPLITMIX_STEP, UNIFORM_BITS
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.decompositions.base import compute_dtype, decline_if, widen
from fulgurite.dialects.torch.random import get_generator, set_generator
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value
from fulgurite.lowering.stablehlo.expansions.base import expansion

# How far apart two ops start in the seed's stream.
_STRETCH = 1 << 40
_MAX_INTEGERS = 1 << 32
GENERATOR_OPS = (get_generator, set_generator)


def is_seed(op: Op) -> bool:
    """Whether it is the draw from PyTorch's generator with which `decompose` starts a random op."""
    if op.operator is not aten("randint.low"):
        return False
    return all(user.name == prim.uniform.name for user in functions.users(op.results[0]))


def replace_seeds(blocks: Sequence[Block]) -> bool:
    """Derive them all from a new last argument of the first block. False if there is none."""
    ops = [op for block in blocks for op in functions.ops_of(block)]
    draws = _numbered(ops)
    for op in reversed([op for op in ops if op.operator in GENERATOR_OPS]):
        op.detach()
        op.erase()
    if draws:
        seed = Value(blocks[0].insert_arg(next(iter(draws)).results[0].type, len(blocks[0].args)))
        for op, number in draws.items():
            offset = (number * _STRETCH * SPLITMIX_STEP + 2**63) % 2**64 - 2**63
            with Builder.before(op):
                functions.replace_op(op, [(seed + offset).ssa])
    return bool(draws)


def _numbered(ops: Sequence[Op]) -> dict[Op, int]:
    """The generator's state is a count of draws, so one that backward repeats keeps its number."""
    draws, states, count = dict[Op, int](), dict[SSAValue, int](), 0
    for op in ops:
        if is_seed(op):
            draws[op] = count = count + 1
        elif op.operator in GENERATOR_OPS:
            states[op.results[0]] = count
            count = states[op.operands[0]] if op.operands else count
    return draws


def _uniform(out: TensorType, dtype: torch.dtype = torch.float32) -> Value:
    """Samples of [0, 1) that `dtype` holds exactly, in at least f32."""

    def draw() -> Value:
        arguments = aten("rand").bind([out.shape], {"dtype": torch.float32, "device": out.device})
        return aten("rand").emit(arguments, [out.replace(dtype=torch.float32)]).values[0]

    if dtype == torch.float64:
        return draw().to(dtype) + draw().to(dtype) * 2.0**-UNIFORM_BITS
    steps = 2 / torch.finfo(dtype).eps
    return draw() if dtype == torch.float32 else prim.floor(draw() * steps) / steps


@expansion("rand", "rand_like")
def _(out: TensorType, *_: Any) -> Value:
    return _uniform(out, out.dtype)


@expansion("uniform", "uniform_")
def _(out: TensorType, x: Value, low: Any, high: Any, generator: None) -> Value:
    unit = _uniform(out, out.dtype)
    return unit * high + (1 - unit) * low


@expansion("randn", "randn_like")
def _normal(out: TensorType, *_: Any) -> Value:
    """The Box-Muller transform."""
    radius, angle = (_uniform(out, compute_dtype(out.dtype)) for _ in range(2))
    return prim.sqrt(-2 * prim.log(1 - radius)) * prim.cos(angle * math.tau)


@expansion("normal_", "normal_functional")
def _(out: TensorType, x: Value, mean: Any, deviation: Any, generator: None) -> Value:
    return _normal(out) * deviation + mean


@expansion("bernoulli")
def _(out: TensorType, p: Value, generator: None) -> Value:
    return _uniform(out, widen(p).dtype) < widen(p)


@expansion("bernoulli.p", "bernoulli_.float")
def _(out: TensorType, x: Value, p: Any, generator: None) -> Value:
    return _uniform(out) < p


def _integers(out: TensorType, low: Any, high: Any) -> Value:
    decline_if(type(low) is not int or type(high) is not int or high - low > _MAX_INTEGERS)
    upper, lower = ((_uniform(out) * 2.0**UNIFORM_BITS).to(torch.int64) for _ in range(2))
    return prim.rem(upper * 2**UNIFORM_BITS + lower, high - low) + low


expansion("randint")(lambda out, high, *_: _integers(out, 0, high))
expansion("randint.low")(lambda out, low, high, *_: _integers(out, low, high))
