"""Ops along whole dimensions: running sums, products, sorting and flipping."""

from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.dialects.torch.decompositions.base import compute_dtype
from fulgurite.ir import sizes
from fulgurite.ir.operator import Rule
from fulgurite.ir.types import TensorType
from fulgurite.lowering.stablehlo.emitter import Emitter, Tensor, for_dtype, identity
from fulgurite.lowering.stablehlo.movement import pad
from fulgurite.lowering.stablehlo.translations.base import translation


def _accumulated(hlo: Emitter, x: Tensor, out: TensorType) -> Tensor:
    return hlo.convert(hlo.convert(x, out.dtype), compute_dtype(out.dtype))


def _running(name: str) -> Rule:
    def rule(hlo: Emitter, out: TensorType, x: Tensor, dim: int, dtype: Any) -> Tensor:
        x = _accumulated(hlo, x, out)
        if x.ndim == 0:
            return hlo.convert(x, out.dtype)
        dim, neutral = dim % x.ndim, identity(name, x.dtype)
        length = x.shape[dim]
        if sizes.is_symbolic(length):
            # A window has a static size, so here each element reduces a masked copy of its row.
            square = (*x.shape, length)
            rows = hlo.broadcast(x, square, [x.ndim if d == dim else d for d in range(x.ndim)])
            reached = hlo.compare("LE", hlo.iota(square, x.ndim), hlo.iota(square, dim))
            return hlo.convert(
                hlo.reduce(name, hlo.select(reached, rows, neutral), [x.ndim]), out.dtype
            )
        # Each step doubles the stretch that an element holds, which also keeps rounding small.
        for reach in (1 << step for step in range(max(length - 1, 0).bit_length())):
            earlier = pad(hlo, hlo.slice(x, dim, 0, length - reach), neutral, dim, reach, 0)
            x = hlo.map(for_dtype(name, x.dtype), earlier, x)
        return hlo.convert(x, out.dtype)

    return rule


translation("cumsum")(_running("add"))
translation("cumprod")(_running("multiply"))


@translation("prod", "prod.dim_int")
def _(hlo: Emitter, out: TensorType, x: Tensor, dim: Any, *options: Any) -> Tensor:
    dims = [dim % x.ndim] if options and x.ndim else range(x.ndim)
    product = hlo.reduce("multiply", _accumulated(hlo, x, out), dims)
    return hlo.convert(hlo.with_ones(product, out.shape), out.dtype)


@translation("flip")
def _(hlo: Emitter, out: TensorType, x: Tensor, dims: Sequence[int]) -> Tensor:
    return (
        hlo.op("reverse", [x], x.shape, dimensions=sorted(d % x.ndim for d in dims))
        if x.ndim and dims
        else x
    )


@translation("sort.stable")
def _(hlo: Emitter, outs: Any, x: Tensor, stable: Any, dim: int, descending: bool) -> list[Tensor]:
    def precedes(inner: Emitter, a: Tensor, b: Tensor, i: Tensor, j: Tensor) -> Tensor:
        """NaN is the largest. Equal elements keep their order, even if a sort is not stable."""

        def is_less(a: Tensor, b: Tensor) -> Tensor:
            before_nan = inner.map("and", inner.compare("EQ", a, a), inner.compare("NE", b, b))
            return inner.map("or", inner.compare("LT", a, b), before_nan)

        a, b = (b, a) if descending else (a, b)
        by_place = inner.map("and", inner.map("not", is_less(b, a)), inner.compare("LT", i, j))
        return inner.map("or", is_less(a, b), by_place)

    if x.ndim == 0:
        return [x, hlo.scalar(0, torch.int64)]
    places = hlo.iota(x.shape, dim := dim % x.ndim)
    body = hlo.body((x.dtype, x.dtype, places.dtype, places.dtype), precedes)
    types = [(x.shape, x.dtype), (x.shape, places.dtype)]
    return hlo.emit("sort", [x, places], types, body, dimension=dim, is_stable=True)
