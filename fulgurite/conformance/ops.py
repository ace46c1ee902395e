"""Each `prim` op by itself, on each dtype that it takes."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from fulgurite.conformance.cases import SPECIAL, Case, Input, case, s0, s1, vector
from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import BITS, COMPUTED, FLOATS, NUMBERS, STORED
from fulgurite.ir.literals import ENUM_NAMES
from fulgurite.ir.value import Value

_COMMON = [dtype for dtype in STORED if dtype.itemsize > 2 or dtype not in NUMBERS]


def _samples(dtype: torch.dtype) -> Any:
    return SPECIAL if dtype.is_floating_point else [0, 1, -1, 2, -7, 7, 100]


def _unary(op: Any, dtype: torch.dtype) -> Case:
    """A naive `log1p` or `expm1` is wrong near 0, and a naive `tanh` far from it."""
    extremes = [1e-6, -3e-4, -20.3, 60.7] if dtype.is_floating_point else []
    return case(op, vector(_samples(dtype) + extremes, dtype))


def _binary(op: Any, dtype: torch.dtype) -> Case:
    """Every pair of samples, then constants and a symbolic scalar on either side."""
    divides = op in (prim.div, prim.rem) and not dtype.is_floating_point
    samples = [x for x in _samples(dtype) if x or not divides]
    constants = (
        [0.1, -0.0, 2] if dtype.is_floating_point else [True] if dtype == torch.bool else [-3]
    )

    def body(a: Value, b: Value, k: Value) -> Any:
        return [op(a, b), *(x for c in (*constants, k) for x in (op(a, c), op(c, b)))]

    left, right = zip(*itertools.product(samples, samples), strict=True)
    return case(body, vector(left, dtype), vector(right, dtype), constants[0])


def _pointwise_cases() -> Iterator[tuple[str, Case]]:
    floats = "floor ceil trunc round sqrt rsqrt erf exp exp2 expm1 log log2 log10 log1p"
    floats += " sin cos tan asin acos atan sinh cosh tanh"
    for make, names, dtypes in (
        (_unary, floats, FLOATS),
        (_unary, "neg abs sign", NUMBERS),
        (_unary, "not_", BITS),
        (_binary, "add sub mul div rem", NUMBERS),
        (_binary, "pow atan2 copysign", FLOATS),
        (_binary, "maximum minimum eq ne lt le gt ge", COMPUTED),
        (_binary, "and_ or_ xor", BITS),
    ):
        for name, dtype in itertools.product(names.split(), dtypes):
            yield f"{name}-{ENUM_NAMES[dtype]}", make(getattr(prim, name), dtype)


def _moves(x: Value, y: Value) -> Any:
    one = x.dtype == torch.bool or 1
    return (
        prim.cat([x, y, prim.broadcast(prim.slice(y, 1, 1, 2), (s0, 3))], 1),
        prim.pad(x, 0, 1, s1, one),
        prim.slice(x, 0, 1, s0),
        prim.slice(x, 1, 1, 6, 2),
        prim.permute(x, [1, 0]),
        prim.reshape(x, (2 * s0, 3)),
        prim.full(one, (s1, 2), x.dtype, x.device),
    )


def _two_casts(x: Value) -> Any:
    return [x.to(a).to(b) for a, b in itertools.permutations(_COMMON, 2)]


def _extrema(x: Value) -> Any:
    return prim.amax(x, [1]), prim.amin(x, [0]), prim.amax(x, [0, 1])


def _choices(condition: Value, a: Value, b: Value) -> Any:
    return prim.where(condition, a, b), prim.where(condition, True, b)


def _cases_by_dtype() -> Iterator[tuple[str, Case]]:
    for dtype in STORED:
        name, x = ENUM_NAMES[dtype], Input((s0, 6), dtype)
        yield f"moves-{name}", case(_moves, x, Input((s0, 2), dtype))
        if dtype in _COMMON:
            values = [0, 1, -3, 257, 2049] + [0.3, -2.7, 1e-9] * dtype.is_floating_point
            yield f"cast-{name}", case(lambda x: [prim.cast(x, to) for to in _COMMON], x)
            yield f"two-casts-{name}", case(_two_casts, vector(values, dtype))
        if dtype in COMPUTED:
            yield f"extrema-{name}", case(_extrema, x)
            yield f"where-{name}", case(_choices, Input((s0, 6), torch.bool), x, x)


OPS = {**dict(_pointwise_cases()), **dict(_cases_by_dtype())}
