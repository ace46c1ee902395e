"""Bounds on what a mask can be anywhere in a tile, as far as that follows from its indices."""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from xdsl.ir import SSAValue

from fulgurite.analysis.indexing import Atom, Computed, Index, Remainder
from fulgurite.dialects.prim.base import HALVES
from fulgurite.ir import sizes
from fulgurite.lowering.loops.body import Body
from fulgurite.lowering.loops.form import Scalar

# Tensors' sides are far below this. So sums and multiples of such numbers cannot wrap around.
_LARGE = 1 << 31
_RISING = ("maximum", "minimum")


class Interval(NamedTuple):
    low: SSAValue
    high: SSAValue


class Intervals:
    """`first` and `last` emit at the tile's corners. `varying` are the atoms that differ there."""

    def __init__(self, first: Body, last: Body, varying: Collection[Atom]) -> None:
        self._code, self._last, self._varying = first, last, varying
        self._of: Callable[[Scalar], Interval | None] = functools.cache(self._bounds)
        # Whether, within the tile, a scalar does not change with an atom. None if it always may.
        self.ignores = functools.cache(self._ignores)
        # Whether some test has been given up on, so that the bounds are loose.
        self.is_loose = False

    def may_differ(self, scalar: Scalar, number: float) -> SSAValue:
        if (found := self._of(scalar)) is None:
            self.is_loose = True
            return self._code.constant(True, torch.bool)
        fixed = self._code.constant(number, scalar.dtype)
        return self._code.apply("or", *(self._test("ne", end, fixed) for end in found))

    def _ignores(self, scalar: Scalar, atom: Atom) -> SSAValue | None:
        code, index, tests = self._code, scalar.index, list[SSAValue]()
        if index is None or atom not in index.atoms():
            given = [self.ignores(x, atom) for x in scalar.inputs()]
            if len(known := list(filter(None, given))) == len(given):
                tests.append(code.all_of(known) or code.constant(True, torch.bool))
        # An index that is clamped, or a mask, is one number in most tiles.
        if not scalar.dtype.is_floating_point and scalar.operands and (found := self._of(scalar)):
            tests.append(self._test("eq", *found))
        return functools.reduce(functools.partial(code.apply, "or"), tests) if tests else None

    def _test(self, name: str, a: SSAValue, b: SSAValue) -> SSAValue:
        return self._code.apply(name, a, b, dtype=torch.bool)

    def _bounds(self, scalar: Scalar) -> Interval | None:
        found = self._index(scalar) if scalar.op == "index" else self._computed(scalar)
        if found is None and scalar.dtype == torch.bool:
            self.is_loose = True
            return Interval(*(self._code.constant(end, torch.bool) for end in (False, True)))
        return found

    def _index(self, scalar: Scalar) -> Interval | None:
        """No factor of an index is negative, so only a remainder can fall."""
        index: Index = scalar.detail
        for atom in index.atoms():
            wraps = isinstance(atom, Remainder) and any(x in self._varying for x in atom.of.atoms())
            if wraps or isinstance(atom, Computed):
                return None
        return Interval(*(x.index(x.affine(index), torch.int64) for x in (self._code, self._last)))

    def _computed(self, scalar: Scalar) -> Interval | None:
        code, name = self._code, scalar.op
        if _is_number(scalar):
            code.compute([*scalar.operands, scalar], [scalar])
            return Interval(code.computed[scalar], code.computed[scalar])
        if name in ("load", "uniform", "check") or not scalar.operands:
            return None
        given = list(map(self._of, scalar.operands))
        if len(known := [x for x in given if x is not None]) < len(given):
            return None
        if name == "where":
            return None if scalar.dtype in HALVES else self._choice(*known)
        if name == "cast":
            is_rising = scalar.operands[0].dtype == torch.bool or scalar.dtype.is_floating_point
            return Interval(*(code.cast(x, scalar.dtype) for x in known[0])) if is_rising else None
        if scalar.operands[0].dtype == torch.bool:
            return self._logical(name, *known)
        if scalar.dtype == torch.bool:
            return self._comparison(name, *known)
        return self._arithmetic(scalar, *known) if _stays_small(scalar) else None

    def _choice(self, test: Interval, a: Interval, b: Interval) -> Interval:
        apply = self._code.apply

        def end(join: str, x: SSAValue, y: SSAValue) -> SSAValue:
            return apply("where", test.low, x, apply("where", test.high, apply(join, x, y), y))

        return Interval(end("minimum", a.low, b.low), end("maximum", a.high, b.high))

    def _logical(self, name: str, a: Interval, b: Interval | None = None) -> Interval | None:
        if b is None:
            return (
                Interval(*(self._code.apply("not", x) for x in a[::-1])) if name == "not" else None
            )
        return self._each(name, a, b) if name in ("and", "or", *_RISING) else None

    def _each(self, name: str, a: Interval, b: Interval) -> Interval:
        return Interval(*(self._code.apply(name, x, y) for x, y in zip(a, b, strict=True)))

    def _comparison(self, name: str, a: Interval, b: Interval) -> Interval | None:
        if name in ("gt", "ge"):
            name, a, b = name.replace("g", "l"), b, a
        if name in ("lt", "le"):
            return Interval(self._test(name, a.high, b.low), self._test(name, a.low, b.high))
        if name not in ("eq", "ne"):
            return None
        ways = (self._comparison("le", x, y) for x, y in ((a, b), (b, a)))
        equal = self._each("and", *filter(None, ways))
        return equal if name == "eq" else self._logical("not", equal)

    def _arithmetic(
        self, scalar: Scalar, a: Interval, b: Interval | None = None
    ) -> Interval | None:
        apply, name = self._code.apply, scalar.op
        if b is None:
            negated = Interval(apply("neg", a.high), apply("neg", a.low))
            if name != "abs":
                return negated if name == "neg" else None
            low, high = self._each("maximum", a, negated)
            return Interval(apply("maximum", low, self._code.constant(0, scalar.dtype)), high)
        if name == "sub":
            return self._each(name, a, Interval(b.high, b.low))
        return self._each(name, a, b) if name in ("add", *_RISING) else None


def _is_number(scalar: Scalar) -> bool:
    """One that is the same everywhere, and no NaN."""
    if scalar.op == "cast" and scalar.operands[0].op == "constant":
        return _is_number(scalar.operands[0])
    is_constant = scalar.op == "constant" and scalar.detail == scalar.detail
    return is_constant or (scalar.op in ("size", "operand") and scalar.dtype == torch.int64)


def _stays_small(scalar: Scalar) -> bool:
    def is_small(x: Scalar) -> bool:
        if x.op == "size":
            return all(name.startswith("s") for name in sizes.symbols_in(x.detail))
        if x.op == "constant":
            return abs(x.detail) < _LARGE
        return x.op != "operand" and (x.dtype == torch.bool or all(map(is_small, x.operands)))

    return scalar.dtype == torch.int64 and is_small(scalar)
