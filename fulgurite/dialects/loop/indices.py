"""Indices, which stand inline in an op, and the syntax of the ops that have them.

index ::= (term `+`)* (term | size)
term  ::= atom [`*` (integer | symbol | `(` size `)`)]
atom  ::= value | (`div` | `rem`) `(` index `,` size `)`
"""

from collections.abc import Iterator
from typing import Any, Self, TypeAlias, cast

import torch
from xdsl.ir import Attribute, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer

from fulgurite.dialects import low
from fulgurite.dialects.loop.types import ValueType
from fulgurite.ir import sizes
from fulgurite.ir.errors import InvalidIR, suggest
from fulgurite.ir.literals import parse_literal, parse_size, print_literal
from fulgurite.ir.nodes import is_ssa
from fulgurite.ir.op import REQUIRED, parse_operand

# `(constant, (atom, factor), ...)`, where an atom is an SSA value or `("div" | "rem", index, by)`.
Affine: TypeAlias = tuple[Any, ...]
ZERO: Affine = (0,)


def of(value: SSAValue, plus: sizes.Size = 0) -> Affine:
    return plus, (value, 1)


def values_in(index: Affine) -> Iterator[SSAValue]:
    for atom, _ in index[1:]:
        yield from values_in(atom[1]) if type(atom) is tuple else (atom,)


def _is_index(index: Any) -> bool:
    is_sum = type(index) is tuple and len(index) > 0 and low.SIZE.fits(index[0])
    return is_sum and all(
        type(term) is tuple and len(term) == 2 and _is_atom(term[0]) and low.SIZE.fits(term[1])
        for term in index[1:]
    )


def _is_atom(atom: Any) -> bool:
    if is_ssa(atom):
        return isinstance(atom.type, ValueType) and atom.type.data.dtype in (None, torch.int64)
    is_call = type(atom) is tuple and len(atom) == 3 and atom[0] in ("div", "rem")
    return is_call and _is_index(atom[1]) and low.POSITIVE.fits(atom[2])


ONE = low.Kind("an index over values of index or i64, such as %i * 8 + 1", _is_index)
SEVERAL = ONE.listed


class LoopOp(low.LowOp):
    """Written like any other op, but for its indices."""

    def print(self, printer: Printer) -> None:
        operator = self.operator
        written = [
            row
            for row in zip(operator.parameters, operator.kinds, self.args, strict=True)
            if row[0].default is REQUIRED or row[0].default != row[2]
        ]

        def print_argument(row: Any) -> None:
            parameter, kind, argument = row
            if parameter.default is not REQUIRED:
                printer.print_string(f"{parameter.name} = ")
            _print(printer, argument, kind)

        with printer.in_parens():
            printer.print_list(written, print_argument)
        printer.print_op_attributes(self.attributes, print_keyword=True)
        self._print_types_and_regions(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operator, start = cls.operator, parser.pos
        given: dict[str, Any] = {}

        def parse_argument() -> None:
            position = len(given)
            if position < len(operator.kinds) and operator.parameters[position].default is REQUIRED:
                name = operator.parameters[position].name
            else:
                name = parser.parse_identifier()
                if name not in operator.positions or name in given:
                    hint = suggest(name, operator.positions.keys() - given.keys())
                    parser.raise_error(f"{operator.name} has no further '{name}'; {hint}", start)
                parser.parse_punctuation("=")
            given[name] = _parse(parser, operator.kinds[operator.positions[name]])

        parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_argument)
        attributes = parser.parse_optional_attr_dict_with_keyword()
        types: list[Attribute] = []
        if parser.parse_optional_punctuation(":"):
            types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        try:
            op = operator.build(types=types, **given)
        except InvalidIR as error:
            parser.raise_error(str(error), start)
        op.attributes.update(attributes.data if attributes else {})
        for _ in range(operator.regions):
            op.add_region(parser.parse_region())
        return cast(Self, op)


def _print(printer: Printer, argument: Any, kind: low.Kind | None) -> None:
    if kind is ONE and _is_index(argument):
        _print_index(printer, argument)
    elif isinstance(argument, SSAValue):
        printer.print_ssa_value(argument)
    elif type(argument) is tuple:
        with printer.in_square_brackets():
            inner = ONE if kind is SEVERAL else None
            printer.print_list(argument, lambda item: _print(printer, item, inner))
    else:
        print_literal(printer, argument, lambda: None)


def _print_index(printer: Printer, index: Affine) -> None:
    def print_term(term: Any) -> None:
        atom, factor = term
        if isinstance(atom, SSAValue):
            printer.print_ssa_value(atom)
        else:
            printer.print_string(f"{atom[0]}(")
            _print_index(printer, atom[1])
            printer.print_string(f", {sizes.format_size(atom[2])})")
        if factor != 1:
            text = sizes.format_size(factor)
            printer.print_string(f" * {text}" if text.isalnum() else f" * ({text})")

    constant, *terms = index
    printer.print_list(terms, print_term, " + ")
    if constant != 0 or not terms:
        printer.print_string(" + " * bool(terms) + sizes.format_size(constant))


def _parse(parser: Parser, kind: low.Kind | None) -> Any:
    if kind is ONE:
        return _parse_index(parser)
    items = parser.parse_optional_comma_separated_list(
        parser.Delimiter.SQUARE, lambda: _parse(parser, ONE if kind is SEVERAL else None)
    )
    if items is not None:
        return tuple(items)
    return _parse_value(parser) or parse_literal(parser, lambda: False)


def _parse_value(parser: Parser) -> SSAValue | None:
    found: list[SSAValue] = []
    return found[0] if parse_operand(parser, found) else None


def _parse_index(parser: Parser) -> Affine:
    terms: list[Any] = []
    while (atom := _parse_value(parser) or _parse_division(parser)) is not None:
        terms.append((atom, _parse_factor(parser) if parser.parse_optional_punctuation("*") else 1))
        if not parser.parse_optional_punctuation("+"):
            return 0, *terms
    return parse_size(parser), *terms


def _parse_division(parser: Parser) -> tuple[str, Affine, sizes.Size] | None:
    if (name := parser.parse_optional_keyword_in(("div", "rem"))) is None:
        return None
    with parser.in_parens():
        dividend = _parse_index(parser)
        parser.parse_punctuation(",")
        return name, dividend, parse_size(parser)


def _parse_factor(parser: Parser) -> sizes.Size:
    if (name := parser.parse_optional_identifier()) is not None:
        return sizes.symbol(name)
    if (number := parser.parse_optional_integer(allow_boolean=False)) is not None:
        return number
    with parser.in_parens():
        return parse_size(parser)
