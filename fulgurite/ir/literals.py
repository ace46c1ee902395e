"""The constant arguments of ops, and their text.

literal ::= size | `none` | `true` | `false` | string | dtype | memory-format | `strided`
          | `device` `(` string `)` | `complex` `(` float `,` float `)` | `@` name
          | `[` literal, ... `]`
size    ::= number | symbol | function `(` size, ... `)` | size (`+` | `-` | `*`) size
"""

import itertools
import math
import re
from collections.abc import Callable
from typing import Any

import attrs
import torch
from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from fulgurite.ir import sizes
from fulgurite.ir.nodes import Concrete
from fulgurite.ir.registry import register_attribute
from fulgurite.ir.sizes import Size

_LONGEST_CHAIN = 256
_PLAIN = re.compile(r"[A-Za-z0-9+/=]*")
_SHORT_DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i64": torch.int64,
    "i32": torch.int32,
    "i16": torch.int16,
    "i8": torch.int8,
    "u8": torch.uint8,
    "bool": torch.bool,
}
DTYPES: dict[str, torch.dtype] = _SHORT_DTYPES | {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and dtype not in _SHORT_DTYPES.values()
}
_ENUMS: dict[str, Any] = DTYPES | {
    name: getattr(torch, name)
    for name in (
        "strided",
        "contiguous_format",
        "preserve_format",
        "channels_last",
        "channels_last_3d",
    )
}
ENUM_NAMES = {value: name for name, value in _ENUMS.items()}
_KEYWORDS = _ENUMS | {"none": None, "true": True, "false": False}


@attrs.frozen
class FunctionRef:
    """The name of a function in the same module."""

    name: str


class OperandSlot:
    """Stands where the op's next operand goes. There is only one."""

    def __reduce__(self) -> str:
        return "OPERAND"

    def __repr__(self) -> str:
        return "OperandSlot()"


OPERAND = OperandSlot()
_OWN_KEYS = {int, str, type(None), OperandSlot}
_KINDS = (int, float, complex, str, torch.dtype, torch.device, torch.memory_format, FunctionRef)


def is_literal(value: object) -> bool:
    if isinstance(value, torch.layout):
        return value is torch.strided
    return value is None or isinstance(value, _KINDS) or sizes.is_symbolic(value)


def literal_key(value: Any) -> Any:
    """A key that tells apart what `==` merges: 0.0 and -0.0; 1, 1.0 and True."""
    kind = type(value)
    if kind is tuple or kind is list:
        return (
            tuple(value) if _OWN_KEYS.issuperset(map(type, value)) else (*map(literal_key, value),)
        )
    return (kind, repr(value)) if kind is float or kind is bool or kind is complex else value


@attrs.define(eq=False, on_setattr=attrs.setters.NO_OP)
class Literal:
    value: Any
    _key: Any = attrs.field(default=None, init=False, repr=False)

    @property
    def key(self) -> Any:
        if self._key is None:
            self._key = literal_key(self.value)
        return self._key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


@register_attribute
@irdl_attr_definition
class LiteralAttr(Data[Literal], metaclass=Concrete):
    """`#torch.literal<[s0, 1]>`"""

    name = "torch.literal"

    @staticmethod
    def of(value: Any) -> "LiteralAttr":
        return LiteralAttr.new(Literal(value))

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Literal:
        with parser.in_angle_brackets():
            return Literal(parse_literal(parser, lambda: _parse_slot(parser)))

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_literal(printer, self.data.value, lambda: printer.print_string("?"))


def _parse_slot(parser: AttrParser) -> bool:
    return parser.parse_optional_punctuation("?") is not None


def print_literal(printer: Printer, value: Any, print_operand: Callable[[], object]) -> None:
    match value:
        case OperandSlot():
            print_operand()
        case tuple():
            with printer.in_square_brackets():
                printer.print_list(value, lambda item: print_literal(printer, item, print_operand))
        case None | bool():
            printer.print_string(str(value).lower())
        case str() if _PLAIN.fullmatch(value):  # xDSL prints byte by byte, and a constant has many.
            printer.print_string(f'"{value}"')
        case str():
            printer.print_string_literal(value)
        case FunctionRef(name):
            printer.print_symbol_name(name)
        case complex():
            parts = ", ".join(map(sizes.format_float, (value.real, value.imag)))
            printer.print_string(f"complex({parts})")
        case torch.device():
            printer.print_string(f'device("{value}")')
        case torch.dtype() | torch.layout() | torch.memory_format():
            printer.print_string(ENUM_NAMES[value])
        case _:
            printer.print_string(sizes.format_size(value))


