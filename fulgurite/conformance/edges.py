"""Numbers at the edges of their dtypes, and operands that are errors."""

import torch

from fulgurite.conformance.cases import SPECIAL, Case, Input, case, s0, s1, sized, vector
from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import COMPUTED, STORED
from fulgurite.ir.literals import ENUM_NAMES

f32, f64, i64 = torch.float32, torch.float64, torch.int64


def _casts(dtype: torch.dtype) -> Case:
    """A float outside an integer's range has no defined conversion, except to the narrowest."""
    if dtype.is_floating_point:
        values = [0.0, -0.0, 0.4, -1.9, 2.5, 100.7, 200.0, -300.0, 1.00390625, 1.01171875, 1e-40]
        finite, special = vector(values, dtype), vector([*SPECIAL, 65519.0, 3e38, 1e-7], dtype)
        floats = [to for to in STORED if to.is_floating_point or to == torch.bool]
        return case(
            lambda x, y: [
                *(prim.cast(x, to) for to in STORED),
                *(prim.cast(y, to) for to in floats),
            ],
            finite,
            special,
        )
    limits = [] if dtype == torch.bool else [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 77]
    return case(lambda x: [prim.cast(x, to) for to in STORED], vector([0, 1, *limits], dtype))


_NAN_ROWS = [[1.0] * 11 + [value] for value in SPECIAL] + [[-0.0] * 12, [-torch.inf] * 12]
EDGES = {
    **{f"casts-{ENUM_NAMES[dtype]}": _casts(dtype) for dtype in STORED},
    "looped-extrema-of-nan": case(
        lambda x: [op(x, [dim]) for op in (prim.amax, prim.amin, prim.sum) for dim in (0, 1)],
        Input((14, 12), values=_NAN_ROWS),
    ),
    "looped-extrema-of-every-dtype": case(
        lambda *xs: [op(x, [1]) for x in xs for op in (prim.amax, prim.amin)],
        *(Input((4, 9), dtype) for dtype in COMPUTED),
    ),
    "sum-of-nothing": case(
        lambda x: [prim.sum(prim.slice(x, dim, 2, x.shape[dim]), [dim]) for dim in (0, 1)],
        Input((s0, s1)),
        **sized((2, 2), (2, 5), (4, 2)),
    ),
    "empty-inner-dimension": case(
        lambda x: (prim.sum(x, [0, 2]), prim.sum(x, [1]), -prim.permute(x, [2, 0, 1])),
        Input((s0, 10, 0)),
    ),
    "compared-scalars": case(
        lambda x, single: (x > 0) ^ prim.not_(single > 0), Input((s0,)), Input(())
    ),
    "wrapping": case(lambda x: (x + x, x * x, -x), vector([2**31 - 1, -(2**31)], torch.int32)),
    "large-scalars": case(
        lambda x, n, m: x * n + m + (2**31 + 5), Input((4,), i64), 2**31, -(2**40)
    ),
    "f64-scalars": case(lambda x, k: (x * k, x + 0.1), vector([1.0, 1 / 3], f64), 1 + 2**-40),
    "scalars-of-1": case(lambda x, n, flag: x * n + flag, Input((4,), i64), 1, True),
    "no-contraction": case(lambda x, y: x * x - y, vector([1 + 2**-12], f32), vector([1.0], f32)),
    "subnormal": case(
        lambda x: (x * 0.5, x / x, prim.sqrt(x), prim.floor(-x)), vector([1e-40, 49.0], f32)
    ),
    "draws": case(lambda seed: prim.uniform(seed, (30, 70)), Input((), i64, values=[-12345])),
}
# On the CPU these raise, as they do in PyTorch.
FAILURES = {
    **{
        f"index-of-{index}": case(
            lambda x, at: prim.gather(x, 0, at), Input((4,)), vector([0, index], i64)
        )
        for index in (-1, 4, 2**32)
    },
    **{
        f"index-of-{index}-to-scatter": case(
            lambda x, at: prim.scatter(x, 0, at, x), Input((2,)), vector([0, index], i64)
        )
        for index in (-1, 2, 2**32)
    },
    **{
        f"{op.name.removeprefix('prim.')}-by-zero": case(op, vector([6], i64), vector([0], i64))
        for op in (prim.div, prim.rem)
    },
}
