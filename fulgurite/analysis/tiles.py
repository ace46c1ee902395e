"""Describes a tiled region: one that a kernel computes a tile at a time, as flash attention does.

Its scores have the shape `[*batch, rows, columns]`. They come from matmuls, pass through pointwise
ops, and end in sinks. One visit to each tile gives all of the sinks, so no score reaches memory.
Any other value that it reads is a function of its position, as in every other kernel.
"""

import enum
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import attrs
import torch
from xdsl.ir import Block, SSAValue

from fulgurite.dialects import prim
from fulgurite.ir import functions
from fulgurite.ir.interfaces import made_by
from fulgurite.ir.op import Op, producer
from fulgurite.ir.sizes import Shape, Size
from fulgurite.ir.value import Value, is_tensor

# On a reduction: its operand counts as scores, although no matmul has made it.
TILED = "fusion.tiled"


class Untileable(Exception):
    """A region has a matmul, but not the form of a tiled one."""


class Kept(enum.Enum):
    """What a sink's result has of the scores' dimensions, besides the batch."""

    ROWS = enum.auto()
    COLUMNS = enum.auto()
    NEITHER = enum.auto()
    BOTH = enum.auto()


class Matmul(NamedTuple):
    """Scores `value`, from `[*batch, rows, depth]` and `[*batch, columns, depth]`."""

    value: SSAValue
    rows: SSAValue
    columns: SSAValue


@attrs.frozen(eq=False)
class Sink:
    """A result of the region. One that keeps both dimensions is its `scores` themselves."""

    value: SSAValue
    scores: SSAValue
    kept: Kept
    reduction: str = "sum"
    # Of a matmul: `[*batch, n, depth]`, where `n` is the dimension that is summed.
    factor: SSAValue | None = None
    # Of a scatter into `[*batch, length]`: where each score is added. It has their shape.
    index: SSAValue | None = None

    @property
    def op(self) -> Op:
        assert isinstance(self.value.owner, Op)
        return self.value.owner


class Online(NamedTuple):
    """Sums that wait for a row's maximum only to subtract it inside of an `exp`.

    They are taken with the maximum so far. When that moves `shift` from `old` to `new`, what has
    been summed is multiplied by `exp(old - new)`.
    """

    maximum: Sink
    # `kept_finite` of the maximum, and `[*batch, rows, 1]` like it.
    shift: SSAValue
    rescaled: Sequence[Sink]


@attrs.frozen
class Tiling:
    shape: Shape
    matmuls: Sequence[Matmul]
    # The results of those matmuls, and all that follows from them by pointwise ops.
    scores: Collection[SSAValue]
    # One for each result of the region, in order.
    sinks: Sequence[Sink]
    online: Sequence[Online]

    @property
    def batch(self) -> Shape:
        return self.shape[:-2]

    @property
    def rows(self) -> Size:
        return self.shape[-2]

    @property
    def columns(self) -> Size:
        return self.shape[-1]


def is_tiled(block: Block) -> bool:
    return any(
        prim.kind_of(op) is prim.Kind.CONTRACTION or TILED in op.attributes for op in block.ops
    )


def contract(a: Value, b: Value, a_dim: int, b_dim: int) -> Value:
    """Emit a matmul of the kind that a tiled region has. Each of the dimensions is -1 or -2."""
    return prim.dot_general(a, b, *_pairs(a.ndim, a_dim, b_dim))


def _pairs(rank: int, a_dim: int, b_dim: int) -> tuple[tuple[tuple[int, ...], ...], ...]:
    return ((rank + a_dim,), (rank + b_dim,)), (tuple(range(rank - 2)),) * 2


def _contracts(op: Op, a_dim: int, b_dim: int) -> bool:
    if op.operator is not prim.dot_general:
        return False
    a, b, *pairs = op.arguments
    return a.ndim == b.ndim >= 2 and tuple(pairs) == _pairs(a.ndim, a_dim, b_dim)


def tiling_of(block: Block) -> Tiling:
    """Raises `Untileable`."""
    matmuls: list[Matmul] = []
    read = {x for op in block.ops if TILED in op.attributes for x in op.operands[:1]}
    scores, sinks = {x for x in read if is_tensor(Value(x))}, dict[SSAValue, Sink]()
    for op in functions.ops_of(block):
        value, kind = op.results[0], prim.kind_of(op)
        if sink := sink_of(op, scores):
            sinks[value] = sink
        elif scores.isdisjoint(op.operands) and _contracts(op, -1, -1):
            matmuls.append(Matmul(value, *op.operands))
            scores.add(value)
        elif kind is prim.Kind.POINTWISE and not scores.isdisjoint(op.operands):
            scores.add(value)
        elif kind in (prim.Kind.REDUCTION, prim.Kind.CONTRACTION) or op.operator is prim.scatter:
            raise Untileable(f"its {op.name} is not of a form that works on tiles")
        elif not scores.isdisjoint(op.operands) and not _only_feeds_scatters(op):
            raise Untileable(f"its {op.name} moves scores")
    shapes = {Value(x).shape for x in scores}
    results = functions.terminator(block).operands
    if len(shapes) != 1 or len(next(iter(shapes))) < 2 or len(set(results)) < len(results):
        raise Untileable("it needs scores of one shape, and results that differ")
    if not sinks.keys() <= set(results) <= {*sinks, *scores}:
        raise Untileable("its results must be its reductions of scores, or scores")
    found = [sinks.get(y) or Sink(y, y, Kept.BOTH) for y in results]
    return Tiling(shapes.pop(), matmuls, scores - read, found, _online(block, matmuls, found))


