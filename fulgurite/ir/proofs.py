"""What follows from a module's assumptions. A proof is sound, and may be missed."""

from functools import lru_cache
from typing import Any, NamedTuple

import sympy

from fulgurite.ir import sizes
from fulgurite.ir.sizes import Size

# For `relation(a, b)` between integers, what is then at least 0.
_SLACK = {
    "le": lambda a, b: b - a,
    "lt": lambda a, b: b - a - 1,
    "ge": lambda a, b: a - b,
    "gt": lambda a, b: a - b - 1,
}
_INTEGER_FUNCTIONS = ("floordiv", "mod", "max", "min", "abs")


class _Known(NamedTuple):
    # Symbols that equal an expression of the other symbols.
    solved: dict[Any, Size]
    zeros: list[Size]
    nonnegative: list[Size]


def is_polynomial(size: Size) -> bool:
    return not sizes.is_symbolic(size) or not size.atoms(sympy.Function)


def _is_integer(size: Any) -> bool:
    size = sympy.sympify(size)
    calls = (call.func.__name__ for call in size.atoms(sympy.Function))
    is_whole = all(atom.is_integer for atom in size.atoms())
    return is_whole and all(name in _INTEGER_FUNCTIONS for name in calls)


def _substituted(size: Size, solved: dict[Any, Size]) -> Size:
    for symbol, value in solved.items():
        if sizes.is_symbolic(size) and size.has(symbol):
            size = sizes.normalize(size.xreplace({symbol: sympy.sympify(value)}))
    return size


@lru_cache(maxsize=64)
def _known(assumptions: tuple[Size, ...]) -> _Known:
    known = _Known({}, [], [])
    for condition in assumptions:
        relation = condition.func.__name__
        if relation == "eq":
            gap = sizes.normalize(condition.args[0] - condition.args[1])
            known.zeros.append(gap)
            _solve(_substituted(gap, known.solved), known.solved)
        elif relation in _SLACK:
            is_exact = all(map(_is_integer, condition.args))
            slack = _SLACK[relation if is_exact else relation.replace("t", "e")]
            known.nonnegative.append(sizes.normalize(slack(*condition.args)))
    return known


def _solve(zero: Size, solved: dict[Any, Size]) -> None:
    zero = sympy.sympify(zero).primitive()[1]
    for name in sorted(sizes.symbols_in(zero), reverse=True):
        symbol = sizes.symbol(name)
        for value in map(sizes.normalize, (symbol - zero, symbol + zero)):
            if name not in sizes.symbols_in(value):
                solved[symbol] = value
                return


def _known_for(size: Size, assumptions: tuple[Size, ...]) -> _Known:
    """What is assumed of data is checked only once all its symbols are defined."""
    defined = sizes.data_symbols_in(size)
    return _known(tuple(x for x in assumptions if sizes.data_symbols_in(x) <= defined))


@lru_cache(maxsize=1 << 12)
def is_zero(size: Size, assumptions: tuple[Size, ...]) -> bool:
    solved, zeros, _ = _known_for(size, assumptions)
    if size in zeros or (size := _substituted(size, solved)) == 0:
        return True
    others = (_substituted(zero, solved) for zero in zeros)
    return any(sizes.is_symbolic(x) and sizes.quotient(size, x) is not None for x in others)


@lru_cache(maxsize=1 << 12)
def is_nonnegative(size: Size, assumptions: tuple[Size, ...]) -> bool:
    solved, _, nonnegative = _known_for(size, assumptions)
    # An integer that is known to be at least 0 has the range of a count.
    integers = (x for x in nonnegative if isinstance(x, sympy.Symbol) and x.name[0] == "m")
    counts = {x: sizes.symbol(f"d{10**8 + int(x.name[1:])}") for x in integers}
    return any(
        sizes.provably_le(_substituted(least, values), _substituted(size, values))
        for values in ({}, solved, *filter(None, [counts]))
        for least in (0, *nonnegative)
    )
