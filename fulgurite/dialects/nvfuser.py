"""The `nvfuser` dialect: one op for each call that builds a `FusionDefinition`. It is unstable."""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeAlias

import torch
from xdsl.ir import Attribute, Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from fulgurite.dialects import fusion, low
from fulgurite.dialects.low import Extent, Kind, LowOp, LowOperator
from fulgurite.dialects.prim.elementwise import LISTENERS, Pointwise
from fulgurite.ir import sizes
from fulgurite.ir.errors import require
from fulgurite.ir.literals import ENUM_NAMES
from fulgurite.ir.op_verifier import require_types
from fulgurite.ir.registry import register_attribute
from fulgurite.ir.types import ScalarType, TensorType
from fulgurite.ir.value import Value

# The members of `DataType` that a tensor in memory can have.
DATA_TYPES = {
    torch.float64: "Double",
    torch.float32: "Float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.int64: "Int",
    torch.int32: "Int32",
    torch.bool: "Bool",
}
COMPUTED_TYPES = DATA_TYPES | {torch.uint64: "UInt64"}
_DTYPES = {ENUM_NAMES[dtype]: dtype for dtype in COMPUTED_TYPES}


class ValSpec(NamedTuple):
    dtype: torch.dtype
    # None for a scalar.
    rank: int | None


@register_attribute
@irdl_attr_definition
class ValType(Data[ValSpec], TypeAttribute):
    """`!nvfuser.val<f32, 2>` is a `TensorView` of rank 2, and `!nvfuser.val<f32>` a scalar."""

    name = "nvfuser.val"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> ValSpec:
        with parser.in_angle_brackets():
            dtype, has_rank = (
                parser.parse_keyword_in(_DTYPES),
                parser.parse_optional_punctuation(","),
            )
            rank = parser.parse_integer(False, False) if has_rank else None
        return ValSpec(_DTYPES[dtype], rank)

    def print_parameter(self, printer: Printer) -> None:
        rank = "" if self.data.rank is None else f", {self.data.rank}"
        printer.print_string(f"<{ENUM_NAMES[self.data.dtype]}{rank}>")


@cache
def val_type(dtype: torch.dtype, rank: int | None = None) -> ValType:
    return ValType(ValSpec(dtype, rank))


def _spec(value: SSAValue) -> Any:
    return value.type.data  # pyright: ignore[reportAttributeAccessIssue]


_VAL, _HOST = low.value_of(ValType), low.value_of(TensorType)
_TENSOR = Kind("a !nvfuser.val with a rank", lambda x: _VAL.fits(x) and _spec(x).rank is not None)
_SCALAR = Kind("a !nvfuser.val without a rank", lambda x: _VAL.fits(x) and _spec(x).rank is None)
_WHOLE = Kind("an integer of at least 0", lambda x: type(x) is int and 0 <= x < 1 << 63)
_GIVEN = Kind(
    "a number, a symbolic size or a !torch.scalar",
    lambda x: low.NUMBER.fits(x) or sizes.is_symbolic(x) or low.value_of(ScalarType).fits(x),
)

_Types: TypeAlias = Sequence[Attribute]
_Val: TypeAlias = Annotated[SSAValue, _VAL]
_Tensor: TypeAlias = Annotated[SSAValue, _TENSOR]
_Host: TypeAlias = Annotated[SSAValue, _HOST]
_Sizes: TypeAlias = Annotated[sizes.Shape, low.EXTENT.listed]
_Dim: TypeAlias = Annotated[int, _WHOLE]
_Dims: TypeAlias = Annotated[Sequence[int], _WHOLE.listed]
_Dtype: TypeAlias = Annotated[torch.dtype, Kind("a dtype of nvFuser", COMPUTED_TYPES.__contains__)]