def _only_feeds_scatters(op: Op) -> bool:
    users = functions.users(op.results[0])
    return op.operator is prim.reshape and all(user.name == prim.scatter.name for user in users)


def sink_of(op: Op, scores: Collection[SSAValue]) -> Sink | None:
    """What an op is, if it reduces one of `scores` in a way that tiles allow."""
    value = op.results[0] if op.results else None
    if op.operator is prim.scatter and value is not None:
        return _scatter(value, scores, *op.arguments)
    if value is None or not op.operands or op.operands[0] not in scores:
        return None
    x = op.operands[0]
    for dim, kept in ((-1, Kept.ROWS), (-2, Kept.COLUMNS)):
        if _contracts(op, dim, -2) and op.operands[1] not in scores:
            return Sink(value, x, kept, factor=op.operands[1])
        reduces = op.operator in (prim.sum, prim.amax, prim.amin)
        if reduces and op.literals[1] == (Value(x).ndim + dim,):
            is_float = Value(x).dtype.is_floating_point
            return Sink(value, x, kept, op.name.removeprefix("prim.")) if is_float else None
    return None


def _scatter(
    value: SSAValue,
    scores: Collection[SSAValue],
    start: Value,
    dim: int,
    index: Value,
    updates: Value,
    reduction: str,
) -> Sink | None:
    filled = made_by(start, prim.full)
    places, terms = made_by(index, prim.reshape), made_by(updates, prim.reshape)
    if not (filled and filled[0] == 0 and places and terms and reduction == "sum"):
        return None
    x, where = terms[0], places[0]
    fits = x.shape == where.shape and start.shape[:-1] == x.shape[:-2] and dim == start.ndim - 1
    is_sink = fits and x.ssa in scores and where.ssa not in scores and x.dtype.is_floating_point
    return Sink(value, x.ssa, Kept.NEITHER, index=where.ssa) if is_sink else None


def _online(block: Block, matmuls: Sequence[Matmul], sinks: Sequence[Sink]) -> list[Online]:
    """Checks too that nothing else in the region reads a sink."""
    found: list[Online] = []
    for source in (sink for sink in sinks if sink.kept is not Kept.BOTH):
        later = {source.value}
        for op in functions.ops_of(block):
            if not later.isdisjoint(op.operands):
                later.update(op.results)
        waiting = [sink for sink in sinks if sink is not source and sink.value in later]
        if not waiting:
            continue
        shifts = {_shift(sink, source, later) for sink in waiting}
        is_maximum = (source.kept, source.reduction) == (Kept.ROWS, "amax")
        is_taken = any(sink in other.rescaled for other in found for sink in waiting)
        is_late = any(matmul.rows in later or matmul.columns in later for matmul in matmuls)
        if not is_maximum or is_taken or is_late or (shift := shifts.pop()) is None or shifts:
            raise Untileable("one of its reductions needs all of another")
        found.append(Online(source, shift, waiting))
    return found


def _shift(sink: Sink, maximum: Sink, later: Collection[SSAValue]) -> SSAValue | None:
    """`shift`, if the sink's one use of the maximum is a factor `exp(x - shift)`."""
    if (sink.kept, sink.reduction) != (Kept.ROWS, "sum") or sink.factor in later:
        return None
    x = Value(sink.scores)
    while (op := producer(x)) and op.operator is not prim.exp:
        moved = [n for n, y in enumerate(op.arguments) if is_tensor(y) and y.ssa in later]
        if len(moved) != 1 or moved[0] not in linear_in(op):
            return None
        x = op.arguments[moved[0]]
    shifted = shifted_exp(x)
    if shifted is None or shifted[0].ssa is not maximum.scores:
        return None
    return shifted[1].ssa if _is_kept_finite(shifted[1], Value(maximum.value)) else None


def kept_finite(maximum: Value) -> Value:
    """While the maximum so far is infinite, `x - max` is NaN, even if the final one is finite."""
    largest = torch.finfo(maximum.dtype).max
    return prim.minimum(prim.maximum(maximum, -largest), largest)


def _is_kept_finite(x: Value, maximum: Value) -> bool:
    largest, above = torch.finfo(maximum.dtype).max, made_by(x, prim.minimum)
    below = made_by(above[0], prim.maximum) if above and above[1] == largest else None
    return below is not None and tuple(below) == (maximum, -largest)


def linear_in(op: Op) -> Iterator[int]:
    """The positions of the arguments whose scaling scales the result alike, to rounding."""
    if not op.values[0].dtype.is_floating_point:
        return
    if op.operator is prim.mul:
        yield from (0, 1)
    elif op.operator in (prim.div, prim.neg, prim.cast):
        if not is_tensor(x := op.arguments[0]) or x.dtype.is_floating_point:
            yield 0
    elif op.operator is prim.where:
        yield from (n for n in (1, 2) if op.arguments[3 - n] == 0)


def row_value(x: object) -> Value | None:
    """`[*batch, rows, 1]`, if `x` repeats that along the columns."""
    repeated = made_by(x, prim.broadcast)
    is_rows = repeated and repeated[0].shape == (*repeated[1][:-1], 1)
    return repeated[0] if repeated and is_rows else None


def shifted_exp(x: Value) -> tuple[Value, Value] | None:
    """`scores` and `shift`, if `x` is `exp(scores - shift)` with one shift for each row."""
    exponent = made_by(x, prim.exp)
    difference = exponent and made_by(exponent[0], prim.sub)
    shift = row_value(difference[1]) if difference and is_tensor(difference[0]) else None
    return (difference[0], shift) if difference and shift else None
