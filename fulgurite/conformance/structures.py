"""Views, broadcasts, layouts and sizes that captured programs seldom reach."""

from typing import Any

import torch

from fulgurite.conformance.cases import SPECIAL, Input, case, s0, s1, vector
from fulgurite.dialects import prim
from fulgurite.ir import sizes
from fulgurite.ir.value import Value


def _repeated(x: Value) -> Any:
    """Every op that does not broadcast by itself, along a dimension that only repeats."""
    wide = prim.broadcast(x, (s1, s0, 4))
    return (
        *(prim.sum(wide, dims) for dims in ([0], [0, 1], [2], [0, 1, 2])),
        prim.amax(wide, [0, 2]),
        prim.reshape(wide, (s0 * s1, 2, 2)),
        prim.reshape(wide, (s1, 4 * s0)),
        prim.slice(wide, 2, 1, 3),
        prim.pad(wide, 2, 1, 0, 7.0),
        prim.cat([wide, prim.exp(wide)], 0),
        prim.permute(wide, [2, 0, 1]),
    )


def _gathers(x: Value, rows: Value, columns: Value) -> Any:
    row = prim.slice(x, 0, 0, 1)
    return (
        prim.gather(x, 0, prim.broadcast(rows, (3, 4))),
        prim.gather(x, 1, columns),
        prim.gather(prim.exp(x - prim.amax(x, [1]) + row).to(torch.float16), 1, columns),
        prim.gather(x, 1, prim.broadcast(prim.slice(columns, 1, 0, 1), (3, 5))),
        prim.gather(prim.broadcast(row, (3, 4)), 1, columns),
        prim.gather(prim.broadcast(row, (3, 4)), 0, prim.broadcast(rows, (3, 4))),
        prim.gather(x, 0, prim.full(2, (2, 4), torch.int64, x.device)),
    )


def _shrinking(x: Value) -> Any:
    """Sizes that are 0 or 1 for some values of the symbols."""
    rest = prim.slice(x, 0, 2, s0)
    return (
        prim.exp(rest),
        prim.sum(rest, [0]),
        prim.reshape(rest, (s0 * s1 - 2 * s1,)),
        prim.cat([rest, x], 0),
        prim.pad(rest, 0, 1, 0, 2.0),
        prim.iota(sizes.call("floordiv", s0, 2), x.device),
    )


def _draws(seed: Value) -> Any:
    return [prim.uniform(seed, shape) for shape in ((), (1,), (s0, 1, 4, s1))]


def _aliases(x: Value, single: Value) -> Any:
    y = prim.exp(x)
    return x, prim.cast(x, x.dtype), y, y, prim.reshape(y, (4 * s0,)), single, single


def _scalars(x: Value, h: Value, count: Value, factor: Value, flag: Value) -> Any:
    return (
        x * count * factor * flag * (s0 + s1),
        x / sizes.call("sqrt", s0),
        prim.full(factor, (2,), torch.bfloat16, x.device),
        prim.pad(h, 0, 1, 1, factor),
        prim.full(count, (), torch.int32, x.device),
    )


def _squares(x: Value, row: Value) -> Any:
    """Of columns that are too long to stay on chip, also where they only repeat."""
    deviations = (y - prim.sum(y, [0]) / 1100 for y in (x, prim.broadcast(row, x.shape)))
    return [prim.sum(each * each, [0]) for each in deviations]


def _equal_results(x: Value) -> Any:
    """Each pair is written as the same calls."""
    flat, a, b = prim.reshape(x, (120,)), prim.gt(x, 0), prim.lt(x, 2)
    return -x, 0 - flat, prim.sum(x, [0, 1]), prim.sum(flat, [0]), a | b, prim.maximum(a, b)


def _twice(x: Value) -> Any:
    return x * 2


STRUCTURES = {
    "sum": case(
        lambda *xs: [prim.sum(x, [0, 2]) for x in xs],
        Input((s0, 3, 4)),
        Input((2, 1, 1), torch.int64),
        Input((s0, 2, 3), torch.float64),
    ),
    "extrema-of-nan": case(
        lambda x: (prim.amax(x, [1]), prim.amin(x, [1])), Input((4, 3), values=SPECIAL)
    ),
    "cat-of-special-values": case(lambda x: prim.cat([x, -x], 0), vector(SPECIAL, torch.float32)),
    "rounding-cast": case(lambda x: x.to(torch.bfloat16).to(torch.float32), Input((s0, 4))),
    "unit-reshapes": case(
        lambda x: [prim.reshape(x, shape) for shape in ((s0, 4), (1, s0, 4, 1), (s0, 4, 1))],
        Input((s0, 1, 4)),
    ),
    "one-row": case(lambda x: x - prim.slice(x, 0, s0 - 1, s0), Input((s0, s1))),
    "repeated": case(_repeated, Input((s0, 1))),
    "gathers": case(
        _gathers,
        Input((3, 4)),
        Input((3, 1), torch.int64, values=[2, 0, 2]),
        Input((3, 2), torch.int64, values=[3, 0, 1, 1, 2, 0]),
    ),
    "shrinking": case(
        _shrinking, Input((s0, s1)), symbols=tuple({"s0": n, "s1": 3} for n in (6, 3, 2, 4))
    ),
    "empty": case(lambda x: (prim.exp(x), prim.sum(x, [0])), Input((0, 3))),
    "only-empty": case(prim.exp, Input((0, 3))),
    "iota": case(lambda x: [prim.iota(n, x.device) for n in (1, 4, s0 * s1)], Input((s0,))),
    "uniform": case(_draws, Input((), torch.int64, values=[-(2**63) + 12345])),
    "aliases": case(_aliases, Input((s0, 4)), Input(())),
    "scalars": case(_scalars, Input((s0,)), Input((3,), torch.bfloat16), 3, 0.1, True),
    "deviations": case(_squares, Input((1100, s0)), Input((s0,))),
    "equal-results": case(_equal_results, Input((6, 20), torch.int64)),
    "view-of-totals": case(lambda x: prim.permute(prim.sum(x, [0]), [2, 0, 1]), Input((16, 7, 9))),
    "transposed": case(_twice, Input((s0, s1), strides=(1, s0))),
    "with-gaps": case(_twice, Input((s0, 1, 4), strides=(24, 5, 2))),
    "overlapping": case(_twice, Input((s0, 4), strides=(1, 1))),
    "stride-0": case(lambda x: (x * 2, prim.sum(x, [0])), Input((s0, 3, 4), strides=(0, 1, 0))),
    "channels-last": case(
        lambda x, y: (x + y, prim.sum(x, [0, 2, 3])),
        Input((2, 3, s0, 4), strides=(12 * s0, 1, 12, 3)),
        Input((2, 3, s0, 4)),
        order=(0, 2, 3, 1),
    ),
}
