"""Python's arithmetic on numbers that change, as ops on tensors with no dimensions."""

import functools
from typing import Any

import torch

from fulgurite.dialects.torch import scalars
from fulgurite.ir import sizes
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import SCALAR_DTYPES
from fulgurite.lowering.stablehlo.emitter import Emitter, Tensor
from fulgurite.lowering.stablehlo.translations.base import translation

_SAME_KIND = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "pow": "power", "neg": "negate"},
    **{"abs": "abs", "max": "maximum", "min": "minimum"},
}
_OF_FLOATS = {"truediv": "divide", "sin": "sine", "cos": "cosine"}
_OF_FLOATS |= {name: name for name in ("sqrt", "tan", "tanh")}
_TO_INTEGER = {"floor": "floor", "ceil": "ceil", "round": "round_nearest_even", "trunc": None}


def _dtype(x: Any) -> torch.dtype:
    return x.dtype if isinstance(x, Tensor) else SCALAR_DTYPES[type(x)]


def evaluate(hlo: Emitter, size: Size) -> Tensor:
    """An expression that is more than a symbol."""
    parts = list(map(sizes.normalize, size.args))
    if size.is_Function:
        return _call(hlo, size.func.__name__, *parts)
    parts = [parts[0]] * parts[1] if size.is_Pow else parts  # pyright: ignore[reportOperatorIssue]
    return functools.reduce(functools.partial(_call, hlo, "add" if size.is_Add else "mul"), parts)


def _call(hlo: Emitter, name: str, *arguments: Any) -> Tensor:
    given = [hlo.size(x) if sizes.is_symbolic(x) else x for x in arguments]

    def converted(dtype: torch.dtype, operands: Any = given) -> list[Tensor]:
        return [hlo.scalar(x, dtype) for x in operands]

    dtypes = list(map(_dtype, given[1:] if name == "where" else given))
    widest = functools.reduce(torch.promote_types, dtypes)
    number = torch.promote_types(widest, torch.int64)
    if name in _SAME_KIND:
        return hlo.map(_SAME_KIND[name], *converted(number))
    if name in _OF_FLOATS:
        return hlo.map(_OF_FLOATS[name], *converted(torch.float64))
    if name in sizes.PREDICATES:
        return hlo.compare(name.upper(), *converted(number))
    if name in ("floordiv", "mod"):
        return _divmod(hlo, *converted(number))[name == "mod"]
    if name in _TO_INTEGER and len(given) == 1:
        (x,), rounding = converted(number), _TO_INTEGER[name]
        return hlo.convert(
            hlo.map(rounding, x) if rounding and number.is_floating_point else x, torch.int64
        )
    if name in ("and_", "or_", "not_"):
        return hlo.map(name.rstrip("_"), *converted(torch.bool if name == "not_" else widest))
    if name == "where":
        return hlo.select(hlo.scalar(given[0], torch.bool), *converted(widest, given[1:]))
    if name == "float":
        return converted(torch.float64)[0]
    raise Unsupported(f"StableHLO has no {name} of Python numbers")


def _divmod(hlo: Emitter, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Python rounds the quotient down, and StableHLO toward zero."""
    rest = hlo.map("remainder", a, b)
    signs_differ = hlo.compare("NE", hlo.map("sign", rest), hlo.map("sign", b))
    borrows = hlo.map("and", hlo.compare("NE", rest, 0), signs_differ)
    rest = hlo.select(borrows, hlo.map("add", rest, b), rest)
    quotient = hlo.map("divide", hlo.map("subtract", a, rest), b)
    return hlo.map("round_nearest_even", quotient) if a.dtype.is_floating_point else quotient, rest


def _arithmetic(name: str) -> None:
    translation(scalars.ARITHMETIC[name])(lambda hlo, out, operands: _call(hlo, name, *operands))


for _name in sizes.FUNCTIONS:
    _arithmetic(_name)
translation(scalars.size, scalars.constant)(lambda hlo, out, value: hlo.scalar(value, out.dtype))
translation(scalars.item)(lambda hlo, out, x: hlo.convert(x, out.dtype))
translation(scalars.in_range)(lambda hlo, out, value, dtype: value)
