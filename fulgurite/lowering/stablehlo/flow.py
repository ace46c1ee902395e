"""Branches and loops, as `stablehlo.if` and `stablehlo.while`."""

from collections.abc import Callable, Sequence

import torch
from xdsl.ir import Block

from fulgurite.dialects.torch import flow
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.op import Op
from fulgurite.lowering.stablehlo.emitter import Emitter, Tensor, is_static

# Emits the ops of a block on these arguments, and gives what it yields.
Convert = Callable[[Emitter, Block, Sequence[Tensor]], Sequence[Tensor]]


def translate_flow(
    hlo: Emitter, op: Op, operands: Sequence[Tensor], convert: Convert
) -> Sequence[Tensor]:
    """A region of StableHLO uses the invariants directly."""
    blocks, types = [region.block for region in op.regions], [(y.shape, y.dtype) for y in op.values]
    if op.operator is flow.cond:
        pred, *given = operands
        branches = [hlo.region((), lambda inner, _, x=x: convert(inner, x, given)) for x in blocks]
        return hlo.emit("if", [pred], types, branches)
    carries, xs, invariants = flow.operands_of(op).split(operands)
    if op.operator is flow.while_loop:
        regions = [
            hlo.region(carries, lambda inner, now, x=x: convert(inner, x, [*now, *invariants]))
            for x in blocks
        ]
        return hlo.emit("while", carries, types, regions)
    if not all(is_static(x.shape) for x in (*xs, *op.values[len(carries) :])):
        raise Unsupported("the sizes of its rows and their number have to be fixed")
    count, length = len(carries), xs[0].shape[0]

    def step(inner: Emitter, now: Sequence[Tensor]) -> list[Tensor]:
        trip, *state = now
        at = inner.map("subtract", length - 1, trip) if op.argument("reverse") else trip
        made = convert(
            inner, blocks[0], [*state[:count], *(_row(inner, x, at) for x in xs), *invariants]
        )
        pairs = zip(state[count:], made[count:], strict=True)
        return [
            inner.map("add", trip, 1),
            *made[:count],
            *(_with_row(inner, *pair, at) for pair in pairs),
        ]

    start = [hlo.scalar(0, torch.int64), *carries, *(hlo.full(0, *type) for type in types[count:])]
    goes_on = hlo.region(start, lambda inner, now: [inner.compare("LT", now[0], length)])
    return hlo.emit(
        "while", start, [((), torch.int64), *types], [goes_on, hlo.region(start, step)]
    )[1:]


def _corner(hlo: Emitter, x: Tensor, at: Tensor) -> list[Tensor]:
    return [at, *[hlo.scalar(0, torch.int64)] * (x.ndim - 1)]


def _row(hlo: Emitter, x: Tensor, at: Tensor) -> Tensor:
    shape = (1, *x.shape[1:])
    return hlo.with_ones(
        hlo.op("dynamic_slice", [x, *_corner(hlo, x, at)], shape, slice_sizes=shape), shape[1:]
    )


def _with_row(hlo: Emitter, stack: Tensor, row: Tensor, at: Tensor) -> Tensor:
    row = hlo.with_ones(row, (1, *row.shape))
    return hlo.op("dynamic_update_slice", [stack, row, *_corner(hlo, stack, at)], stack.shape)
