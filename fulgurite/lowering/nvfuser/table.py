"""How each op on scalars is written as calls of `fd.ops`."""

from collections.abc import Mapping

from fulgurite.lowering.nvfuser import arithmetic
from fulgurite.lowering.nvfuser.arithmetic import Lowering, pointwise, wrapping

# These have the same name and the same meaning in nvFuser.
_ALIKE = (
    *("floor", "ceil", "trunc", "round", "sqrt", "rsqrt", "erf"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    *("div", "pow", "atan2", "eq", "ne", "lt", "le", "gt", "ge"),
)

LOWERINGS: Mapping[str, Lowering] = {
    **{name: pointwise(name) for name in _ALIKE},
    **{name: wrapping(name) for name in ("add", "sub", "mul")},
    "rem": pointwise("fmod"),
    "maximum": pointwise("maximum", on_bools="logical_or"),
    "minimum": pointwise("minimum", on_bools="logical_and"),
    "and": pointwise("bitwise_and", on_bools="logical_and"),
    "or": pointwise("bitwise_or", on_bools="logical_or"),
    "xor": pointwise("bitwise_xor", on_bools="ne"),
    "not": pointwise("bitwise_not", on_bools="logical_not"),
    "neg": arithmetic.negative,
    "abs": arithmetic.absolute,
    "sign": arithmetic.sign,
    "copysign": arithmetic.copysign,
    "where": arithmetic.where,
    "check": arithmetic.check,
    "uniform": arithmetic.uniform,
    "cast": lambda fd, dtype, x: fd.cast(x, dtype),
}
