"""The one form that the ops of all three dialects take, and its text.

    %y = torch.aten.sum.dim_IntList(%x, [0], keepdim = true) : !torch.tensor<[1], f32, "cpu">

An op is a call of an `Operator`. Constant arguments stand inline, and defaults are left out.
"""

import enum
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, cast

from xdsl.dialects.builtin import FusedLoc, ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from fulgurite.ir.binding import depend_on_names
from fulgurite.ir.errors import InvalidIR, Location, suggest
from fulgurite.ir.literals import (
    OPERAND,
    literal_key,
    parse_literal,
    print_literal,
)
from fulgurite.ir.nodes import Node, is_ssa, listed
from fulgurite.ir.origins import location_in, module_in, stack_in
from fulgurite.ir.paths import is_inside
from fulgurite.ir.tags import Tags
from fulgurite.ir.types import has_grad, is_static
from fulgurite.ir.value import Value

if TYPE_CHECKING:
    from fulgurite.ir.operator import Operator

REQUIRED: Any = object()
# From here on an op remembers its arguments, as an autograd node with all of a model's weights.
_MANY_OPERANDS = 32
_ATTRIBUTES = re.compile(r'\{\s*[\w."]+\s*[=,}]')


class Parameter(NamedTuple):
    name: str
    default: Any = REQUIRED
    # A number given for it becomes a scalar operand, instead of standing inline.
    takes_scalar: bool = False


class Effect(enum.IntEnum):
    """What an op does besides giving results, from the weakest to the strongest."""

    NONE = enum.auto()
    # Samples from a generator: never merged, dropped, repeated or reordered.
    RANDOM = enum.auto()
    # Seen from outside in some other way, and treated likewise.
    OBSERVABLE = enum.auto()


class Op(Node):
    """One use of an operator, such as `aten("mm")`, which is `op.operator`. An xDSL `Operation`."""

    operator: ClassVar["Operator"]

    @property
    def literals(self) -> tuple[Any, ...]:
        """One entry a parameter, with `OPERAND` wherever an operand goes."""
        return self.properties["args"].data.value  # pyright: ignore[reportAttributeAccessIssue]

    def substitute(self, convert: Callable[[SSAValue], Any]) -> list[Any]:
        """The arguments, with each operand replaced by `convert(operand)`."""
        return fill(self.literals, map(convert, self.operands))

    @property
    def arguments(self) -> list[Any]:
        """The arguments as rules take them: `Value`s, and numbers for static scalars."""
        if len(operands := self.operands) < _MANY_OPERANDS:
            return self.substitute(argument_for)
        literals, known = self.properties["args"], vars(self).get("_arguments")
        if known is None or known[0] is not operands or known[1] is not literals:
            known = operands, literals, self.substitute(argument_for)
            if not any(map(is_static, self.operand_types)):  # A pass may change a constant.
                self._arguments = known
        return list(known[2])

    def argument(self, name: str) -> Any:
        """The argument for the parameter of that name."""
        return self.arguments[self.operator.positions[name]]

    @property
    def effect(self) -> Effect:
        return self.operator.effect_of(self)

    @property
    def values(self) -> tuple[Value, ...]:
        """The results."""
        return tuple(map(Value, self.results))

    @property
    def module(self) -> str:
        """The path of the `nn.Module` that it came from, such as `layers.0.fc`, or empty."""
        require_one_caller(self)
        depend_on_names()
        return module_in(self.location)

    def is_in(self, path: str) -> bool:
        """Whether it came from the `nn.Module` of this path, or from one inside of that.

        `*` stands for any text, as in `*.mlp`.
        """
        return not path or is_inside(self.module, path)

    @property
    def stack(self) -> Sequence[Location]:
        """The calls that it came from, outermost first. Each has a `file`, `line` and `code`."""
        return stack_in(self.location)

    @property
    def tags(self) -> Tags:
        """A dict of your own. The ops that replace this one, or differentiate it, get a copy."""
        return Tags(self)

    @property
    def has_identity(self) -> bool:
        """Whether merging it with an equal op would show, as shared memory or a shared history."""
        return self.operator.has_identity or any(has_grad(y.type) for y in self.results)

    def verify_(self) -> None:
        """Called by xDSL's `module.verify()`."""
        from fulgurite.ir.op_verifier import OpVerifier  # It imports this module.

        module = self.get_toplevel_object()
        try:
            OpVerifier(module if isinstance(module, ModuleOp) else ModuleOp([])).run_on(self)
        except InvalidIR as error:
            raise VerifyException(error.message) from error

    def print(self, printer: Printer) -> None:
        operands = iter(self.operands)

        def print_argument(argument: tuple[str | None, Any]) -> None:
            name, literal = argument
            if name is not None:
                printer.print_string(f"{name} = ")
            print_literal(printer, literal, lambda: printer.print_ssa_value(next(operands)))

        with printer.in_parens():
            printer.print_list(self._written_arguments(), print_argument)
        printer.print_op_attributes(self.attributes)
        self._print_types_and_regions(printer)

    def _print_types_and_regions(self, printer: Printer) -> None:
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.result_types, printer.print_attribute)
        for region in self.regions:
            printer.print_string(" ")
            printer.print_region(region)

    def _written_arguments(self) -> Iterator[tuple[str | None, Any]]:
        if self.operator.variadic:
            yield from ((None, literal) for literal in self.literals[0])
            return
        named = False
        for (name, default, _), literal in zip(
            self.operator.parameters, self.literals, strict=True
        ):
            named = named or default is not REQUIRED
            if default is REQUIRED or literal_key(default) != literal_key(literal):
                yield name if named else None, literal

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        positional: list[Any] = []
        named: dict[str, Any] = {}

        def parse_argument() -> None:
            name = _parse_argument_name(parser, cls.operator)
            if name in named or (name is None and named):
                parser.raise_error("an argument is repeated, or lacks a name after a named one")
            operands: list[SSAValue] = []
            literal = parse_literal(parser, lambda: parse_operand(parser, operands))
            (argument,) = fill([literal], map(Value, operands))
            if name is None:
                positional.append(argument)
            else:
                named[name] = argument

        parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_argument)
        # Without results, a region can follow at once, and it too starts with a brace.
        has_attributes = _ATTRIBUTES.match(parser.lexer.input.content, parser.pos)
        attributes = (
            parser.parse_optional_attr_dict() if has_attributes or not cls.operator.regions else {}
        )
        types: Sequence[Attribute] = ()
        if parser.parse_optional_punctuation(":"):
            types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        try:
            op = cls.operator.create(cls.operator.bind(positional, named), types)
        except InvalidIR as error:
            parser.raise_error(str(error), start)
        op.attributes.update(attributes)
        for _ in range(cls.operator.regions):
            op.add_region(parser.parse_region())
        return cast(Self, op)