@low.define("nvfuser.kernel", regions=1, isolated=True)
def kernel(op: LowOp) -> _Types:
    """What the host does: its block takes the kernel's operands and yields its results."""
    outer, last = low.implemented(op), op.body.last_op
    require_types("takes", outer.body.arg_types, op.body.arg_types)
    require(isinstance(last, fusion.yield_.op_class), "must end in fusion.yield")
    given = tuple(last.operands) if last else ()
    require_types("yields", [x.type for x in outer.results], [x.type for x in given])
    for value, strides in zip(given, outer.result_strides, strict=True):
        is_made = isinstance(value.owner, definition.op_class) and given.count(value) == 1
        require(
            is_made and strides_of(value) == strides, "yields new tensors, in the stated strides"
        )
    return ()


@low.define("nvfuser.definition", regions=1)
def definition(op: LowOp, strides: Annotated[Any, low.EXTENT.listed.listed]) -> _Types:
    """Executes the definition in its block. Each result has `strides`, and holds one output.

    Further outputs are dropped.
    """
    require(isinstance(op.parent_op(), kernel.op_class), "stands directly in an nvfuser.kernel")
    outputs = [x for x in op.body.ops if isinstance(x, add_output.op_class)]
    require(not op.body.args and len(outputs) >= len(op.results), "needs an output for each result")
    ranks = [len(x.shape) if x.is_tensor else None for x in op.values]
    require(ranks == list(map(len, strides)), "gives tensors, and needs the strides of each")
    for value, output in zip(op.values, outputs, strict=False):
        fits = output.operands and _spec(output.operands[0]).dtype == value.dtype
        require(fits and output.literals[1] is not None, f"needs an output that fits {value}")
    return op.result_types


def strides_of(value: Any) -> sizes.Shape:
    """Of a result of a definition."""
    return value.owner.literals[0][value.index]


@low.define("nvfuser.check_indices")
def check_indices(op: LowOp, indices: _Host, size: Extent) -> _Types:
    """Fails an assertion on the device unless each index is below `size` and not negative."""
    return ()


@low.define("nvfuser.define_tensor")
def define_tensor(
    op: LowOp, source: _Host, shape: _Sizes, strides: _Sizes, start: Extent, order: _Dims
) -> _Types:
    """An input, which the host makes by `as_strided`. `order` has the outermost dimension first."""
    require(len(shape) == len(strides), "needs a stride for each size")
    _check_order(order, len(shape))
    require(Value(source).dtype in DATA_TYPES, f"cannot take {source.type}")
    return [val_type(Value(source).dtype, len(shape))]


@low.define("nvfuser.define_scalar")
def define_scalar(op: LowOp, value: Annotated[Any, _GIVEN], dtype: _Dtype) -> _Types:
    """A constant if `value` is a number, and otherwise an input."""
    return [val_type(dtype)]


@low.define("nvfuser.set_allocation_domain")
def set_allocation_domain(op: LowOp, x: _Tensor, order: _Dims) -> _Types:
    """Makes `x` dense, with its dimensions in memory in `order`."""
    _check_order(order, _spec(x).rank)
    return ()


@low.define("nvfuser.add_output")
def add_output(
    op: LowOp,
    x: _Tensor,
    shape: Annotated[Any, low.EXTENT.listed.optional] = None,
    strides: _Sizes = (),
) -> _Types:
    """An output. `shape` and `strides` say where it lies in the definition's result."""
    require(shape is None or len(shape) == len(strides) == _spec(x).rank, "needs x's rank")
    return ()


@low.define("nvfuser.size", pure=True)
def size(op: LowOp, x: _Tensor, dim: _Dim) -> _Types:
    """`x.size(dim)`"""
    _check_dims([dim], x)
    return [val_type(torch.int64)]


def _check_order(order: Sequence[int], rank: int) -> None:
    require(sorted(order) == list(range(rank)), f"needs an order of {rank} dimensions")


def _check_dims(dims: Sequence[int], x: SSAValue) -> None:
    require(
        len(set(dims) & set(range(_spec(x).rank))) == len(dims), f"needs dimensions of {x.type}"
    )


def _same_rank(op: LowOp) -> int:
    ranks = {_spec(x).rank for x in op.operands} - {None}
    require(len(ranks) == 1, "needs tensors of one rank; use nvfuser.broadcast")
    return ranks.pop()


