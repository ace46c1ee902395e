"""Moves the gradients of the logits into forward's loop, which spares backward a second matmul.

That is possible where their cotangents are linear in one scalar, as those of a sum or a mean are.
Forward takes 1 for that scalar, and backward multiplies the results by its true value.
"""

import functools
from collections.abc import Collection
from typing import Any, Self

import attrs
import torch
from xdsl.ir import Block

from fulgurite.analysis.tiles import linear_in
from fulgurite.dialects import prim
from fulgurite.dialects.prim.lookups import reduction_of
from fulgurite.dialects.prim.views import reshape_to
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.decompositions.base import compute_dtype, widen
from fulgurite.dialects.torch.decompositions.reductions import reduce
from fulgurite.ir import functions
from fulgurite.ir.op import Effect, Op, producer
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.chunking.emitting import Emitter
from fulgurite.passes.chunking.finding import Consumers, Loop, Unchunkable
from fulgurite.runtime.functions import flatten

# The arguments in which each is linear, if that is true of all of them together.
_SUMMANDS: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys((prim.add, prim.sub), (0, 1)),
    **dict.fromkeys((prim.sum, prim.gather, prim.cat), (0,)),
    **dict.fromkeys((prim.reshape, prim.broadcast, prim.permute, prim.slice), (0,)),
    prim.where: (1, 2),
    prim.pad: (0, 4),
    prim.scatter: (0, 3),
}


@attrs.frozen
class Scaling:
    # The one loop of both directions.
    loop: Loop
    backward: Block
    scalar: Value
    # The values of backward that follow from a cotangent.
    scaled: Collection[Value]
    # The ops of backward that compute the loop's operands, from the scalar on.
    hoisted: Collection[Op]

    @classmethod
    def of(cls, consumers: Consumers, forward: Block, backward: Block) -> Self | None:
        try:
            loop = consumers.loop([forward, backward])
        except Unchunkable:
            return None
        passed = _scalars_passed(backward)
        paths = [passed[x] for x in loop.operands() if x in passed]
        if not paths or not (common := functools.reduce(_in_both, paths)):
            return None
        hoisted = _ops_after(scalar := common[-1], loop, backward)
        later = loop.waiting_in(forward) | loop.waiting_in(backward)
        if any(op.effect is not Effect.NONE for op in hoisted):
            return None
        given = (scalar.ssa, *(x for op in hoisted for x in (*op.operands, *op.results)))
        if any(x.owner in later for x in given):
            return None
        ops = [op for op in (*hoisted, *loop.body, *loop.totals) if op.values[0] in passed]
        # Without its scale, a gradient in f16 may overflow or vanish.
        is_sound = all(_is_linear(op, passed) and op.values[0].dtype != torch.float16 for op in ops)
        return cls(loop, backward, scalar, passed, hoisted) if is_sound else None

    def emit(self) -> None:
        operands = self.loop.operands()
        read = [Value(x) for op in self.hoisted for x in op.operands]
        with self.loop.builder_in(self.loop.block, [*operands, *read]) as builder:
            copies = {self.scalar.ssa: prim.full_like(self.scalar, 1.0).ssa}
            for op in self.hoisted:
                builder.insert(op.clone(copies)).location = op.location
            results = Emitter(self.loop, lambda x: Value(copies.get(x.ssa, x.ssa))).run()
        with self.loop.builder_in(self.backward, [*operands, self.scalar]):
            by_row = overall = reshape_to(widen(self.scalar), ())
            if is_reached := self._rows_reached():
                by_row = prim.where(is_reached, overall, 0)
                overall = prim.where(reshape_to(reduce(prim.amax, is_reached, [0]), ()), overall, 0)
            gaps = self._with_gaps()
            masked = {op for op, total in self.loop.totals.items() if total.terms in gaps}
            for old, new in results.items():
                if old in self.scaled:
                    factor = overall if old.ssa.owner in self.loop.totals else by_row
                    leading = self.loop.consumers.rows.leading(old) if factor.ndim else 0
                    shape = (*old.shape[:leading], *[1] * (old.ndim - leading))
                    factor = reshape_to(factor, shape).to(compute_dtype(new.dtype))
                    if old.ssa.owner in masked:
                        factor = prim.where(prim.eq(widen(new), 0), 0, factor)
                    new = widen(new) * factor
                old.ssa.replace_all_uses_with(new.to(old.dtype).ssa)

    def _with_gaps(self) -> set[Value]:
        """The values with zeros that no NaN in the scalar reaches, as for a masked class."""
        found = set[Value]()
        for op in (op for op in self.loop.body if op.values[0] in self.scaled):
            parts = flatten([op.arguments[n] for n in _SUMMANDS.get(op.operator, ())])
            parts = parts or [x for x in map(Value, op.operands) if x in self.scaled]
            gaps = [x in found or x not in self.scaled for x in parts]
            fills = op.operator in (prim.add, prim.sub)
            if op.operator is not prim.sum and (all(gaps) if fills else any(gaps)):
                found.add(op.values[0])
        return found

    def _rows_reached(self) -> Value | None:
        """For each row, whether its cotangent is other than zero. None if the rows share one.

        Not even a NaN in the scalar reaches a row whose label is ignored.
        """
        rows, flags = self.loop.consumers.rows, list[Value]()
        by_row = {op.operands[n] for op in self.loop.body for n in rows.taken_by(op) or ()}
        for x in (x for x in self.loop.operands() if x in self.scaled):
            if x.ssa not in by_row:
                return None
            flag = reduce(prim.amax, prim.ne(widen(x), 0), range(rows.leading(x), x.ndim))
            flags.append(reshape_to(flag, [rows.count]))
        return functools.reduce(prim.or_, flags)