def effect_of(op: Operation) -> Effect:
    """The effect of any op that can stand in a function."""
    if isinstance(op, Op):
        return op.effect
    return Effect.NONE if isinstance(op, ReturnOp) else Effect.OBSERVABLE


def is_foreign(op: Operation) -> bool:
    """Whether an op in a function is of another xDSL dialect. Nothing is known about it."""
    return not isinstance(op, Op) and not isinstance(op, ReturnOp)


def effect_of_region(region: Region) -> Effect:
    ops = (op for block in region.blocks for op in listed(block))
    return max(map(effect_of, ops), default=Effect.NONE)


def argument_for(operand: SSAValue) -> Any:
    if is_static(operand.type) and isinstance(owner := operand.owner, Op):
        return owner.literals[0]
    return Value(operand)


def producer(value: object) -> Op | None:
    """The op that defines a `Value` or an SSA value."""
    ssa = value.ssa if isinstance(value, Value) else value
    return ssa.owner if is_ssa(ssa) and isinstance(ssa.owner, Op) else None


def module_of(op: Operation) -> ModuleOp:
    module = op.get_toplevel_object()
    assert isinstance(module, ModuleOp), "the op is in no module"
    return module


def location_of(op: Operation) -> Location | None:
    """Where in the user's code or text an op came from."""
    return location_in(op.location)


def require_one_caller(op: Operation | None) -> None:
    """Raise for an op in a function that equal layers share, which has no one module."""
    while op is not None and not isinstance(op, FuncOp):
        op = op.parent_op()
    if op is not None and isinstance(op.location, FusedLoc):
        raise InvalidIR(
            f"several layers share @{op.sym_name.data}, so its ops and weights have no one name; "
            "run 'inline' first",
            location_of(op),
        )


def source_line(op: Operation) -> str:
    """`file:line` of the user's code or text that an op came from."""
    return f"{place.file}:{place.line}" if (place := location_of(op)) else "<unknown>"


def fill(literals: Sequence[Any], operands: Iterator[Any]) -> list[Any]:
    """The literals, with the next operand in each place that is marked for one."""
    filled = []
    for item in literals:
        if item is OPERAND:
            item = next(operands)
        elif type(item) is tuple and item:
            item = tuple(fill(item, operands))
        filled.append(item)
    return filled


def _parse_argument_name(parser: Parser, operator: "Operator") -> str | None:
    start, name = parser.pos, parser.parse_optional_identifier()
    if name is not None and parser.parse_optional_punctuation("="):
        if name not in operator.positions:
            hint = suggest(name, operator.positions)
            parser.raise_error(f"{operator.name} has no argument '{name}'; {hint}", start)
        return name
    parser._resume_from(start)
    return None


def parse_operand(parser: Parser, found: list[SSAValue]) -> bool:
    operand = parser.parse_optional_unresolved_operand()
    if operand is None:
        return False
    values = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(values):
        name, known = f"%{operand.operand_name}", (f"%{known}" for known in parser.ssa_values)
        hint = suggest(name, known, "move its definition above this op")
        parser.raise_error(f"{name} is used before it is defined; {hint}", operand.span)
    found.append(values[operand.index])
    return True