def parse_literal(parser: AttrParser, parse_operand: Callable[[], bool]) -> Any:
    if parse_operand():
        return OPERAND
    items = parser.parse_optional_comma_separated_list(
        parser.Delimiter.SQUARE, lambda: parse_literal(parser, parse_operand)
    )
    if items is not None:
        return tuple(items)
    if (text := parser.parse_optional_str_literal()) is not None:
        return text
    if (name := parser.parse_optional_symbol_name()) is not None:
        return FunctionRef(name.data)
    if (keyword := parser.parse_optional_keyword_in(_KEYWORDS)) is not None:
        return _KEYWORDS[keyword]
    if parser.parse_optional_keyword("device"):
        with parser.in_parens():
            return parse_device(parser)
    if parser.parse_optional_keyword("complex"):
        start, parts = parser.pos, _parse_sizes_in_parens(parser)
        if len(parts) != 2 or any(map(sizes.is_symbolic, parts)):
            parser.raise_error("complex takes two numbers, as in complex(0.0, 1.0)", start)
        return complex(*parts)
    return parse_size(parser)


def parse_device(parser: AttrParser) -> torch.device:
    start, text = parser.pos, parser.parse_str_literal(' (a device, such as "cpu")')
    try:
        return torch.device(text)
    except RuntimeError:
        parser.raise_error(f'{text!r} is not a device; write "cpu" or "cuda:0"', start)


def parse_size(parser: AttrParser) -> Size:
    total = _parse_term(parser)
    for count in itertools.count():
        if parser.parse_optional_punctuation("+"):
            total = _bounded(parser, total + _parse_term(parser), count)
        elif parser.parse_optional_punctuation("-"):
            total = _bounded(parser, total - _parse_term(parser), count)
        else:
            break
    return sizes.normalize(total)


def _parse_term(parser: AttrParser) -> Size:
    term, count = _bounded(parser, _parse_factor(parser), 0), 0
    while parser.parse_optional_punctuation("*"):
        count += 1
        term = _bounded(parser, term * _parse_factor(parser), count)
    return term


def _bounded(parser: AttrParser, size: Size, steps: int) -> Size:
    if steps > _LONGEST_CHAIN:
        parser.raise_error(f"a sum or a product has at most {_LONGEST_CHAIN} parts")
    if isinstance(size, complex):
        parser.raise_error(f"a size is a real number, got {size}")
    if isinstance(size, int) and size.bit_length() > sizes.MAX_BITS:
        parser.raise_error(f"a number has at most {sizes.MAX_BITS} bits")
    return size


def _parse_factor(parser: AttrParser) -> Size:
    if parser.parse_optional_punctuation("-"):
        return -_parse_factor(parser)
    if (number := parser.parse_optional_number()) is not None:
        return number
    if parser.parse_optional_punctuation("("):
        inner = parse_size(parser)
        parser.parse_punctuation(")")
        return inner
    start, name = parser.pos, parser.parse_optional_identifier()
    if name in ("inf", "nan"):
        return getattr(math, name)
    if name in sizes.FUNCTIONS:
        args = _parse_sizes_in_parens(parser)
        try:
            # Calling it on numbers checks the count of arguments.
            sizes.FUNCTIONS[name](*(1 for _ in args))
            return sizes.call(name, *args)
        except (TypeError, ArithmeticError, ValueError) as error:
            parser.raise_error(f"cannot evaluate {name}: {error}", start)
    if name is None or not sizes.SYMBOL_NAME.fullmatch(name):
        parser.raise_error("expected a number or a symbol, such as 768 or s0", start)
    return sizes.symbol(name)


def _parse_sizes_in_parens(parser: AttrParser) -> list[Size]:
    return parser.parse_comma_separated_list(parser.Delimiter.PAREN, lambda: parse_size(parser))