def _scalars_passed(backward: Block) -> dict[Value, list[Value]]:
    """For each value that follows from a cotangent, the scalars that are on every path to it."""

    def own(x: Value) -> list[Value]:
        return [x] if x.is_tensor and x.numel == 1 and x.dtype.is_floating_point else []

    passed = {x: own(x) for x in map(Value, backward.args)}
    for op in functions.ops_of(backward):
        if paths := [passed[x] for x in map(Value, op.operands) if x in passed]:
            passed.update((y, functools.reduce(_in_both, paths) + own(y)) for y in op.values)
    return passed


def _in_both(first: list[Value], second: list[Value]) -> list[Value]:
    return first if first is second else [x for x in first if x in second]


def _ops_after(scalar: Value, loop: Loop, backward: Block) -> list[Op]:
    """Those of backward that the loop's operands need, if the scalar is given."""
    needed, found = set(loop.operands()) - {scalar}, list[Op]()
    for op in reversed(functions.ops_of(backward)):
        if not needed.isdisjoint(op.values):
            found.append(op)
            needed.update(x for x in map(Value, op.operands) if x != scalar)
    return found[::-1]


def _is_linear(op: Op, scaled: Collection[Value]) -> bool:
    """A custom `Function` or a pass may have put anything into backward, such as a clamp."""
    arguments = [flatten([x]) for x in op.arguments]
    positions = [
        n for n, xs in enumerate(arguments) if any(is_tensor(x) and x in scaled for x in xs)
    ]
    if op.operator not in _SUMMANDS or reduction_of(op) not in (None, "sum"):
        factors = (0, 1) if op.operator is aten("mm") else tuple(linear_in(op))
        return len(positions) == 1 and positions[0] in factors
    summands = (x for n in _SUMMANDS[op.operator] for x in arguments[n])
    is_homogeneous = all(x in scaled or _is_zero(x) for x in summands)
    return is_homogeneous and set(positions) <= set(_SUMMANDS[op.operator])


def _is_zero(x: object) -> bool:
    op = producer(x)
    if op and (prim.kind_of(op) is prim.Kind.VIEW or op.operator in (prim.cast, prim.full)):
        return _is_zero(op.arguments[0])
    return x == 0
