"""The regions that nvFuser is tested on, those it cannot take, and one for each kind of tiling."""

import attrs
import pytest
import torch
from lowering.nvfuser.prim_cases import PRIM_CASES, SPECIAL, Input, case, s0, s1

from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import STORED
from fulgurite.ir.literals import ENUM_NAMES

f32, f64, i64 = torch.float32, torch.float64, torch.int64


def vector(values, dtype):
    """Python's floats keep their precision, which they would not in `Input.values`."""
    return _Exact((len(values),), dtype, values=values)


class _Exact(Input):
    def make(self, symbols, device):
        return torch.tensor(self.values, dtype=self.dtype, device=device)


def _narrow_cases():
    for dtype in (torch.int8, torch.uint8, torch.int16):
        for name, wide in PRIM_CASES.items():
            if name.endswith("-Int32") and not name.startswith("cast"):
                inputs = [
                    attrs.evolve(x, dtype=dtype) if getattr(x, "dtype", None) == torch.int32 else x
                    for x in wide.inputs
                ]
                yield name.replace("Int32", ENUM_NAMES[dtype]), attrs.evolve(wide, inputs=inputs)


def _casts(dtype):
    """A float outside an integer's range has no defined conversion, except to the narrowest."""
    if dtype.is_floating_point:
        values = [0.0, -0.0, 0.4, -1.9, 2.5, 100.7, 200.0, -300.0, 1.00390625, 1.01171875, 1e-40]
        finite, special = vector(values, dtype), vector([*SPECIAL, 65519.0, 3e38, 1e-7], dtype)
        floats = [to for to in STORED if to.is_floating_point or to == torch.bool]
        body = lambda x, y: [*map(prim.cast, [x] * 10, STORED), *map(prim.cast, [y] * 5, floats)]
        return case(body, finite, special)
    limits = [] if dtype == torch.bool else [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 77]
    return case(lambda x: [prim.cast(x, to) for to in STORED], vector([0, 1, *limits], dtype))


def _softmax(x):
    powers = prim.exp(x - prim.amax(x, [1]))
    return powers / prim.sum(powers, [1])


def _norm_backward(x, grad):
    """Sums within rows and across them, from one read."""
    return grad - x * prim.sum(grad * x, [1]) / 256, prim.sum(grad * x, [0]), prim.sum(grad, [0])


def _costly(x):
    for _ in range(7):
        x = prim.sin(x)
    return x


def _shared(x):
    """A value that is stored, since two sweeps need it."""
    y = _costly(x)
    return y - prim.amax(y, [1])


def _symmetric(x):
    """A result that is read again, by other threads than those that wrote it."""
    y = x - prim.amax(x, [1, 2])
    return y, y + prim.permute(y, [0, 2, 1])


def _finished_and_moved(x):
    total = prim.sum(prim.round(x), [0])
    return total - prim.permute(total, [0, 2, 1])


def _reduced(*dims):
    """Sums of integers, which are exact in any order."""
    return lambda x: (prim.sum(prim.round(x), dims), prim.amax(x, dims), prim.amin(x > 8, dims))


def _sized(*pairs):
    return {"symbols": tuple({"s0": a, "s1": b} for a, b in pairs)}


TILINGS = {
    "short-rows": case(_softmax, Input((70, 20))),
    "row-on-chip": case(_softmax, Input((2, 5000))),
    "looped-rows": case(_softmax, Input((2, 8200))),
    "symbolic-rows": case(_softmax, Input((s0, s1)), **_sized((3, 2), (9, 300))),
    "norm-backward": case(_norm_backward, *[Input((37, 200))] * 2),
    "norm-backward-of-few-rows": case(_norm_backward, *[Input((9, 20))] * 2),
    "norm-backward-symbolic": case(
        _norm_backward, *[Input((s0, 40))] * 2, **_sized((2, 2), (70, 2))
    ),
    "norm-backward-looped": case(_norm_backward, *[Input((s0, s1))] * 2, **_sized((70, 130))),
    "held-in-registers": case(_shared, Input((3, 100))),
    "held-in-scratch": case(_shared, Input((s0, s1)), **_sized((5, 200))),
    "read-elsewhere": case(_symmetric, Input((5, 10, 10))),
    "tall": case(_reduced(0), Input((3000, 5))),
    "wide": case(_reduced(0), Input((9, 700))),
    "tall-and-wide": case(_reduced(0), Input((300, 100))),
    "middle": case(_reduced(1), Input((3, 150, 30))),
    "few-long-rows": case(_reduced(0, 2), Input((20, 2, 1700))),
    "everything": case(_reduced(0, 1), Input((7, 3000))),
    "everything-symbolic": case(_reduced(0, 1), Input((s0, s1)), **_sized((2, 2), (50, 90))),
    "mean-of-rows": case(
        lambda x: prim.sum(prim.amax(x, [1]), [0, 1]), Input((s0, 20)), **_sized((99, 2))
    ),
    "transposition": case(
        lambda x, y: prim.permute(x, [1, 0]) + y, Input((70, 90)), Input((90, 70))
    ),
    "finished-and-cast": case(
        lambda x: [prim.sum(x, dims).to(torch.float16) for dims in ([0], [0, 1])],
        Input((s0, 40)),
        **_sized((300, 2)),
    ),
    "finished-and-moved": case(_finished_and_moved, Input((300, 8, 8))),
    "scaled-rows": case(lambda x, scale: x * scale, Input((3, 4, 50)), Input((4, 1))),
    "many-programs": case(lambda x, bias: x + bias, Input((50, 24)), Input((24,))),
}
_NAN_ROWS = [[1.0] * 11 + [value] for value in SPECIAL] + [[-0.0] * 12, [-torch.inf] * 12]
EDGES = {
    **dict(_narrow_cases()),
    **{f"casts-{ENUM_NAMES[dtype]}": _casts(dtype) for dtype in STORED},
    # With no tie between zeros: which is the larger differs among PyTorch's own kernels too.
    "extrema-of-nan": attrs.evolve(
        PRIM_CASES["extrema-of-nan"], inputs=[Input((3, 4), values=SPECIAL)]
    ),
    "looped-extrema-of-nan": case(
        lambda x: [op(x, [dim]) for op in (prim.amax, prim.amin, prim.sum) for dim in (0, 1)],
        Input((14, 12), values=_NAN_ROWS),
    ),
    "looped-extrema-of-every-dtype": case(
        lambda *xs: [op(x, [1]) for x in xs for op in (prim.amax, prim.amin)],
        *(Input((4, 9), dtype) for dtype in prim.base.COMPUTED),
    ),
    "sum-of-nothing": case(
        lambda x: [prim.sum(prim.slice(x, dim, 2, x.shape[dim]), [dim]) for dim in (0, 1)],
        Input((s0, s1)),
        **_sized((2, 2), (2, 5), (4, 2)),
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
}
CASES = {**PRIM_CASES, **EDGES, **TILINGS}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)

# Compared bit for bit.
EXACT = {
    "f64-scalars": case(lambda x, k: (x * k, x + 0.1), vector([1.0, 1 / 3], f64), 1 + 2**-40),
    "scalars-of-1": case(lambda x, n, flag: x * n + flag, Input((4,), i64), 1, True),
    "no-contraction": case(lambda x, y: x * x - y, vector([1 + 2**-12], f32), vector([1.0], f32)),
    "subnormal": case(
        lambda x: (x * 0.5, x / x, prim.sqrt(x), prim.floor(-x)), vector([1e-40, 49.0], f32)
    ),
    "draws": case(lambda seed: prim.uniform(seed, (30, 70)), Input((), i64, values=[-12345])),
}
