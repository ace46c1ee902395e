"""Writing a module as text, with a short alias for each type and lines of a bounded length."""

import functools
import io
import itertools
import re
from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp, StringAttr, UnregisteredAttr
from xdsl.ir import Attribute, Operation
from xdsl.printer import Printer

from fulgurite.dialects.loop.types import ValueType
from fulgurite.dialects.text import versions
from fulgurite.ir import calls, foreign, sizes
from fulgurite.ir.literals import ENUM_NAMES, LiteralAttr
from fulgurite.ir.types import ScalarType, TensorType

_WIDTH = 100
# Tools such as FileCheck and grep read by the line, so an op is wrapped only beyond this.
_MAX_WIDTH = 240
_TOKEN = re.compile(
    r'"(?:[^"\\]++|\\.)*"|(?P<open>[\[({])|(?P<close>[\])}])|(?P<gap>, | (?=[:{].|-> ))'
)
_SPELLED = str.maketrans({"*": "", " ": "", "+": "p", "-": "m"})
_NEEDS_ESCAPE = re.compile(rb'[^ -~]|["\\]')
_UNBREAKABLE = "\0"
_HEADER = re.compile(r" *(func\.func @|\^)")


def format_module(
    module: Operation, *, locations: bool = False, generic: bool = False, wrap: bool = True
) -> str:
    """The text of a module. With `locations`, each op states its line of the model.

    With `generic`, ops take MLIR's generic form, which a tool can read without knowing them.
    Without `wrap`, long lines stay whole. A part of a module, such as a function, is written with
    full types and one op a line.
    """
    text = io.StringIO()
    if not isinstance(module, ModuleOp):
        Printer(text, print_debuginfo=locations, print_generic_format=generic).print_op(module)
        return text.getvalue() + "\n"
    module = _with_xdsls_calls(foreign.unwrapped(module)) if generic else foreign.unwrapped(module)
    printer, attributes = _AliasingPrinter(text, locations, generic), module.attributes
    module.attributes = {versions.ATTRIBUTE: StringAttr(versions.CURRENT), **attributes}
    try:
        printer.print_op(module)
    finally:
        module.attributes = attributes
    lines = [f"!{name} = {type}" for type, name in printer.aliases.items()]
    printed = text.getvalue().split("\n")
    lines += itertools.chain.from_iterable(map(_wrapped, printed)) if wrap else printed
    return "\n".join(lines).replace(_UNBREAKABLE, " ") + "\n"


def _with_xdsls_calls(module: ModuleOp) -> ModuleOp:
    module = module.clone()
    for op in [op for op in module.walk() if isinstance(op, calls.call.op_class)]:
        foreign.swap(op, calls.to_xdsl(op))
    return module


class _AliasingPrinter(Printer):
    def __init__(self, text: io.StringIO, locations: bool, generic: bool) -> None:
        super().__init__(text, print_debuginfo=locations, print_generic_format=generic)
        self.aliases: dict[Attribute, str] = {}
        self._text = text

    def print_string(self, text: str, *, indent: int | None = None) -> None:
        """Only xDSL's diagnostics need the column counted."""
        if "\n" in text:
            super().print_string(text, indent=indent)
        else:
            self._text.write(text)

    def print_bytes_literal(self, bytestring: bytes) -> None:
        """xDSL writes it a byte at a time."""
        if _NEEDS_ESCAPE.search(bytestring):
            super().print_bytes_literal(bytestring)
        else:
            self._text.write(f'"{bytestring.decode()}"')

    def print_attribute(self, attribute: Attribute) -> None:
        if isinstance(attribute, (TensorType, ScalarType)):
            if (name := self.aliases.get(attribute)) is None:
                taken = set(self.aliases.values())
                name = next(x for x in _names_for(attribute) if x not in taken)
                self.aliases[attribute] = name
            self.print_string(f"!{name}")
        elif isinstance(attribute, (ValueType, LiteralAttr)):
            self.print_string(_text_of(attribute))
        elif isinstance(
            attribute, UnregisteredAttr
        ):  # It is its text, so that must not be wrapped.
            self.print_string(str(attribute).replace(" ", _UNBREAKABLE), indent=0)
        else:
            super().print_attribute(attribute)


_text_of = functools.lru_cache(maxsize=1 << 10)(str)


def _names_for(type: TensorType | ScalarType) -> Iterator[str]:
    """Such as `f32_s0x768_grad`. The device is named only where that tells two types apart."""
    dtype = ENUM_NAMES[type.dtype]
    if isinstance(type, ScalarType):
        yield f"{dtype}_{'static' if type.static else 'symbolic'}"
        return
    spelled = (sizes.format_size(size).translate(_SPELLED) for size in type.shape)
    extents = (re.sub(r"\W+", "_", size).strip("_")[:16] for size in spelled)
    name = "_".join((dtype, "x".join(extents) or "0d", *["grad"] * type.grad))
    yield from (name, f"{name}_{type.device.type}")
    yield from (f"{name}_{number}" for number in itertools.count(2))


def _wrapped(line: str) -> list[str]:
    indent = line[: len(line) - len(line.lstrip())]
    tokens = list(_tokens(line)) if _HEADER.match(line) else []
    end = next((token.start() for token, depth in tokens if token[0] == ")" and depth == 0), 0)
    if end <= _WIDTH:
        return _filled(line, indent) if len(line) > _MAX_WIDTH else [line]
    starts = (token.end() for token, depth in tokens if token[0] in ("(", ", ") and depth == 1)
    first, *arguments = _split(line[:end], [start for start in starts if start < end])
    rest = _filled(indent + line[end:], indent)
    return [first, *(f"{indent}  {argument.rstrip()}" for argument in arguments), *rest]


def _filled(line: str, indent: str) -> list[str]:
    first, *words = _words(line)
    lines = [first]
    for word in words:
        if len(lines[-1]) + len(word) > _WIDTH:
            lines.append(f"{indent}    ")
        lines[-1] += word
    return [line.rstrip() for line in lines]


def _words(text: str) -> list[str]:
    """Text that is too long falls apart at its outermost gaps, so short lists stay whole."""
    gaps = [(t.end(), depth) for t, depth in _tokens(text) if t["gap"] and t.end() < len(text)]
    if len(text) <= _WIDTH * 3 // 4 or not gaps:
        return [text]
    least = min(depth for _, depth in gaps)
    parts = _split(text, [end for end, depth in gaps if depth == least])
    return [word for part in parts for word in _words(part)]


def _tokens(text: str) -> Iterator[tuple[re.Match[str], int]]:
    """Each bracket and gap outside of strings, with the depth of brackets after it."""
    depth = 0
    for token in _TOKEN.finditer(text):
        depth += bool(token["open"]) - bool(token["close"])
        yield token, depth


def _split(text: str, positions: list[int]) -> list[str]:
    return [text[start:end] for start, end in itertools.pairwise([0, *positions, len(text)])]
