"""How each op on scalars is written as calls of `fd.ops`."""

from collections.abc import Mapping

from fulgurite.dialects.nvfuser import BINARY_PRIMS, UNARY_PRIMS
from fulgurite.dialects.prim.elementwise import spelling
from fulgurite.lowering.nvfuser import arithmetic
from fulgurite.lowering.nvfuser.arithmetic import Lowering, pointwise, wrapping

LOWERINGS: Mapping[str, Lowering] = {
    **{name: pointwise(name) for name in (*UNARY_PRIMS, *BINARY_PRIMS)},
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


def lowering(name: str) -> Lowering:
    spelled = spelling(name, "nvfuser")
    return LOWERINGS[name] if spelled is None else pointwise(spelled)
