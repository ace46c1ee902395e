"""Frees a sum over a row from waiting for that row's other reductions.

    sum_j exp(x[j] - m) / l * v[j]  =  exp(s - m) / l * sum_j exp(x[j] - s) * v[j]

What is constant along the row moves out of the sum. `s` is the maximum of `x`, kept finite. A
kernel can then use the maximum so far, and rescale what it has summed whenever that rises.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from xdsl.ir import SSAValue

from fulgurite.analysis.tiles import Kept, Sink, kept_finite, linear_in, row_value, shifted_exp
from fulgurite.dialects import prim
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.tiling.finding import Origins
from fulgurite.passes.tiling.reassociation import is_coarser

# Does to a sum what an op did to each of its terms.
Step = Callable[[Value], Value]


def make_online(sinks: Sequence[Sink], scores: Origins) -> dict[SSAValue, SSAValue]:
    """Returns each `exp(x - s)`, with its maximum."""
    made: dict[SSAValue, SSAValue] = {}
    along_rows = [sink for sink in sinks if sink.kept is Kept.ROWS]
    waiting = [sink for sink in along_rows if sink.reduction == "sum"]
    for maximum in (sink for sink in along_rows if sink.reduction == "amax"):
        rewriter = _Rewriter(maximum)
        for sink in [sink for sink in waiting if scores[maximum.scores] <= scores[sink.scores]]:
            if sink.op.parent is maximum.op.parent and rewriter.rewrite(sink):
                waiting.remove(sink)
                made[rewriter.weights.ssa] = maximum.value
    return made


class _Rewriter:
    def __init__(self, maximum: Sink) -> None:
        self._op, self._scores = maximum.op, Value(maximum.scores)

    def _waiting(self, end: Op) -> set[SSAValue]:
        """What follows from the maximum, up to `end`."""
        later, op = set[SSAValue](self._op.results), self._op
        while (op := op.next_op) and op is not end:
            if not later.isdisjoint(op.operands):
                later.update(op.results)
        return later

    @functools.cached_property
    def _shift(self) -> Value:
        with Builder.after(self._op):
            return kept_finite(self._op.values[0])

    @functools.cached_property
    def weights(self) -> Value:
        shift = self._shift
        with Builder.after(shift.ssa.owner):  # pyright: ignore[reportArgumentType]
            return prim.exp(self._scores - shift)

    def rewrite(self, sink: Sink) -> bool:
        op, later = sink.op, self._waiting(sink.op)
        if sink.factor in later or (path := self._path(sink, later)) is None:
            return False
        *between, last = path
        shifted = shifted_exp(last[0].values[0])
        assert shifted is not None
        with Builder.before(op):
            terms, correction = self.weights, prim.exp(self._shift - shifted[1])
            steps: list[Step] = [lambda total: total * correction.to(total.dtype)]
            for link, position in reversed(between):
                if link.operator is prim.where or _waits_besides(link, position, later):
                    steps.append(functools.partial(_on_total, link, position))
                else:
                    terms = link.operator(*_replaced(link.arguments, position, terms))
            total = op.operator(terms, *op.arguments[1:])
            functions.replace_op(op, [functools.reduce(lambda x, f: f(x), steps, total).ssa])
        return True

    def _path(self, sink: Sink, later: set[SSAValue]) -> list[tuple[Op, int]] | None:
        """The ops from the terms back to the `exp`, each with the position that leads on."""
        x, path = Value(sink.scores), list[tuple[Op, int]]()
        dtype = Value(sink.factor or sink.scores).dtype
        while (op := producer(x)) and x.ssa in later:
            if shifted := shifted_exp(x):
                return [*path, (op, 0)] if shifted[0] == self._scores else None
            tensors = [(n, y) for n, y in enumerate(op.arguments) if is_tensor(y)]
            onward = [n for n, y in tensors if y.ssa in later and row_value(y) is None]
            if len(onward) != 1 or onward[0] not in linear_in(op) or is_coarser(x.dtype, dtype):
                return None
            # A `where` hides the NaN of an empty row only if it too moves out, after the factors.
            if op.operator is prim.where and row_value(op.arguments[0]) is None:
                return None
            path.append((op, onward[0]))
            x = op.arguments[onward[0]]
        return None


def _waits_besides(op: Op, position: int, later: set[SSAValue]) -> bool:
    return any(is_tensor(x) and x.ssa in later for n, x in enumerate(op.arguments) if n != position)


def _on_total(op: Op, position: int, total: Value) -> Value:
    rows = [row_value(x) or x for x in op.arguments]
    given = [x.to(total.dtype) if is_tensor(x) and x.dtype != torch.bool else x for x in rows]
    return op.operator(*_replaced(given, position, total))


def _replaced(arguments: Sequence[Any], position: int, new: Value) -> list[Any]:
    return [*arguments[:position], new, *arguments[position + 1 :]]
