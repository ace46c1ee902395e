"""Proves what a mask is, for all sizes, by finding each element as a formula of its indices."""

import contextlib
import enum
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch

from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import converted
from fulgurite.dialects.prim.movement import offsets
from fulgurite.dialects.torch import scalars
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import layouts, sizes
from fulgurite.ir.interfaces import index_map
from fulgurite.ir.op import Op, producer
from fulgurite.ir.sizes import Size
from fulgurite.ir.value import Value


class Mask(enum.Enum):
    HIDES_NOTHING = enum.auto()
    CAUSAL = enum.auto()
    UNKNOWN = enum.auto()


class _AtLeastZero(NamedTuple):
    margin: Size


class _Choice(NamedTuple):
    test: _AtLeastZero
    if_true: Any
    if_false: Any


# A number, an integer formula, a test that the ranges of the indices leave open, or a choice.
Element: TypeAlias = Any
_ARITHMETIC: dict[Any, Any] = {
    prim.add: operator.add,
    prim.sub: operator.sub,
    prim.mul: operator.mul,
}
_MARGINS: dict[Any, Any] = {
    prim.ge: lambda gap: gap,
    prim.gt: lambda gap: gap - 1,
    prim.le: lambda gap: -gap,
    prim.lt: lambda gap: -gap - 1,
}


# Half of the lowest float32. The lowest float16 is not enough, since scores are wider.
_HIDES_ANY_SCORE = torch.finfo(torch.float32).min / 2


class _NoFormula(Exception):
    pass


def classify(mask: Value) -> Mask:
    """`mask` is made of `prim` ops, and added to scores that have its shape."""
    formulas = _Formulas()
    position = formulas.anywhere(mask.shape)
    try:
        found = formulas.element(mask, position)
    except _NoFormula:
        return Mask.UNKNOWN
    if not isinstance(found, _Choice):
        return Mask.HIDES_NOTHING if found == 0 else Mask.UNKNOWN
    test, seen, hidden = found
    if seen != 0:
        test, seen, hidden = _negated(test), hidden, seen
    hides = isinstance(hidden, float) and hidden <= _HIDES_ANY_SCORE
    is_causal = test.margin == sizes.normalize(position[-2] - position[-1])
    return Mask.CAUSAL if seen == 0 and hides and is_causal else Mask.UNKNOWN


def _negated(test: Element) -> Element:
    if isinstance(test, _AtLeastZero):
        return _AtLeastZero(sizes.normalize(-test.margin - 1))
    return not test


def _as_test(test: Element, if_true: bool, if_false: bool) -> Element:
    """A choice between two booleans."""
    if if_true == if_false:
        return if_true
    return test if if_true else _negated(test)


