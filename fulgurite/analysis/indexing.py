"""Index arithmetic: sums of multiples of loop variables, with division and remainder.

Reshapes bring in divisions. These rules remove them wherever the variables' ranges allow, so
that loops over contiguous memory have linear addresses. No variable has a negative factor.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fulgurite.ir import layouts, sizes
from fulgurite.ir.sizes import Shape, Size, normalize, provably_le, quotient


class Atom:
    """An integer in [0, `high`]. Equal keys mean equal values."""

    key: str
    high: Size | None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


class Variable(Atom):
    def __init__(self, name: str, extent: Size) -> None:
        self.key, self.extent, self.high = name, extent, normalize(extent - 1)


class Computed(Atom):
    """A scalar that the kernel computes, and that has been checked against `extent`."""

    def __init__(self, name: str, scalar: Any, extent: Size) -> None:
        self.key, self.scalar, self.high = name, scalar, normalize(extent - 1)


class Quotient(Atom):
    def __init__(self, of: "Index", by: Size) -> None:
        self.of, self.by, self.key = of, by, f"({of.key})/({sizes.format_size(by)})"
        if isinstance(high := of.high, int) and isinstance(by, int):
            self.high = max(high // by, 0)
        else:
            whole = None if high is None else quotient(normalize(high + 1), by)
            self.high = None if whole is None else normalize(whole - 1)


class Remainder(Atom):
    def __init__(self, of: "Index", by: Size) -> None:
        self.of, self.by, self.key = of, by, f"({of.key})%({sizes.format_size(by)})"
        self.high = normalize(by - 1)


class Index:
    """It never changes."""

    __slots__ = ("_key", "constant", "terms")

    def __init__(self, terms: Mapping[Atom, Size], constant: Size = 0) -> None:
        self.terms, self.constant, self._key = terms, constant, ""

    def __repr__(self) -> str:
        return self.key

    @property
    def key(self) -> str:
        if not self._key:
            terms = [f"{atom.key}*({sizes.format_size(n)})" for atom, n in self.terms.items()]
            self._key = "+".join((*sorted(terms), sizes.format_size(self.constant)))
        return self._key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self._key or self.key)

    @property
    def high(self) -> Size | None:
        total = self.constant
        for atom, factor in self.terms.items():
            if atom.high is None:
                return None
            total += factor * atom.high
        return normalize(total)

    def is_below(self, bound: Size) -> bool:
        return (high := self.high) is not None and provably_le(high + 1, bound)

    def is_at_least(self, bound: Size) -> bool:
        return provably_le(bound, self.constant)

    @property
    def sole_atom(self) -> Atom | None:
        if len(self.terms) != 1 or self.constant != 0:
            return None
        ((atom, factor),) = self.terms.items()
        return atom if factor == 1 else None

    def atoms(self) -> Iterator[Atom]:
        """All of them, also those under a division."""
        for atom in self.terms:
            yield atom
            if isinstance(atom, Quotient | Remainder):
                yield from atom.of.atoms()

    def __add__(self, other: "Index | Size") -> "Index":
        if not isinstance(other, Index):
            return Index(self.terms, normalize(self.constant + other)) if other != 0 else self
        if self is ZERO or other is ZERO:
            return other if self is ZERO else self
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = normalize(terms[atom] + factor) if atom in terms else factor
        return Index(terms, normalize(self.constant + other.constant))

    def __mul__(self, factor: Size) -> "Index":
        if factor == 0 or self is ZERO:
            return ZERO
        if factor == 1:
            return self
        terms = {atom: normalize(n * factor) for atom, n in self.terms.items()}
        return Index(terms, normalize(self.constant * factor))

    def without(self, *atoms: Atom) -> "Index":
        return Index({a: n for a, n in self.terms.items() if a not in atoms}, self.constant)

    def _split(self, by: Size) -> "tuple[Index, Index]":
        """`whole` and `rest`, with `self == whole * by + rest` and `rest` not negative."""
        whole: dict[Atom, Size] = {}
        rest: dict[Atom, Size] = {}
        for atom, factor in self.terms.items():
            if (times := quotient(factor, by)) is None:
                rest[atom] = factor
            else:
                whole[atom] = times
        if isinstance(self.constant, int) and isinstance(by, int):
            return Index(whole, self.constant // by), Index(rest, self.constant % by)
        if (times := quotient(self.constant, by)) is not None:
            return Index(whole, times), Index(rest)
        if provably_le(0, self.constant):
            return Index(whole), Index(rest, self.constant)
        return ZERO, self

    def in_units(self, multiple: Size) -> "Iterator[tuple[Size, Index, Index]]":
        """Ways to write it as `coarse * unit + fine`, where `fine < unit` divides `multiple`."""
        for unit in dict.fromkeys(self.terms.values()):
            if unit != 1 and quotient(multiple, unit) is not None:
                coarse, fine = self._split(unit)
                if fine.is_at_least(0) and fine.is_below(unit):
                    yield unit, coarse, fine

    def divide(self, by: Size) -> "tuple[Index, Index]":
        """The quotient and the remainder. Valid wherever the index is not negative."""
        if by == 1:
            return self, ZERO
        if by == 0:  # It numbers the elements of an empty tensor, so it is never used.
            return ZERO, ZERO
        whole, rest = self._split(by)
        if rest.is_at_least(0) and rest.is_below(by):
            return whole, rest
        for unit, coarse, fine in rest.in_units(by):
            times, left = coarse.divide(quotient(by, unit))
            return whole + times, left * unit + fine
        atom = rest.sole_atom
        if isinstance(atom, Quotient):
            return whole + atom.of.divide(normalize(atom.by * by))[0], of(Remainder(rest, by))
        if isinstance(atom, Remainder) and (count := quotient(atom.by, by)) is not None:
            times, left = atom.of.divide(by)
            return whole + times.divide(count)[1], left
        return whole + of(Quotient(rest, by)), of(Remainder(rest, by))

    def recombined(self) -> "Index":
        """With `x // n * n + x % n` back to `x`."""
        for low, factor in self.terms.items():
            if not isinstance(low, Remainder):
                continue
            above, step = low.of.divide(low.by)[0], normalize(factor * low.by)
            for high in (atom for atom, n in self.terms.items() if n == step):
                if above.sole_atom == high:
                    return (self.without(low, high) + low.of * factor).recombined()
                if isinstance(high, Remainder) and high.of == above:
                    joined = of(Remainder(low.of, normalize(low.by * high.by)))
                    return (self.without(low, high) + joined * factor).recombined()
        return self


ZERO = Index({})


def of(atom: Atom) -> Index:
    return ZERO if atom.high == 0 else Index({atom: 1})


def dot(index: Iterable[Index], strides: Iterable[Size]) -> Index:
    return sum((i * stride for i, stride in zip(index, strides, strict=True)), ZERO).recombined()


def flatten(index: Sequence[Index], shape: Shape) -> Index:
    return dot(index, layouts.dense_strides(shape))


def unflatten(flat: Index, shape: Shape) -> tuple[Index, ...]:
    index = [ZERO] * len(shape)
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    for dim in reversed(dims[1:]):
        flat, index[dim] = flat.divide(shape[dim])
    if dims:
        index[dims[0]] = flat
    return tuple(index)


def reshaped(index: Sequence[Index], old: Shape, new: Shape) -> tuple[Index, ...]:
    """The same element in another shape. Only dimensions that merge or split are divided."""
    ends = {sizes.product(old[:position]): position for position in range(1, len(old))}
    counts = ((sizes.product(new[:position]), position) for position in range(1, len(new)))
    cuts = (
        [] if 0 in old else [(ends[count], position) for count, position in counts if count in ends]
    )
    runs = itertools.pairwise([(0, 0), *cuts, (len(old), len(new))])
    found = (unflatten(flatten(index[a:c], old[a:c]), new[b:d]) for (a, b), (c, d) in runs)
    return tuple(itertools.chain.from_iterable(found))


def periods(
    found: Iterable[Index], variables: Sequence[Variable]
) -> Iterator[tuple[Variable, Size, Size]]:
    """Ways to remove a division by splitting a variable: it, then the outer and inner extent."""
    for atom in (atom for index in found for atom in index.atoms()):
        if not isinstance(atom, Quotient | Remainder):
            continue
        for variable in variables:
            factor = atom.of.terms.get(variable)
            period = factor and quotient(atom.by, factor)
            count = period and quotient(variable.extent, period)
            if count and 1 not in (count, period):
                yield variable, count, period
