"""Symbolic sizes: polynomials over named symbols and calls of a few functions.

A symbol's first letter gives its range: `s0` is a tensor size of at least 2, `n0` is any
integer and `k0` is a float. `d0`, `m0` and `r0` are the same, but depend on the data in a tensor,
and `d0` may be 0 or 1. Sizes are kept expanded, so equal polynomials compare equal.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, TypeAlias

import sympy

from fulgurite.ir.errors import InvalidIR, Unsupported
from fulgurite.runtime import scalars
from fulgurite.runtime.scalars import FUNCTIONS as FUNCTIONS
from fulgurite.runtime.scalars import MATH_FUNCTIONS as MATH_FUNCTIONS
from fulgurite.runtime.scalars import MAX_BITS as MAX_BITS
from fulgurite.runtime.scalars import PREDICATES as PREDICATES

# An int or a sympy expression. sympy's own annotations reject arithmetic on that union.
Size: TypeAlias = Any
Shape: TypeAlias = tuple[Size, ...]

SYMBOL_NAME = re.compile(r"[snkdmr][0-9]{1,9}")
# Limits on what a size can grow to, from a short text.
MAX_FACTORS = 2000
_ASSUMPTIONS = {
    "s": {"integer": True, "positive": True},
    "d": {"integer": True, "nonnegative": True},
    **{letter: {"integer": True} for letter in "nm"},
    **{letter: {} for letter in "kr"},
}


@cache
def symbol(name: str) -> sympy.Symbol:
    # Sizes are evaluated as Python, so this is what keeps other text from becoming code.
    if not SYMBOL_NAME.fullmatch(name):
        raise InvalidIR(f"{name!r} is not a symbol; write s0, n0 or k0, or d0, m0 or r0")
    return sympy.Symbol(name, **_ASSUMPTIONS[name[0]])


def is_float(name: str) -> bool:
    return name[0] in "kr"


@cache
def _function(name: str) -> Any:
    return sympy.Function(name)


def is_symbolic(size: object) -> bool:
    return isinstance(size, sympy.Basic)


def normalize(size: Size) -> Size:
    return _expand(size) if isinstance(size, sympy.Basic) else size


@lru_cache(maxsize=1 << 16, typed=True)
def _expanded_length(size: Any) -> tuple[int, int]:
    """Bounds on the terms of `size` once expanded, and on the factors in all of them."""
    if size.is_Atom:
        return 1, 1
    if size.is_Pow and size.exp.is_Integer:
        (terms, factors), power = _expanded_length(size.base), abs(int(size.exp))
        count = math.comb(terms + power - 1, power)
        return count, count * power * math.ceil(factors / terms)
    parts = list(map(_expanded_length, size.args))
    if size.is_Mul:
        count = math.prod(terms for terms, _ in parts)
        return count, sum(count // terms * factors for terms, factors in parts)
    return sum(terms for terms, _ in parts) if size.is_Add else 1, sum(part for _, part in parts)


def _is_too_long(size: Any) -> bool:
    return _expanded_length(size)[1] > MAX_FACTORS


@lru_cache(maxsize=1 << 16, typed=True)
def _expand(size: Any) -> Size:
    if _is_too_long(size):
        raise Unsupported(f"a size expands to more than {MAX_FACTORS} factors, which is the limit")
    size = sympy.expand(size)
    if size.is_Integer:
        return int(size)
    return float(size) if size.is_Number or size is sympy.nan else size


def call(name: str, *args: Size) -> Size:
    """Apply one of `FUNCTIONS`, folding what is known."""
    args = tuple(map(normalize, args))
    if not any(map(is_symbolic, args)):
        return FUNCTIONS[name](*args)
    if name == "floordiv" and (exact := quotient(*args)) is not None:
        return exact
    return _function(name)(*(int(arg) if isinstance(arg, bool) else arg for arg in args))


def product(sizes: Iterable[Size]) -> Size:
    return normalize(math.prod(sizes))


@lru_cache(maxsize=1 << 16, typed=True)
def quotient(a: Size, b: Size) -> Size | None:
    """`a / b` if that is an integer for all values of the symbols."""
    if b == 0 or not all(isinstance(x, int | sympy.Basic) for x in (a, b)):
        return None
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    if any(map(is_float, symbols_in((a, b)))):
        return None
    parts: Any = sympy.fraction(sympy.cancel(sympy.sympify(a) / b))
    numerator, denominator = parts
    whole = all(c.is_Integer for c in numerator.expand().as_coefficients_dict().values())
    return normalize(numerator) if denominator == 1 and whole else None


@lru_cache(maxsize=1 << 16, typed=True)
def provably_le(a: Size, b: Size) -> bool:
    """Whether `a <= b` for all values of the symbols."""
    gap = normalize(b - a)
    if not is_symbolic(gap):
        return gap >= 0
    if gap.atoms(sympy.Function) or not all(s.is_nonnegative for s in gap.free_symbols):
        return False
    shifted = gap.xreplace({s: s + 2 for s in gap.free_symbols if s.is_positive})
    if _is_too_long(shifted):
        return False
    return all(c >= 0 for c in sympy.expand(shifted).as_coefficients_dict().values())


def symbols_in(nested: object) -> set[str]:
    found: set[str] = set()
    waiting = [nested]
    for item in waiting:
        if isinstance(item, (tuple, list)):
            waiting += item
        elif isinstance(item, sympy.Basic):
            found |= _names_in(item)
    return found


@lru_cache(maxsize=1 << 16)
def _names_in(size: Any) -> frozenset[str]:
    return frozenset(each.name for each in size.free_symbols)


def data_symbols_in(nested: object) -> frozenset[str]:
    """Those that `torch.define` gives a value, so that no guard can ask about them."""
    return frozenset(name for name in symbols_in(nested) if name[0] in "dmr")


def depends_on_data(nested: object) -> bool:
    return type(nested) is not int and bool(data_symbols_in(nested))


def format_float(value: float) -> str:
    text = repr(value)
    # MLIR's lexer needs a point before an exponent.
    return text.replace("e", ".0e") if "e" in text and "." not in text else text


def format_size(size: Size) -> str:
    """Text that is valid in the IR and, with `NAMESPACE`, in Python."""
    if type(size) is int:
        return str(size)
    if isinstance(size, float):
        return format_float(size)
    return _format_expression(size) if is_symbolic(size) else str(int(size))


@lru_cache(maxsize=1 << 16, typed=True)
def _format_expression(size: Any) -> str:
    if size.is_Symbol:
        return size.name
    if size.is_Number or size is sympy.nan:
        return format_size(normalize(size))
    if size.is_Add:
        return " + ".join(map(format_size, size.as_ordered_terms())).replace(" + -", " - ")
    if size.is_Mul:
        return "*".join(map(format_size, size.as_ordered_factors())).replace("-1*", "-")
    if size.is_Pow:
        return "*".join([format_size(size.base)] * int(size.exp))
    return f"{size.func.__name__}({', '.join(map(format_size, size.args))})"


def format_shape(shape: Sequence[Size]) -> str:
    return f"[{', '.join(map(format_size, shape))}]"


def python_source(nested: Any) -> str:
    """Sizes, in tuples of any depth."""
    if isinstance(nested, tuple | list):
        return f"({''.join(python_source(part) + ',' for part in nested)})"
    return format_size(nested)


def evaluator(nested: Any) -> Callable[[Mapping[str, Any]], Any]:
    """Compile nested sizes into one function of the symbols' values."""
    return scalars.evaluator(python_source(nested))


def evaluate(size: Size, values: Mapping[str, Any]) -> Any:
    return scalars.evaluate(format_size(size), values) if is_symbolic(size) else size
