"""The scalars that make up one element of a value, found by following indices through its ops."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from xdsl.ir import SSAValue

from fulgurite.analysis import indexing
from fulgurite.analysis.indexing import ZERO, Computed, Index
from fulgurite.dialects import prim
from fulgurite.dialects.loop import COMBINERS
from fulgurite.dialects.prim.movement import offsets
from fulgurite.dialects.torch import scalars
from fulgurite.ir import sizes
from fulgurite.ir.interfaces import index_map
from fulgurite.ir.literals import literal_key
from fulgurite.ir.op import Op, producer
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import SCALAR_DTYPES, TensorType
from fulgurite.ir.value import Value
from fulgurite.lowering.loops.form import Buffer, Scalar, ScalarOperand, Scope

Position = tuple[Index, ...]
# Where it is false, an element is not wanted and its position may be out of bounds.
Mask = Scalar | None


def address(buffer: Buffer, position: Position) -> Index:
    if buffer.scope is Scope.ROW:
        return row_and_column(buffer, position, buffer.length)[1]
    return indexing.dot(position, buffer.strides)


def row_and_column(buffer: Buffer, position: Position, length: Size) -> tuple[Index, Index]:
    """For a dense buffer whose inner dimensions make up rows of `length`."""
    steps = [sizes.quotient(stride, length) for stride in buffer.strides]
    within = (0 if step is not None else n for step, n in zip(steps, buffer.strides, strict=True))
    return indexing.dot(position, (step or 0 for step in steps)), indexing.dot(position, within)


class Elements:
    """Builds the scalars of one loop body. Values in `stored` are loaded, and the rest computed."""

    def __init__(self, stored: Mapping[SSAValue, Buffer | ScalarOperand]) -> None:
        self._stored = stored
        self._scalars: dict[Any, Scalar] = {}
        self._known: dict[tuple[SSAValue, Position, Mask], Scalar] = {}
        self._addresses: dict[Any, Index] = {}
        # The tests `index < bound` that the ranges of the variables do not decide.
        self.open_tests: list[tuple[Index, Size]] = []
        # The position of each load, by its buffer and offset.
        self.positions: dict[tuple[Buffer, Index], Position] = {}

    @property
    def scalars(self) -> Sequence[Scalar]:
        return list(self._scalars.values())

    def _make(self, op: str, dtype: torch.dtype, *operands: Scalar, detail: Any = None) -> Scalar:
        key = op, dtype, operands, literal_key(detail)
        if (scalar := self._scalars.get(key)) is None:
            scalar = self._scalars[key] = Scalar(op, dtype, operands, detail, len(self._scalars))
        return scalar

    def _number(self, number: Any, dtype: torch.dtype | None = None) -> Scalar:
        if sizes.is_symbolic(number):
            return self._make("size", dtype or torch.int64, detail=number)
        return self._make("constant", SCALAR_DTYPES[type(number)], detail=number)

    def _cast(self, scalar: Scalar, dtype: torch.dtype) -> Scalar:
        return scalar if scalar.dtype == dtype else self._make("cast", dtype, scalar)

    def _scalar(self, value: SSAValue, dtype: torch.dtype) -> Scalar:
        own, op = Value(value).dtype, producer(value)
        if op is not None and op.operator in (scalars.constant, scalars.size):
            return self._cast(self._number(op.literals[0], own), dtype)
        return self._cast(self._make("operand", own, detail=self._stored[value]), dtype)

    def read(self, value: SSAValue, position: Position, mask: Mask = None) -> Scalar:
        key = value, position, mask
        if (scalar := self._known.get(key)) is None:
            if isinstance(buffer := self._stored.get(value), Buffer):
                detail = buffer, self.address(buffer, position)
                self.positions[detail] = position
                scalar = self._make("load", buffer.dtype, *_present(mask), detail=detail)
            else:
                scalar = self._compute(value, position, mask)
            self._known[key] = scalar
        return scalar

    def address(self, buffer: Buffer, position: Position) -> Index:
        """Most buffers of a loop have one of a few layouts."""
        key = position, buffer.strides, buffer.scope is Scope.ROW and buffer.length
        if (found := self._addresses.get(key)) is None:
            found = self._addresses[key] = address(buffer, position)
        return found

    def fill(self, buffer: Buffer, value: SSAValue, position: Position) -> Scalar:
        """Like `read`, for the loop that fills `buffer` and so cannot load from it."""
        is_own = self._stored.get(value) is buffer
        return self._compute(value, position, None) if is_own else self.read(value, position)

    def difference(self, a: Scalar, b: Scalar) -> Scalar:
        return self._make("sub", a.dtype, a, b)

    def _compute(self, value: SSAValue, position: Position, mask: Mask) -> Scalar:
        op = producer(value)
        assert op is not None
        name, kind = op.name.removeprefix("prim."), prim.kind_of(op)
        if kind is prim.Kind.POINTWISE:
            return self._pointwise(name, op, position, mask)
        if kind is prim.Kind.VIEW:
            return self.read(op.operands[0], _viewed(op, position), mask)
        if kind is prim.Kind.REDUCTION:
            return self._unrolled(COMBINERS[name], op, position, mask)
        # Each op that creates or moves elements has a method of its name.
        return getattr(self, f"_{name}")(op, position, mask)

    def _pointwise(self, name: str, op: Op, position: Position, mask: Mask) -> Scalar:
        dtype = Value(op.results[0]).dtype
        tensors = [x for x in op.operands if isinstance(x.type, TensorType)]
        operands = [
            self.read(x, position, mask)
            if x in tensors
            else self._scalar(x, Value(tensors[-1]).dtype)
            for x in op.operands
        ]
        if name in ("div", "rem") and not dtype.is_floating_point:
            zero = self._cast(self._number(0), dtype)
            operands[1] = self._check(operands[1], self._test("ne", operands[1], zero), mask)
        return self._make(name, dtype, *operands)

    def _test(self, name: str, *operands: Scalar) -> Scalar:
        return self._make(name, torch.bool, *operands)

    def _both(self, a: Scalar, b: Scalar) -> Scalar:
        return self._test("and", a, b)

    def _check(self, scalar: Scalar, holds: Scalar, mask: Mask) -> Scalar:
        return self._make("check", scalar.dtype, scalar, holds, *_present(mask))

    def _unrolled(self, combiner: str, op: Op, position: Position, mask: Mask) -> Scalar:
        x, dims = op.arguments
        if 0 in x.shape:
            return self._cast(self._number(0), x.dtype)
        places = [
            [ZERO + step for step in range(size)] if dim in dims else [position[dim]]
            for dim, size in enumerate(x.shape)
        ]
        terms = [self.read(x.ssa, place, mask) for place in itertools.product(*places)]
        if combiner == "add":  # As in eager, a sum of negative zeros is positive.
            terms.insert(0, self._cast(self._number(0), x.dtype))
        return functools.reduce(lambda a, b: self._make(combiner, x.dtype, a, b), terms)

    def _full(self, op: Op, position: Position, mask: Mask) -> Scalar:
        return self._scalar(op.operands[0], op.values[0].dtype)

    def _iota(self, op: Op, position: Position, mask: Mask) -> Scalar:
        return self._make("index", torch.int64, detail=position[0])

    def _uniform(self, op: Op, position: Position, mask: Mask) -> Scalar:
        number = self._iota(op, (indexing.flatten(position, op.values[0].shape),), mask)
        return self._make("uniform", torch.float32, self.read(op.operands[0], ()), number)

    def chosen(self, op: Op, position: Position, mask: Mask = None) -> tuple[Position, Scalar]:
        """Where in its first operand a gather reads or a scatter writes, and the checked index."""
        x, dim, index, *_ = op.arguments
        chosen, extent = self.read(index.ssa, position, mask), x.shape[dim]
        bounds = (
            self._test("ge", chosen, self._number(0)),
            self._test("lt", chosen, self._number(extent)),
        )
        checked = self._check(chosen, self._both(*bounds), mask)
        place = indexing.of(Computed(f"x{checked.number}", checked, extent))
        return _moved(position, dim, place), checked

    def _gather(self, op: Op, position: Position, mask: Mask) -> Scalar:
        return self.read(op.operands[0], self.chosen(op, position, mask)[0], mask)

    def _linear_scan(self, op: Op, position: Position, mask: Mask) -> Scalar:
        """It loads the element that the step before has stored."""
        a, b, dim, reverse = op.arguments
        term, index = self.read(b.ssa, position), position[dim]
        bound = a.shape[dim] if reverse else 1
        if index.is_at_least(bound) if reverse else index.is_below(bound):
            return term
        follows = None
        if not (index.is_below(bound) if reverse else index.is_at_least(bound)):
            below = self._is_below(index, bound)
            follows = below if reverse else self._test("not", below)
        previous = _moved(position, dim, index + (1 if reverse else -1))
        factor = self.read(a.ssa, position if reverse else previous, follows)
        kept = self._make("mul", b.dtype, factor, self.read(op.results[0], previous, follows))
        state = self._make("add", b.dtype, kept, term)
        return state if follows is None else self._make("where", b.dtype, follows, state, term)

    def _cat(self, op: Op, position: Position, mask: Mask) -> Scalar:
        parts, dim = op.arguments
        return self._choose(op, dim, [x.ssa for x in parts], offsets(parts, dim), position, mask)

    def _pad(self, op: Op, position: Position, mask: Mask) -> Scalar:
        x, dim, before, after, _ = op.arguments
        starts = [0, before, before + x.shape[dim], before + x.shape[dim] + after]
        filler = op.operands[1]
        return self._choose(op, dim, [filler, x.ssa, filler], starts, position, mask)

    def _choose(
        self,
        op: Op,
        dim: int,
        parts: Sequence[SSAValue],
        starts: Sequence[Size],
        position: Position,
        mask: Mask,
    ) -> Scalar:
        """The element of whichever part covers `position`."""
        index, dtype = position[dim], op.values[0].dtype
        starts = list(map(sizes.normalize, starts))
        possible = [
            (part, start, stop)
            for part, start, stop in zip(parts, starts, starts[1:], strict=False)
            if start != stop and not index.is_below(start) and not index.is_at_least(stop)
        ]
        chosen = None if possible else self._cast(self._number(0), dtype)
        for number, (part, start, stop) in reversed(list(enumerate(possible))):
            early = self._is_below(index, stop) if chosen is not None else None
            late = self._test("not", self._is_below(index, start)) if number else None
            tests = _present(mask, early, late)
            inside = functools.reduce(self._both, tests) if tests else None
            if not Value(part).is_tensor:
                element = self._scalar(part, dtype)
            elif (wrapped := _wrapped(index + -start, sizes.normalize(stop - start))) is not None:
                element = self.read(part, _moved(position, dim, wrapped), mask)
            else:
                element = self.read(part, _moved(position, dim, index + -start), inside)
            if early is not None and chosen is not None:
                element = self._make("where", dtype, early, element, chosen)
            chosen = element
        assert chosen is not None
        return chosen

    def _is_below(self, index: Index, bound: Size) -> Scalar:
        for unit, coarse, _ in index.in_units(bound):
            return self._is_below(coarse, sizes.quotient(bound, unit))
        self.open_tests.append((index, bound))
        return self._test("lt", self._make("index", torch.int64, detail=index), self._number(bound))


def _present(*masks: Mask) -> list[Scalar]:
    return [mask for mask in masks if mask is not None]


def _wrapped(index: Index, length: Size) -> Index | None:
    """`index % length`, if that takes no division. It is in bounds without any test."""
    if length == 1:
        return ZERO
    return next((fine for unit, _, fine in index.in_units(length) if unit == length), None)


def _moved(position: Position, dim: int, index: Index) -> Position:
    return (*position[:dim], index, *position[dim + 1 :])


def _viewed(op: Op, position: Position) -> Position:
    """Where in its operand a view's element is."""
    if (axes := index_map(op)) is not None:
        return axes.position(position, ZERO)
    x = Value(op.operands[0])
    shape = op.values[0].shape
    kept = [ZERO if size == 1 else index for size, index in zip(shape, position, strict=True)]
    return indexing.reshaped(kept, shape, x.shape)
