"""Random kernels that are dense in views, concatenations, gathers and reductions.

They compute with integers, so every result is exact.
"""

import itertools
import random
from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.conformance.cases import Case, Input, case, s0, s1
from fulgurite.dialects import prim
from fulgurite.dialects.prim.views import broadcast_to, with_size
from fulgurite.ir import layouts, sizes
from fulgurite.ir.value import Value

SYMBOLS = ({"s0": 5, "s1": 3}, {"s0": 5, "s1": 4}, {"s0": 2, "s1": 2})
MAX_ELEMENTS = 600


def values_of(size: Any) -> list[int]:
    return [sizes.evaluate(size, symbols) for symbols in SYMBOLS]


def generated_case(seed: int) -> Case:
    draw = random.Random(seed)
    extents = [1, 2, 3, 4, 4, 6, 12, *draw.choice([[], [s0, s0, s1, s1]])]

    def operand() -> Input:
        shape = tuple(draw.choices(extents, k=draw.randint(1, 3)))
        order = draw.sample(range(len(shape)), len(shape))
        with_gaps = layouts.dense_strides(tuple(size + 1 for size in shape), order)
        overlapping = tuple(draw.choices([0, 1, 2, 4], k=len(shape)))
        strides = [None, None, layouts.dense_strides(shape, order), with_gaps, overlapping]
        return Input(shape, torch.int64, draw.choice(strides))

    operands = [operand() for _ in range(draw.randint(1, 3))]
    return case(lambda *xs: Steps(seed, extents, xs).results(), *operands, symbols=SYMBOLS)


class Steps:
    """Each `step_` method makes a value from `x`, mostly along its dimension `dim`."""

    def __init__(self, seed: int, extents: list[Any], operands: Sequence[Value]) -> None:
        self.draw, self.extents, self.values = random.Random(seed), extents, list(operands)

    def results(self) -> list[Value]:
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(self.draw.randint(5, 12)):
            x = self.values[-1] if self.draw.random() < 0.55 else self.draw.choice(self.values)
            is_large = max(values_of(x.numel)) > MAX_ELEMENTS
            step = self.step_reduce if is_large else self.draw.choice(steps)
            self.values.append(step(x, self.draw.randrange(x.ndim)))
        return [x for x in self.values if x.ssa.first_use is None or self.draw.random() < 0.15]

    def other(self, shape: tuple[Any, ...]) -> Value:
        """Any earlier value, brought to `shape`."""
        x = self.draw.choice(self.values)
        if x.numel == sizes.product(shape):
            return prim.reshape(x, shape)
        padded = (1,) * len(shape) + x.shape
        cut = len(padded) - len(shape) + 1
        x = prim.reshape(x, (sizes.product(padded[:cut]), *padded[cut:]))
        for dim, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
            if sizes.provably_le(new, old):
                x = prim.slice(x, dim, 0, new)
            elif old != 1 and sizes.provably_le(old, new):
                x = prim.pad(x, dim, sizes.normalize(new - old), 0, 1)
            else:
                x = prim.amax(x, [dim])
        return broadcast_to(x, shape)

    def step_combine(self, x: Value, dim: int) -> Value:
        return self.draw.choice([prim.add, prim.sub, prim.maximum])(x, self.other(x.shape))

    def step_permute(self, x: Value, dim: int) -> Value:
        return prim.permute(x, self.draw.sample(range(x.ndim), x.ndim))

    def step_slice(self, x: Value, dim: int) -> Value:
        size = x.shape[dim]
        cut = self.draw.randrange(min(values_of(size)))
        bounds = [(cut, size), (0, size - cut), (size - cut - 1, size), (cut, size, 2)]
        return prim.slice(x, dim, *map(sizes.normalize, self.draw.choice(bounds)))

    def step_reshape(self, x: Value, dim: int) -> Value:
        factors = []
        for size in x.shape:
            for factor in (2, 2, 3, s0, s1):
                if (rest := sizes.quotient(size, factor)) is not None:
                    factors, size = [*factors, factor], rest
            factors.append(size)
        if self.draw.random() < 0.5:
            self.draw.shuffle(factors)
        cuts = sorted(self.draw.choices(range(len(factors) + 1), k=self.draw.randint(0, 3)))
        runs = itertools.pairwise([0, *cuts, len(factors)])
        return prim.reshape(x, tuple(sizes.product(factors[a:b]) for a, b in runs))

    def step_cat(self, x: Value, dim: int) -> Value:
        lengths = self.draw.choices([x.shape[dim]] * 4 + self.extents, k=self.draw.randint(1, 2))
        parts = [x, *(self.other(with_size(x.shape, dim, length)) for length in lengths)]
        return prim.cat(self.draw.sample(parts, len(parts)), dim)

    def step_pad(self, x: Value, dim: int) -> Value:
        return prim.pad(x, dim, *self.draw.choices([0, 0, *self.extents], k=2), 3)

    def step_reduce(self, x: Value, dim: int) -> Value:
        reduction = self.draw.choice([prim.sum, prim.sum, prim.amax, prim.amin])
        return reduction(x, sorted({dim, self.draw.randrange(x.ndim)}))

    def step_broadcast(self, x: Value, dim: int) -> Value:
        shape = (1, *x.shape) if x.ndim < 4 else x.shape
        return prim.broadcast(
            x, tuple(self.draw.choice(self.extents) if n == 1 else n for n in shape)
        )

    def step_gather(self, x: Value, dim: int) -> Value:
        shape = with_size(x.shape, dim, self.draw.choice(self.extents))
        index = self.other(tuple(self.draw.choice([size, size, 1]) for size in shape))
        return prim.gather(x, dim, broadcast_to(prim.rem(prim.abs(index), x.shape[dim]), shape))