def _pointwise(op: LowOp) -> _Types:
    dtypes = [_spec(x).dtype for x in op.operands if _spec(x).rank is not None]
    is_test = op.name.removeprefix("nvfuser.") in _TESTS
    return [val_type(rank=_same_rank(op), dtype=torch.bool if is_test else dtypes[-1])]


def _unary(op: LowOp, x: _Val) -> _Types:
    return _pointwise(op)


def _binary(op: LowOp, a: _Val, b: _Val) -> _Types:
    return _pointwise(op)


def _where(op: LowOp, condition: _Tensor, a: _Val, b: _Val) -> _Types:
    return _pointwise(op)


def _cast(op: LowOp, x: _Tensor, dtype: _Dtype) -> _Types:
    return [val_type(dtype, _spec(x).rank)]


def _full(op: LowOp, shape: _Dims, value: Annotated[SSAValue, _SCALAR], dtype: _Dtype) -> _Types:
    return [val_type(dtype, len(shape))]


_LENGTH = Kind("an integer or a scalar", lambda x: _WHOLE.fits(x) or _SCALAR.fits(x))


def _iota(
    op: LowOp, length: Annotated[Any, _LENGTH], start: _Dim, step: _Dim, dtype: _Dtype
) -> _Types:
    return [val_type(dtype, 1)]


_FLAGS = Kind("true or false", lambda x: type(x) is bool).listed


def _broadcast(op: LowOp, x: _Tensor, is_new: Annotated[Sequence[bool], _FLAGS]) -> _Types:
    require(is_new.count(False) == _spec(x).rank, "needs a false for each dimension of x")
    return [val_type(_spec(x).dtype, len(is_new))]


def _reduction(op: LowOp, x: _Tensor, dims: _Dims) -> _Types:
    _check_dims(dims, x)
    return [val_type(_spec(x).dtype, _spec(x).rank - len(dims))]


def _welford(op: LowOp, x: _Tensor, dims: _Dims) -> _Types:
    (type,) = _reduction(op, x, dims)
    return [type, type, val_type(torch.int64, _spec(x).rank - len(dims))]


def _take_along_axis(op: LowOp, x: _Tensor, index: _Tensor, dim: _Dim) -> _Types:
    _check_dims([dim], x)
    return [val_type(_spec(x).dtype, _same_rank(op))]


_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "signbit")
# These have the same name and the same meaning as a `prim` op.
UNARY_PRIMS = (
    *("floor", "ceil", "trunc", "round", "sqrt", "rsqrt", "erf"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
)
BINARY_PRIMS = ("div", "pow", "atan2", *_TESTS[:-1])
_BINARY = (
    *("add", "sub", "mul", "fmod", "maximum", "minimum", "logical_and", "logical_or"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_right_shift"),
)
_RULES = {
    **dict.fromkeys((*UNARY_PRIMS, "neg", "abs", "signbit", "set"), _unary),
    **dict.fromkeys(("bitwise_not", "logical_not"), _unary),
    **dict.fromkeys((*BINARY_PRIMS, *_BINARY), _binary),
    **dict.fromkeys(("sum", "max", "min", "squeeze"), _reduction),
    **{"where": _where, "cast": _cast, "full": _full, "iota": _iota, "broadcast": _broadcast},
    **{"welford": _welford, "take_along_axis": _take_along_axis},
}
# `nvfuser.<name>` is a call of `fd.ops.<name>`, with the same arguments.
OPS: dict[str, LowOperator] = {
    name: low.define(f"nvfuser.{name}", pure=True)(rule) for name, rule in _RULES.items()
}


@LISTENERS.append
def _(added: Pointwise) -> None:
    if (name := (added.spellings or {}).get("nvfuser")) and name not in OPS:
        if not name.isidentifier() or len(added.parameters) > 2:
            raise ValueError("for nvfuser, name a function of fd.ops with one or two operands")
        rule = _unary if len(added.parameters) == 1 else _binary
        OPS[name] = low.define(f"nvfuser.{name}", pure=True)(rule)
