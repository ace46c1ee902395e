"""Arithmetic on numbers and tiles."""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, TypeAlias

import torch
from xdsl.ir import Block, SSAValue

from fulgurite.dialects import low, prim
from fulgurite.dialects.loop import control, indices
from fulgurite.dialects.loop.control import REDUCTION, VALUE, Index, Types
from fulgurite.dialects.loop.indices import LoopOp
from fulgurite.dialects.loop.memory import TEST, Mask
from fulgurite.dialects.loop.types import ValueType, common_shape, dtype_of, shape_of, value_type
from fulgurite.dialects.low import LowOp, LowOperator
from fulgurite.dialects.prim.elementwise import LISTENERS
from fulgurite.ir import sizes
from fulgurite.ir.errors import require
from fulgurite.ir.types import tensor_type
from fulgurite.ir.value import OPERATORS, Value

_NUMBER = low.Kind("a value that is no index", lambda x: VALUE.fits(x) and dtype_of(x) is not None)
_INTEGER = low.Kind("a value of i64", lambda x: VALUE.fits(x) and dtype_of(x) == torch.int64)
_MATRIX = low.Kind("a tile of two dimensions", lambda x: _NUMBER.fits(x) and len(shape_of(x)) == 2)

_Matrix: TypeAlias = Annotated[SSAValue, _MATRIX]
_Number: TypeAlias = Annotated[SSAValue, _NUMBER]
_Integer: TypeAlias = Annotated[SSAValue, _INTEGER]


def _stated(op: LowOp) -> tuple[Any, tuple[int, ...]]:
    return low.stated(op, ValueType).data


@low.define("loop.constant", LoopOp, pure=True)
def constant(op: LowOp, value: Annotated[bool | int | float, low.NUMBER]) -> Types:
    """A number, converted to the result's dtype and repeated over its shape."""
    require(_stated(op)[0] is not None, "gives no index; use loop.index")
    return op.result_types


@low.define("loop.size", LoopOp, pure=True)
def size(op: LowOp, size: Annotated[Any, low.Kind("symbolic", sizes.is_symbolic)]) -> Types:
    """An expression of the symbols, which the host computes."""
    dtype = _stated(op)[0]
    require(dtype in (torch.int64, torch.float64, torch.bool), "gives i64, f64 or bool")
    return [value_type(dtype)]


@low.define("loop.index", LoopOp, pure=True)
def index(op: LowOp, index: Index) -> Types:
    """The value of an index, as `index` or as `i64`."""
    dtype = None if _stated(op)[0] is None else torch.int64
    return [value_type(dtype, common_shape(indices.values_in(index)))]


@low.define("loop.range", LoopOp, pure=True)
def range_(op: LowOp, dim: low.Extent) -> Types:
    """A tile that counts up from 0 along `dim`, and has the side 1 elsewhere."""
    shape = _stated(op)[1]
    require(dim in range(len(shape)), "needs a dimension of its result")
    return [value_type(None, tuple(n if axis == dim else 1 for axis, n in enumerate(shape)))]


@low.define("loop.below", LoopOp, pure=True)
def below(op: LowOp, index: Index, bound: low.Extent) -> Types:
    """Whether `index < bound`."""
    require(op.operands, "needs an index that is not constant")
    return [value_type(torch.bool, common_shape(op.operands))]


@low.define("loop.broadcast", LoopOp, pure=True)
def broadcast(op: LowOp, x: _Number) -> Types:
    """Stretches a number or a tile to the result's shape."""
    _stated(op)
    return [value_type(dtype_of(x), common_shape((x, *op.results)))]


@low.define("loop.cast", LoopOp, pure=True)
def cast(op: LowOp, x: _Number) -> Types:
    """As `prim.cast`."""
    return [value_type(_stated(op)[0] or torch.int64, shape_of(x))]


@low.define("loop.uniform", LoopOp, pure=True)
def uniform(op: LowOp, seed: _Integer, number: _Integer) -> Types:
    """The element of `prim.uniform` that has this number."""
    return [value_type(torch.float32, common_shape(op.operands))]


@low.define("loop.check", LoopOp)
def check(op: LowOp, x: _Number, holds: Annotated[SSAValue, TEST], mask: Mask = None) -> Types:
    """`x` where `holds`. Elsewhere 0, and the launch fails unless `mask` is false there."""
    common_shape(op.operands)
    return [value_type(dtype_of(x), common_shape((x, holds)))]


@low.define("loop.reduce", LoopOp, pure=True)
def reduce(
    op: LowOp,
    x: _Number,
    reduction: Annotated[str, REDUCTION],
    dim: Annotated[int | None, low.EXTENT.optional],
) -> Types:
    """Reduces a tile along `dim`, which keeps the side 1. With `none`, reduces it to a number."""
    control.check_reducible(reduction, x)
    if dim is None:
        return [value_type(dtype_of(x))]
    require(dim in range(len(shape_of(x))), f"needs a dimension of {x.type}")
    shape = tuple(1 if axis == dim else side for axis, side in enumerate(shape_of(x)))
    return [value_type(dtype_of(x), shape)]


@low.define("loop.transpose", LoopOp, pure=True)
def transpose(op: LowOp, x: _Matrix) -> Types:
    """Exchanges the two dimensions of a tile."""
    return [value_type(dtype_of(x), shape_of(x)[::-1])]


@low.define("loop.dot", LoopOp, pure=True)
def dot(op: LowOp, a: _Matrix, b: _Matrix, total: _Matrix) -> Types:
    """`a @ b + total`, on tiles. Half precision is summed in f32."""
    (rows, depth), columns = shape_of(a), shape_of(b)[1]
    is_float = dtype_of(a).is_floating_point
    fits = is_float and b.type == value_type(dtype_of(a), (depth, columns))
    require(fits, f"cannot multiply {a.type} by {b.type}")
    product = value_type(torch.promote_types(dtype_of(a), torch.float32), (rows, columns))
    require(total.type == product, f"cannot add {product} to {total.type}")
    return [product]


@cache
def _result_dtype(name: str, dtypes: Sequence[torch.dtype]) -> torch.dtype:
    if name == "where" and dtypes[0] == torch.bool and dtypes[1] == dtypes[2]:
        return dtypes[1]  # Also for half precision, which `prim.cat` and `prim.pad` move.
    block = Block(arg_types=[tensor_type((), dtype, torch.device("cpu")) for dtype in dtypes])
    return OPERATORS[f"prim.{name}"].infer(*map(Value, block.args)).dtype


@cache
def pointwise(name: str) -> LowOperator:
    """`loop.<name>`, which computes what `prim.<name>` does for each element."""

    def unary(op: LowOp, x: _Number) -> Types:
        dtype = _result_dtype(name, tuple(map(dtype_of, op.operands)))
        return [value_type(dtype, common_shape(op.operands))]

    def binary(op: LowOp, a: _Number, b: _Number) -> Types:
        return unary(op, a)

    def ternary(op: LowOp, a: _Number, b: _Number, c: _Number) -> Types:
        return unary(op, a)

    rule = (unary, binary, ternary)[len(OPERATORS[f"prim.{name}"].parameters) - 1]
    return low.define(f"loop.{name}", LoopOp, pure=True)(rule)


LISTENERS.append(lambda added: pointwise(added.name.removeprefix("prim.")))
for _prim in list(OPERATORS.values()):
    if isinstance(_prim, prim.Pointwise):
        pointwise(_prim.name.removeprefix("prim."))
