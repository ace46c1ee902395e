"""Finds the masks of a tiled region: where one holds, a score adds nothing to any result.

A tile in which every score is masked is skipped. That takes `0 * x` to be 0, so a NaN or an
infinity in a term that is masked out does not reach the results, where in eager it would.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from xdsl.ir import Block, SSAValue

from fulgurite.analysis.tiles import Kept, Tiling, linear_in, row_value
from fulgurite.dialects import prim
from fulgurite.ir import functions
from fulgurite.ir.interfaces import made_by
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value, is_tensor


class Mask(NamedTuple):
    """It holds wherever `value`, which has the scores' shape and needs no matmul, is `equal_to`."""

    value: SSAValue
    equal_to: bool | float


def masks_of(block: Block, tiling: Tiling) -> list[Mask]:
    if not tiling.matmuls:  # Testing a tile would take as long as computing it.
        return []
    if any(sink.kept is Kept.BOTH or sink.reduction == "amin" for sink in tiling.sinks):
        return []
    ops = [op for op in functions.ops_of(block) if op.results[0] in tiling.scores]
    ops = [op for op in ops if op.operator is not prim.dot_general]
    found = dict.fromkeys(
        Mask(x.ssa, number)
        for op in ops
        for x in filter(is_tensor, op.arguments)
        if x.ssa not in tiling.scores and row_value(x) is None
        for number in _likely_values(x)
    )
    return [mask for mask in found if _removes(mask, ops, tiling)]


def _likely_values(x: Value) -> Iterator[bool | float]:
    """What is worth testing a tile for. A learned bias, say, is not, nor is dropout."""
    op = producer(x)
    if x.dtype == torch.bool:
        yield from () if _is_random(x) else (True, False)
    elif op is None:
        yield from (0.0, -math.inf)
    elif op.operator is prim.cast and op.arguments[0].dtype == torch.bool:
        yield from () if _is_random(x) else (0.0,)
    elif op.operator is prim.full:
        yield from (number for number in (0.0, -math.inf) if op.arguments[0] == number)
    elif op.operator.is_view or op.operator in (prim.cast, prim.where, prim.add):
        for y in op.arguments[op.operator is prim.where :]:
            if is_tensor(y):
                yield from _likely_values(y)
            elif isinstance(y, float) and y in (0.0, -math.inf):
                yield y


def _is_random(x: Value) -> bool:
    return any(op.operator is prim.uniform for op in functions.ancestors(x.ssa))


def _removes(mask: Mask, ops: list[Op], tiling: Tiling) -> bool:
    known: dict[SSAValue, Any] = {mask.value: mask.equal_to}

    def number(x: Any) -> Any:
        if not isinstance(x, Value):
            return x
        filled = made_by(x, prim.full)
        return number(filled[0]) if filled else known.get(x.ssa)

    for op in ops:
        known[op.results[0]] = _result(op, list(map(number, op.arguments)))
    return all(
        known.get(sink.scores) == (0 if sink.reduction == "sum" else -math.inf)
        for sink in tiling.sinks
    )


def _result(op: Op, given: list[Any]) -> Any:
    """0 or minus infinity, if the known ones of the arguments make it that. Otherwise None."""
    if op.operator is prim.where:
        test, a, b = given
        return (a if a == b else None) if test is None else (a if test else b)
    if not op.values[0].dtype.is_floating_point:
        return None
    if any(given[position] == 0 for position in linear_in(op)):
        return 0.0
    if op.operator in (prim.add, prim.sub) and given == [0, 0]:
        return 0.0
    if op.operator in (prim.add, prim.mul) and given[1] == -math.inf:
        given = given[::-1]
    if given[0] != -math.inf:
        return None
    if op.operator is prim.exp:
        return 0.0
    scales = op.operator in (prim.mul, prim.div) and 0 < (given[1] or 0) < math.inf
    return -math.inf if scales or op.operator in (prim.add, prim.sub, prim.cast) else None
