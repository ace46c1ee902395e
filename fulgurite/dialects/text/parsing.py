"""Reading a module from text.

Text is not trusted: reading it is bounded, and it cannot name an op that reaches outside tensors.
"""

import re
from collections.abc import Sequence
from typing import Any, Self

from xdsl.context import Context
from xdsl.dialects.builtin import (
    Builtin,
    FileLineColLoc,
    IntAttr,
    ModuleOp,
    StringAttr,
    UnknownLoc,
    UnregisteredOp,
)
from xdsl.dialects.func import Func
from xdsl.ir import Attribute, Operation
from xdsl.irdl import IRDLOperation
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError, VerifyException

from fulgurite.dialects.fusion.outlining import outline_kernels
from fulgurite.dialects.text import versions
from fulgurite.dialects.torch import boundary
from fulgurite.dialects.torch.aten import Aten, find, full_name
from fulgurite.ir.errors import InvalidIR, Location, Unsupported, suggest
from fulgurite.ir.op import Op
from fulgurite.ir.op_verifier import MISFITS
from fulgurite.ir.registry import ATTRIBUTES, is_registered_type
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import OPERATORS
from fulgurite.ir.verifier import verify
from fulgurite.torch_internals import dispatcher

MAX_CHARACTERS, MAX_NESTING = 128 << 20, 64

# PyTorch's own namespaces that do more than compute: they reach files, other processes or memory.
# Functional collectives are open: they reach only a process group that the caller has set up.
_CLOSED_NAMESPACES = {
    *("c10d", "symm_mem", "fsdp", "debugprims", "debug_mode_ops", "profiler", "export", "streams"),
    *("inductor", "_inductor_test", "static_runtime", "prim", "_native", "_test"),
}
_CLOSED_OPS = ("from_file", "_print", "_backward", "_cufft_set_plan_cache_max_size")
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


class TorchContext(Context):
    """An xDSL context that knows every op in `torch.ops`."""

    def __init__(self) -> None:
        super().__init__()
        for dialect in (Builtin, Func):
            self.load_dialect(dialect)
        for attribute in ATTRIBUTES:
            self.load_attr_or_type(attribute)

    def clone(self) -> Self:
        return type(self)()

    def get_optional_op(
        self, name: str, *, dialect_stack: Sequence[str] = ()
    ) -> type[Operation] | None:
        is_retired = name == versions.RETIRED_FMA.name
        if (operator := versions.RETIRED_FMA if is_retired else find(name)) is not None:
            return operator.op_class
        return super().get_optional_op(name, dialect_stack=dialect_stack)


def _is_closed(name: str) -> bool:
    if not isinstance(operator := find(name), Aten):
        return False
    _, namespace, packet, _ = operator.name.split(".")
    return (
        not dispatcher.is_dispatched(operator.overload)
        or namespace in _CLOSED_NAMESPACES
        or (namespace == "aten" and packet in _CLOSED_OPS)
    )


def _suggest_op(name: str) -> str:
    short = name.removeprefix("torch.").removeprefix("aten.")
    if find(full_name(short)) and not _is_closed(full_name(short)):
        return f"did you mean {full_name(short)}?"
    known = [*OPERATORS, "func.func", "func.return", "builtin.module"]
    if "aten." in name:
        known = [f"torch.{overload}" for overload in dispatcher.operator_names()]
    return suggest(name, known, "to define an op of your own, use ir-opt --load FILE.py")


class _Parser(Parser):
    """Takes only the part of MLIR's syntax that modules are printed in."""

    def __init__(self, text: str, name: str, first_line: int) -> None:
        super().__init__(TorchContext(), text, name)
        self._text, self._name = text, StringAttr(name)
        self._line, self._counted = first_line, 0
        # The locations that the text states. Until it verifies, ops point into the text instead.
        self.stated: dict[Operation, Any] = {}

    def parse_operation(self) -> Operation:
        start = self.pos
        self._line += self._text.count("\n", self._counted, start)
        self._counted = start
        line, column = self._line, start - self._text.rfind("\n", 0, start)
        op = super().parse_operation()
        if isinstance(op, Op) and op.operator is boundary.alias:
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
        is_generic, prefix = self._text[start - 1 : start] == '"', name.partition(".")[0] + "."
        if is_generic and not any(n.startswith(prefix) for n in (*OPERATORS, "func.", "builtin.")):
            return UnregisteredOp.with_name(name)
        if not (op := self.ctx.get_optional_op(name, dialect_stack=("builtin", "func"))):
            self.raise_error(f"there is no op {name}; {_suggest_op(name[:200])}", max(start, 0))
        self._refuse_if_closed(name, start)
        return op

    def _refuse_if_closed(self, name: str, start: int) -> None:
        if _is_closed(name):
            self.raise_error(f"text cannot use {name}, which does more than compute tensors", start)

    def _parse_generic_operation(self, op_type: type[Operation]) -> Operation:
        op = super()._parse_generic_operation(op_type)
        if isinstance(op, IRDLOperation):
            op.get_irdl_definition().verify(op)
        return op

    def _parse_optional_builtin_parametrized_attr(self) -> Attribute | None:
        return None  # Such as `dense`, where a few characters can ask for any amount of memory.

    def _parse_alias_def(self) -> None:
        start = self.pos
        super()._parse_alias_def()
        value = next(reversed(self.attribute_aliases.values()))
        # Aliases that hold aliases could double in size with each line.
        if not is_registered_type(value) and not isinstance(value, FileLineColLoc):
            self.raise_error("an alias can stand only for a torch type or a location", start)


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


def parse_module(text: str, name: str = "<text>", *, first_line: int = 1) -> ModuleOp:
    """Parse and verify, or raise `InvalidIR`. `name` is the file that errors point to.

    `first_line` is the line of that file at which the text starts.
    What PyTorch's shape functions need of the sizes becomes an assumption of the module.
    """
    text, start = text.removeprefix("\ufeff"), Location(name, first_line, 1)
    _enforce_limits(text, start)
    version, parser = versions.version_of(text, start), None
    try:
        parser = _Parser(text, name, first_line)
        module = parser.parse_module()
    except ParseError as error:
        message = _CLEARER.get(error.msg, error.msg)
        raise InvalidIR(message, _place(text, start, error.span.start)) from None
    except (InvalidIR, Unsupported, VerifyException, AssertionError, *MISFITS) as error:
        # xDSL and sympy also refuse text through plain exceptions.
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
