"""Reading a module from text.

Text is not trusted: reading it is bounded, and it cannot name an op that reaches outside tensors.
"""

import math
import re
from collections.abc import Callable
from typing import Any

from xdsl.dialects import func, get_all_dialects
from xdsl.dialects.builtin import (
    AffineMapAttr,
    AffineSetAttr,
    FileLineColLoc,
    IntAttr,
    IntegerType,
    ModuleOp,
    StringAttr,
    SymbolRefAttr,
    UnknownLoc,
    UnregisteredOp,
)
from xdsl.ir import Operation, TypeAttribute
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError, VerifyException

from fulgurite.dialects.fusion.outlining import outline_kernels
from fulgurite.dialects.text import versions
from fulgurite.dialects.text.context import TorchContext, is_closed
from fulgurite.dialects.torch import boundary
from fulgurite.dialects.torch.aten import find, full_name
from fulgurite.ir import calls
from fulgurite.ir.errors import InvalidIR, Location, suggest
from fulgurite.ir.literals import OPERAND, FunctionRef, LiteralAttr
from fulgurite.ir.op import Op
from fulgurite.ir.registry import ATTRIBUTES, OURS
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import OPERATORS
from fulgurite.ir.verifier import verify
from fulgurite.torch_internals import dispatcher

MAX_CHARACTERS, MAX_NESTING = 128 << 20, 64
# To verify an op, xDSL counts the blocks of its region.
MAX_BLOCKS = 256

# An alias is written out at each use. A dense attribute may give one number for all its elements.
MAX_ALIAS_CHARACTERS, MAX_DENSE_ELEMENTS, MAX_INTEGER_BITS = 1 << 10, 1 << 20, 999
_SCANNED = re.compile(
    r'"(?:[^"\\\n\v\f]|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"|//.*|(?P<open>[\[({])|(?P<close>[\])}])'
    r'|(?P<quote>")|(?P<number>:\s*[su]?i[0-9]{4}|(?<![0-9])[0-9]{1000})'
)
_CLEARER = {"Could not parse entire input!": "expected builtin.module or func.func"}
# xDSL would take exponential time over the first, and run out of memory on the second.
_REFUSED = {
    "quote": "this string is not closed, or has a backslash that should be doubled",
    "number": "this number is too large",
}


_Refuse = Callable[[str], str | None]


def _suggest_op(name: str, context: TorchContext) -> str:
    if (prefix := name.partition(".")[0]) in get_all_dialects() and not context.knows_dialect_of(
        name
    ):
        return f"to use xDSL's {prefix} dialect, give it to fulgurite.register_dialect"
    short = name.removeprefix("torch.").removeprefix("aten.")
    if find(full_name(short)) and not is_closed(full_name(short)):
        return f"did you mean {full_name(short)}?"
    known = [*OPERATORS, *(op.name for op in context.loaded_ops)]
    if "aten." in name:
        known = [f"torch.{overload}" for overload in dispatcher.operator_names()]
    return suggest(name, known, "to define an op of your own, use ir-opt --load FILE.py")