class _Formulas:
    def __init__(self) -> None:
        self._largest: dict[Any, Size] = {}
        self.element = functools.cache(self._element)

    def anywhere(self, shape: Sequence[Size]) -> tuple[Size, ...]:
        position = tuple(0 if size == 1 else sympy.Dummy(integer=True) for size in shape)
        self._largest.update((i, n - 1) for i, n in zip(position, shape, strict=True) if i != 0)
        return position

    def _lowest(self, formula: Size) -> Size:
        for index in self._largest.keys() & getattr(formula, "free_symbols", ()):
            slope = sizes.normalize(sympy.diff(formula, index))
            rises = sizes.provably_le(0, slope)
            if not rises and not sizes.provably_le(slope, 0):
                raise _NoFormula
            formula = formula.subs(index, 0 if rises else self._largest[index])
        return sizes.normalize(formula)

    def _at_least_zero(self, margin: Size) -> Element:
        if sizes.provably_le(0, self._lowest(margin)):
            return True
        is_negative = sizes.provably_le(1, self._lowest(-margin))
        return False if is_negative else _AtLeastZero(sizes.normalize(margin))

    def _within(self, index: Size, start: Size, stop: Size) -> tuple[Element, Element]:
        """The tests `start <= index` and `index < stop`."""
        return self._at_least_zero(index - start), self._at_least_zero(stop - 1 - index)

    def _uniform(self, x: Value) -> Element:
        """The one value of all elements."""
        found = self.element(x, self.anywhere(x.shape))
        if not isinstance(found, int | float):
            raise _NoFormula
        return found

    def _element(self, x: Value, position: tuple[Size, ...]) -> Element:
        if (op := producer(x)) is None:
            raise _NoFormula
        if op.operator in (scalars.constant, scalars.size):
            return op.literals[0]
        if op.operator is aten("cumsum") and not self._uniform(op.arguments[0]):
            return 0
        if op.operator is prim.gather:
            return self._gathered(position, *op.arguments)
        if op.operator in (prim.cat, prim.pad):
            return self._joined(op, position)
        if op.operator is prim.iota:
            return position[0]
        if prim.kind_of(op) is prim.Kind.VIEW:
            return self._viewed(op, position)
        if op.operator is prim.full or prim.kind_of(op) is prim.Kind.POINTWISE:
            operands = [self.element(Value(operand), position) for operand in op.operands]
            return self._pointwise(op, *operands)
        raise _NoFormula

    def _gathered(self, position: tuple[Size, ...], x: Value, dim: int, index: Value) -> Element:
        with contextlib.suppress(_NoFormula):
            return self._uniform(x)
        return self.element(x, _moved(position, dim, _integer(self.element(index, position))))

    def _viewed(self, op: Op, position: tuple[Size, ...]) -> Element:
        x = Value(op.operands[0])
        if (axes := index_map(op)) is not None:
            return self.element(x, tuple(map(sizes.normalize, axes.position(position))))
        steps = zip(position, layouts.dense_strides(op.values[0].shape), strict=True)
        flat, inner = sum(index * step for index, step in steps), []
        for size, step in zip(x.shape, layouts.dense_strides(x.shape), strict=True):
            terms = sympy.Add.make_args(sympy.sympify(sizes.normalize(flat))) if size != 1 else ()
            inner.append(sizes.normalize(sum(sizes.quotient(term, step) or 0 for term in terms)))
            flat -= inner[-1] * step
            if size != 1 and self._within(flat, 0, step) != (True, True):
                return self._uniform(x)
        return self.element(x, tuple(inner))

    def _joined(self, op: Op, position: tuple[Size, ...]) -> Element:
        parts, dim = op.arguments[:2]
        if op.operator is prim.pad:
            parts, before = [parts], op.argument("before")
            starts = [before, before + parts[0].shape[dim]]
        else:
            starts = offsets(parts, dim)
        along, found = position[dim], []
        for part, start, stop in zip(parts, starts, starts[1:], strict=False):
            tests = self._within(along, start, stop)
            if all(test is not False for test in tests):
                element = self.element(part, _moved(position, dim, along - start))
                if tests == (True, True):
                    return element
                found.append((part.shape[dim], start, element))
        # Single elements may continue the formula of the one long part, as in `diff`'s prepend.
        long = [element for length, _, element in found if length != 1]
        indices = self._largest.keys() & getattr(along, "free_symbols", ())
        if op.operator is prim.pad or len(long) != 1 or len(indices) != 1:
            raise _NoFormula
        (index,) = indices
        for length, start, element in found:
            if length != 1:
                continue
            offset, term = sympy.expand(along - start).as_independent(index, as_Add=True)
            if (slope := term / index).has(index):
                raise _NoFormula
            place = {index: -offset / slope}
            gap = sympy.sympify(_integer(long[0]) - _integer(element))
            if sizes.normalize(gap.subs(place)) != 0:
                raise _NoFormula
        return long[0]

    def _pointwise(self, op: Op, *operands: Element) -> Element:
        operator, dtype = op.operator, op.values[0].dtype
        if operator in (prim.full, prim.cast):
            return _converted(operands[0], dtype)
        if operator is prim.where:
            test, *branches = operands
            a, b = (_converted(branch, dtype) for branch in branches)
            if isinstance(test, bool) or a == b:
                return a if test else b
            if dtype != torch.bool:
                return _Choice(test, a, b)
            if isinstance(a, bool) and isinstance(b, bool):
                return _as_test(test, a, b)
        elif dtype == torch.bool and operator is prim.not_:
            return _negated(operands[0])
        elif dtype == torch.bool and operator in (prim.and_, prim.or_):
            return _logic(operator is prim.or_, *operands)
        elif operator in _ARITHMETIC and dtype == torch.int64:
            return sizes.normalize(_ARITHMETIC[operator](*map(_integer, operands)))
        elif operator in (prim.eq, prim.ne) and isinstance(operands[0], _Choice):
            test, a, b = operands[0]
            if all(isinstance(branch, int | float) for branch in (a, b, operands[1])) and a != b:
                found = _as_test(test, a == operands[1], b == operands[1])
                return found if operator is prim.eq else _negated(found)
        elif operator in (*_MARGINS, prim.eq, prim.ne):
            gap = sizes.normalize(_integer(operands[0]) - _integer(operands[1]))
            if operator in _MARGINS:
                return self._at_least_zero(_MARGINS[operator](gap))
            if isinstance(gap, int):
                return (gap == 0) == (operator is prim.eq)
        raise _NoFormula


def _moved(position: tuple[Size, ...], dim: int, index: Size) -> tuple[Size, ...]:
    return (*position[:dim], sizes.normalize(index), *position[dim + 1 :])


def _integer(element: Element) -> Size:
    if isinstance(element, tuple | float):
        raise _NoFormula
    return element


def _logic(decisive: bool, a: Element, b: Element) -> Element:
    """`a or b` if True is the `decisive` value, and `a and b` if False is."""
    if a is decisive or b is decisive:
        return decisive
    if not isinstance(a, bool) and not isinstance(b, bool) and a != b:
        raise _NoFormula
    return b if isinstance(a, bool) else a


def _converted(element: Element, dtype: torch.dtype) -> Element:
    if isinstance(element, _AtLeastZero):
        element = _Choice(element, True, False)
    if isinstance(element, _Choice):
        test, a, b = element.test, *(_converted(branch, dtype) for branch in element[1:])
        if dtype != torch.bool:
            return _Choice(test, a, b)
        if isinstance(a, bool) and isinstance(b, bool):
            return _as_test(test, a, b)
    elif isinstance(element, int | float):
        return converted(element, dtype)
    elif dtype == torch.int64:
        return element
    raise _NoFormula
