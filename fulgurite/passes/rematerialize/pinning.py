"""Finds the values that must be evaluated only once, because they are compared with themselves.

Two evaluations of `sin(x)` may differ in the last bit, as a vector and a scalar version do. Then
no element of the second equals the maximum of the first.
"""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from xdsl.ir import Block, SSAValue

from fulgurite.dialects import prim
from fulgurite.dialects.prim.lookups import reduction_of
from fulgurite.dialects.torch import saving
from fulgurite.dialects.torch.aten import Aten, aten
from fulgurite.dialects.torch.library import is_costly, is_custom
from fulgurite.ir import calls, functions
from fulgurite.ir.builder import Builder, Provenance
from fulgurite.ir.op import Effect, Op, module_of, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value

COMPARISONS = (
    *(prim.eq, prim.ne, prim.lt, prim.le, prim.gt, prim.ge),
    *(aten(f"{name}.Tensor") for name in ("eq", "ne", "lt", "le", "gt", "ge")),
    # These look for their forward's result among its operands.
    *map(aten, ("_cdist_backward", "_pdist_backward", "_segment_reduce_backward")),
)
# Softmax takes `x - max(x)` to be 0 at the maximum. For a large `x`, its last bit overflows `exp`.
DIFFERENCES = (prim.sub, prim.div)
# Takes a value that both sides of a comparison share, and all values on the way to its result.
IsAtRisk = Callable[[SSAValue, Sequence[SSAValue]], bool]


class _Sources(NamedTuple):
    """The inexact ops from which a value follows by exact ones, as sets of bits."""

    every: int = 0
    # The pointwise ones among them, which kernels and backward repeat most freely.
    functions: int = 0
    # Those of `functions` from whose elements an op such as a maximum has chosen on the way.
    chosen: int = 0


def pin_compared_values(blocks: Sequence[Block], is_at_risk: IsAtRisk = lambda *_: True) -> bool:
    """`blocks` is a function's block, and then those of its pullbacks. False if it pins none."""
    analysis = _Analysis(blocks)
    for number in (numbers := dict.fromkeys(analysis.forks(is_at_risk))):
        value, *equals = analysis.equals[number]
        source = producer(value)
        assert source is not None and source.next_op is not None
        uses = [use for equal in (value, *equals) for use in equal.uses]
        with Builder.before(source.next_op) as builder:
            builder.provenance = Provenance.of(source)
            pinned = saving.pin(Value(value)).ssa
        for use in uses:
            use.operation.operands[use.index] = pinned
    return bool(numbers)


def _sums(op: Op) -> bool:
    return op.operator in (prim.sum, prim.dot_general) or reduction_of(op) == "sum"


def is_inexact_function(op: Op) -> bool:
    is_pointwise = prim.kind_of(op) is prim.Kind.POINTWISE
    return is_pointwise and op.values[0].dtype.is_floating_point and not prim.is_exact(op)


def rounds_sums(op: Op) -> bool:
    return _sums(op) or (isinstance(op.operator, Aten) and is_costly(op.operator))


def may_choose(op: Op) -> bool:
    """Whether its results may be some of its operand's elements, picked by their values."""
    if prim.kind_of(op) is not None:
        return op.operator in (
            prim.amax,
            prim.amin,
            prim.reduce,
            prim.gather,
            prim.scatter,
        ) and not _sums(op)
    return not op.operator.is_view and "_backward" not in op.name