class _Parser(Parser):
    """Takes MLIR's syntax, but for the parts by which short text could fill the memory."""

    ctx: TorchContext  # pyright: ignore[reportIncompatibleVariableOverride]

    def __init__(self, text: str, name: str, first_line: int, refuse: _Refuse | None) -> None:
        super().__init__(TorchContext(), text, name)
        self._refuse = refuse
        self._text, self._name = text, StringAttr(name)
        self._line, self._counted, self._dense_elements = first_line, 0, 0
        # The locations that the text states. Until it verifies, ops point into the text instead.
        self.stated: dict[Operation, Any] = {}

    def parse_operation(self) -> Operation:
        start = self.pos
        self._line += self._text.count("\n", self._counted, start)
        self._counted = start
        line, column = self._line, start - self._text.rfind("\n", 0, start)
        try:
            op = super().parse_operation()
        except VerifyException as error:  # The parser has moved on by now.
            self.raise_error(str(error), start)
        if any(len(region.blocks) > MAX_BLOCKS for region in op.regions):
            self.raise_error(f"a region has at most {MAX_BLOCKS} blocks", start)
        if isinstance(op, Op) and op.operator is boundary.alias:
            self._refuse_if_unwanted(f"torch.{op.literals[1]}", start)
            self._refuse_if_closed(f"torch.{op.literals[1]}", start)
        if not isinstance(op.location, UnknownLoc):
            self.stated[op] = op.location
        op.location = FileLineColLoc(self._name, IntAttr(line), IntAttr(column))
        return op

    def parse_optional_str_literal(self) -> str | None:
        """xDSL prints what is not ASCII as escaped UTF-8, and then takes that for bytes."""
        if (text := super().parse_optional_str_literal()) is not None:
            return text
        data = self.parse_optional_bytes_literal()
        return None if data is None else data.decode()

    def _get_op_by_name(self, name: str) -> type[Operation]:
        start = self._text.rfind(name, 0, self.pos)
        self._refuse_if_unwanted(name, start)
        is_generic = self._text[start - 1 : start] == '"'
        inside = [name for name in self._parser_state.dialect_stack[-1:] if name not in OURS]
        is_unknown = is_generic and "." in name and not self.ctx.knows_dialect_of(name)
        with self.ctx.unregistered(is_unknown):
            op = self.ctx.get_optional_op(name, dialect_stack=("builtin", "func", *inside))
        if op is None or (issubclass(op, UnregisteredOp) and not is_generic):
            hint = _suggest_op(name[:200], self.ctx)
            self.raise_error(f"there is no op {name}; {hint}", max(start, 0))
        self._refuse_if_closed(name, start)
        return op

    def _refuse_if_unwanted(self, name: str, start: int) -> None:
        if self._refuse and (why := self._refuse(name)):
            self.raise_error(why, max(start, 0))

    def _refuse_if_closed(self, name: str, start: int) -> None:
        if is_closed(name):
            self.raise_error(f"text cannot use {name}, which does more than compute tensors", start)

    def _parse_generic_operation(self, op_type: type[Operation]) -> Operation:
        op = super()._parse_generic_operation(op_type)
        if op_type is calls.call.op_class and "callee" in op.properties:
            if not isinstance(callee := op.properties.pop("callee"), SymbolRefAttr):
                self.raise_error(f"func.call needs a function, such as @forward, got {callee}")
            arguments = FunctionRef(callee.string_value()), (OPERAND,) * len(op.operands)
            op.properties["args"] = LiteralAttr.of(arguments)
        if isinstance(op, func.FuncOp | ModuleOp):
            op.get_irdl_definition().verify(op)
        return op

    def _parse_optional_integer_or_float_type(self) -> TypeAttribute | None:
        start, type = self.pos, super()._parse_optional_integer_or_float_type()
        if isinstance(type, IntegerType) and type.bitwidth > MAX_INTEGER_BITS:
            self.raise_error(_REFUSED["number"], start)
        return type

    def _parse_dense_literal_type(self) -> Any:
        return self._counted_as_dense(super()._parse_dense_literal_type())

    def parse_dense_int_or_fp_elements_attr(self, type: Any) -> Any:
        counted = type if type is None else self._counted_as_dense(type)
        return super().parse_dense_int_or_fp_elements_attr(counted)

    def _counted_as_dense(self, type: Any) -> Any:
        if len(type.get_shape()) > MAX_NESTING:
            self.raise_error(f"a dense attribute has at most {MAX_NESTING} dimensions")
        self._dense_elements += abs(math.prod(type.get_shape()))
        if self._dense_elements > (limit := MAX_DENSE_ELEMENTS + len(self._text)):
            self.raise_error(f"the dense attributes of this text can have {limit} elements in all")
        return type

    def _parse_builtin_dense_resource_attr(self) -> Any:
        self.raise_error("dense_resource refers to data outside the module; write dense<...>")

    def _parse_alias_def(self) -> None:
        start = self.pos
        super()._parse_alias_def()
        value = next(reversed(self.attribute_aliases.values()))
        # Aliases that hold aliases could double in size with each line.
        if not isinstance(value, TypeAttribute | FileLineColLoc | AffineMapAttr | AffineSetAttr):
            self.raise_error(
                "an alias can stand only for a type, a location or an affine map", start
            )
        if type(value) not in ATTRIBUTES and len(str(value)) > MAX_ALIAS_CHARACTERS:
            self.raise_error(
                f"an alias stands for at most {MAX_ALIAS_CHARACTERS} characters", start
            )


def _place(text: str, start: Location, position: int) -> Location:
    line = start.line + text.count("\n", 0, position)
    return Location(start.file, line, position - text.rfind("\n", 0, position))


def _enforce_limits(text: str, start: Location) -> None:
    if len(text) > MAX_CHARACTERS:
        raise InvalidIR(f"the text is over the limit of {MAX_CHARACTERS >> 20} MiB", start)
    depth = 0
    for match in _SCANNED.finditer(text):
        if match.lastgroup == "open":
            depth += 1
        elif match.lastgroup == "close":
            depth = max(depth - 1, 0)
        if depth > MAX_NESTING or match.lastgroup in _REFUSED:
            too_deep = f"brackets nest deeper than the limit of {MAX_NESTING}"
            message = _REFUSED.get(match.lastgroup or "", too_deep)
            raise InvalidIR(message, _place(text, start, match.start()))


def parse_module(
    text: str, name: str = "<text>", *, first_line: int = 1, refuse: _Refuse | None = None
) -> ModuleOp:
    """Parse and verify, or raise `InvalidIR`. `name` is the file that errors point to.

    `first_line` is the line of that file at which the text starts. `refuse` gets the name of each
    op before that is looked up, and may give a reason to raise.
    What PyTorch's shape functions need of the sizes becomes an assumption of the module.
    """
    text, start = text.removeprefix("\ufeff"), Location(name, first_line, 1)
    _enforce_limits(text, start)
    version, parser = versions.version_of(text, start), None
    try:
        parser = _Parser(text, name, first_line, refuse)
        module = parser.parse_module()
    except ParseError as error:
        message = _CLEARER.get(error.msg, error.msg)
        raise InvalidIR(message, _place(text, start, error.span.start)) from None
    except Exception as error:  # xDSL's dialects and sympy refuse text in every way.
        message = "the text nests too deeply" if isinstance(error, RecursionError) else str(error)
        place = _place(text, start, parser.pos if parser else 0)
        raise InvalidIR(message or "this cannot be parsed", place) from error
    try:
        for condition in verify(module, thorough=True):
            ShapeEnv(module).assume(condition)
        versions.upgrade(module, version)
    except InvalidIR as error:
        raise error.at(start) from error.__cause__
    for op, location in parser.stated.items():
        op.location = location
    # Before there were kernels, a lowered region named its target itself.
    outline_kernels(module)
    return module
