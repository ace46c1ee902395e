"""The `prim` dialect: what kernels are made of.

There is no implicit broadcasting or promotion, and no arithmetic in half precision.
Each op's type rule, reference implementation, gradient, cost and folds stand together, by family.
"""

from fulgurite.dialects.prim.base import Kind, Prim, is_exact, kind_of
from fulgurite.dialects.prim.combining import reduce
from fulgurite.dialects.prim.contraction import dot_general
from fulgurite.dialects.prim.creation import full, full_like, iota, uniform
from fulgurite.dialects.prim.elementwise import Pointwise, pointwise_op
from fulgurite.dialects.prim.lookups import gather, scatter
from fulgurite.dialects.prim.movement import cat, pad
from fulgurite.dialects.prim.pointwise import (
    abs,
    acos,
    add,
    and_,
    asin,
    atan,
    atan2,
    cast,
    ceil,
    copysign,
    cos,
    cosh,
    div,
    eq,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    ge,
    gt,
    le,
    log,
    log1p,
    log2,
    log10,
    lt,
    maximum,
    minimum,
    mul,
    ne,
    neg,
    not_,
    or_,
    pow,
    rem,
    round,
    rsqrt,
    sign,
    sin,
    sinh,
    sqrt,
    sub,
    tan,
    tanh,
    trunc,
    where,
    xor,
)
from fulgurite.dialects.prim.reductions import amax, amin, sum
from fulgurite.dialects.prim.scans import linear_scan
from fulgurite.dialects.prim.views import broadcast, permute, reshape, slice

__all__ = [
    "Kind", "Pointwise", "Prim", "abs", "acos", "add", "amax", "amin", "and_", "asin", "atan",
    "atan2", "broadcast", "cast", "cat", "ceil", "copysign", "cos", "cosh", "div",
    "dot_general", "eq",
    "erf", "exp", "exp2", "expm1", "floor", "full", "full_like", "gather", "ge", "gt", "iota",
    "is_exact", "kind_of", "le", "linear_scan",
    "log", "log1p", "log2", "log10", "lt", "maximum", "minimum", "mul", "ne",
    "neg", "not_", "or_", "pad", "permute", "pointwise_op",
    "pow", "reduce", "rem", "reshape", "round", "rsqrt", "scatter", "sign",
    "sin", "sinh", "slice", "sqrt", "sub", "sum", "tan", "tanh", "trunc", "uniform", "where", "xor",
]  # fmt: skip