class _Analysis:
    """Equal computations get one number: eager evaluates them alike, even in two functions."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._ops = [op for block in blocks for op in functions.ops_of(block)]
        self._numbers: dict[SSAValue, int] = {}
        self.equals: list[list[SSAValue]] = []
        self._sources: list[_Sources] = []
        in_forward: dict[Hashable, Op] = {}
        for block in blocks:
            known = in_forward if block is blocks[0] else dict(in_forward)
            for arg in block.args:
                self._add(arg, _Sources())
            for op in functions.ops_of(block):
                self._number(op, known)
        self._gathered = {self._operands(op)[0] for op in self._ops if op.operator is prim.gather}

    def _add(self, value: SSAValue, sources: _Sources) -> None:
        self._numbers[value] = len(self.equals)
        self.equals.append([value])
        self._sources.append(sources)

    def _operands(self, op: Op) -> list[int]:
        return [self._numbers[operand] for operand in op.operands]

    def _number(self, op: Op, known: dict[Hashable, Op]) -> None:
        key = op.operator, *self._operands(op), op.properties["args"], op.result_types
        is_plain = op.effect is Effect.NONE and not op.regions and not op.operator.has_identity
        if is_plain and (earlier := known.setdefault(key, op)) is not op:
            for result, same in zip(op.results, earlier.results, strict=True):
                self._numbers[result] = self._numbers[same]
                self.equals[self._numbers[same]].append(result)
            return
        for result in op.results:
            self._add(result, self._sources_of(op, Value(result)))

    def _sources_of(self, op: Op, result: Value) -> _Sources:
        is_opaque = op.operator in (saving.pin, calls.call) or op.regions
        if is_opaque or not result.is_tensor or result.grad:
            return _Sources()
        own = 1 << len(self.equals)
        if is_inexact_function(op):
            return _Sources(own, own)
        if result.dtype.is_floating_point and rounds_sums(op):
            return _Sources(own)
        every = pointwise = chosen = 0
        for sources in map(self._sources.__getitem__, self._operands(op)):
            every, pointwise = every | sources.every, pointwise | sources.functions
            chosen |= sources.chosen
        if not result.dtype.is_floating_point:  # An index or a mask is no element of the source.
            return _Sources(every, pointwise)
        if op.operator is prim.mul and self._scales_by_a_choice(op):
            return _Sources(every | own, own)
        return _Sources(every, pointwise, pointwise if may_choose(op) else chosen)

    def _scales_by_a_choice(self, op: Op) -> bool:
        """As quantization does by the largest magnitude. No element then equals that choice."""
        a, b = map(self._sources.__getitem__, self._operands(op))
        return bool(a.functions & b.functions & (a.chosen ^ b.chosen))

    def forks(self, is_at_risk: IsAtRisk) -> Iterator[int]:
        """The last values that the two sides of a comparison have in common."""
        for op in self._ops:
            compares = op.operator in COMPARISONS or is_custom(op)
            if not compares and op.operator not in DIFFERENCES:
                continue
            for a, b in itertools.combinations(self._operands(op), 2):
                first, second = self._sources[a], self._sources[b]
                if compares:
                    shared = first.every & second.every
                else:
                    shared = first.functions & second.functions & (first.chosen | second.chosen)
                if shared and a != b:
                    common = self._reach([a], shared).keys() & self._reach([b], shared).keys()
                    path = self._reach([a, b], shared, common)
                    values = [*(self.equals[x][0] for x in path), *op.results]
                    last = (x for x in path if x in common)
                    for number in (x for x in last if is_at_risk(self.equals[x][0], values)):
                        yield from map(self._narrowest, self._before_gathers(number, shared))

    def _before_gathers(self, number: int, shared: int) -> Collection[int]:
        """The value, or the smaller ones that it follows from exactly, by way of gathers."""
        tables: dict[int, None] = {}
        for each in self._reach([number], shared, self._gathered):
            op = producer(self.equals[each][0])
            if each in self._gathered:
                tables[each] = None
            elif op is None or not (
                op.operator.is_view or op.operator is prim.gather or prim.is_exact(op)
            ):
                return [number]
        size = ShapeEnv(module_of(self._ops[0])).bytes_of
        before, after = (sum(size(self.equals[x][0].type) for x in xs) for xs in (tables, [number]))
        return tables if before < after else [number]

    def _reach(
        self, start: Iterable[int], shared: int, ends: Iterable[int] = ()
    ) -> dict[int, None]:
        """The values between the `shared` sources and `start`, but none before `ends`."""
        seen: dict[int, None] = {}
        waiting, ends = list(start), set(ends)
        while waiting:
            number = waiting.pop()
            if number not in seen and self._sources[number].every & shared:
                seen[number] = None
                if number not in ends and (op := producer(self.equals[number][0])):
                    waiting += self._operands(op)
        return seen

    def _narrowest(self, number: int) -> int:
        """The value that holds the same bits in the least memory."""
        op = producer(self.equals[number][0])
        assert op is not None
        widens = op.operator is prim.cast and (
            op.arguments[0].dtype.itemsize < op.values[0].dtype.itemsize
        )
        return self._narrowest(self._operands(op)[0]) if widens or op.operator.is_view else number
