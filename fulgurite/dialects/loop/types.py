"""The types of the `loop` dialect."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch
from xdsl.ir import Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from fulgurite.dialects.prim.base import STORED
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.literals import ENUM_NAMES
from fulgurite.ir.nodes import Concrete
from fulgurite.ir.registry import register_attribute

_DTYPES = {ENUM_NAMES[dtype]: dtype for dtype in STORED}


class ValueSpec(NamedTuple):
    # None for `index`.
    dtype: torch.dtype | None
    shape: tuple[int, ...]


@register_attribute
@irdl_attr_definition
class ValueType(Data[ValueSpec], TypeAttribute, metaclass=Concrete):
    """`!loop.value<f32>` is a number in a register, and `!loop.value<f32, [4, 256]>` a tile.

    The dtype `index` is an integer that is wide enough for the kernel's addresses.
    """

    name = "loop.value"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> ValueSpec:
        with parser.in_angle_brackets():
            dtype, shape = _DTYPES.get(parser.parse_keyword_in({*_DTYPES, "index"})), []
            if parser.parse_optional_punctuation(","):
                shape = parser.parse_comma_separated_list(
                    parser.Delimiter.SQUARE, lambda: parser.parse_integer(allow_boolean=False)
                )
            if not all(map(is_side, shape)):
                parser.raise_error("the sides of a tile are powers of two, up to 2**20")
        return ValueSpec(dtype, tuple(shape))

    def print_parameter(self, printer: Printer) -> None:
        dtype, shape = self.data
        name = "index" if dtype is None else ENUM_NAMES[dtype]
        printer.print_string(f"<{name}, {list(shape)}>" if shape else f"<{name}>")


@register_attribute
@irdl_attr_definition
class BufferType(Data[torch.dtype], TypeAttribute, metaclass=Concrete):
    """`!loop.buffer<f32>`: flat memory."""

    name = "loop.buffer"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> torch.dtype:
        with parser.in_angle_brackets():
            return _DTYPES[parser.parse_keyword_in(_DTYPES)]

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{ENUM_NAMES[self.data]}>")


def is_side(side: object) -> bool:
    return type(side) is int and 0 < side <= 1 << 20 and side.bit_count() == 1


@cache
def value_type(dtype: torch.dtype | None, shape: tuple[int, ...] = ()) -> ValueType:
    return ValueType(ValueSpec(dtype, shape))


@cache
def buffer_type(dtype: torch.dtype) -> BufferType:
    return BufferType(dtype)


INDEX = value_type(None)


def dtype_of(value: SSAValue) -> torch.dtype:
    """Of a buffer, or of a value that is no index."""
    data = value.type.data  # pyright: ignore[reportAttributeAccessIssue]
    return data.dtype if isinstance(data, ValueSpec) else data  # pyright: ignore[reportReturnType]


def shape_of(value: SSAValue) -> tuple[int, ...]:
    return value.type.data.shape if isinstance(value.type, ValueType) else ()


def common_shape(values: Iterable[SSAValue]) -> tuple[int, ...]:
    """A number, and a side of 1, stretch to fit any tile."""
    shapes = {shape for value in values if (shape := shape_of(value))}
    if len(shapes) < 2:
        return next(iter(shapes), ())
    common = tuple(map(max, *shapes))
    for shape in shapes:
        if len(shape) != len(common) or any(
            side not in (1, wanted) for side, wanted in zip(shape, common, strict=True)
        ):
            raise InvalidIR(f"cannot combine tiles of {' and '.join(map(str, sorted(shapes)))}")
    return common
