"""`func.call`, in MLIR's syntax. It is an `Op`, so a pass can treat it like any other."""

from typing import Self, cast

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.parser import Parser
from xdsl.printer import Printer

from fulgurite.ir import functions
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.literals import FunctionRef
from fulgurite.ir.op import Effect, Op, Parameter, effect_of_region, module_of
from fulgurite.ir.operator import Operator
from fulgurite.ir.value import Value


class _CallSyntax(Op):
    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.literals[0].name)
        printer.print_operands(self.operands)
        printer.print_op_attributes(self.attributes)
        printer.print_string(" : ")
        printer.print_function_type(self.operand_types, self.result_types)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start, callee = parser.pos, FunctionRef(parser.parse_symbol_name().data)
        names = parser.parse_op_args_list()
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        type = parser.parse_function_type()
        operands = parser.resolve_operands(names, type.inputs.data, start)
        op = call.create([callee, list(map(Value, operands))], type.outputs.data)
        op.attributes.update(attributes)
        return cast(Self, op)


@attrs.frozen(eq=False, slots=False, repr=False)
class _Call(Operator):
    def effect_of(self, op: Op) -> Effect:
        is_placed = isinstance(op.get_toplevel_object(), ModuleOp)
        return effect_of_region(callee(op).body) if is_placed else self.effect


# Runs a function of the module. Gradients flow through it as through the function's own ops.
call = _Call(
    "func.call",
    (Parameter("callee"), Parameter("arguments")),
    None,
    effect=Effect.OBSERVABLE,
    syntax=_CallSyntax,
)


def callee(op: Op, module: ModuleOp | None = None) -> FuncOp:
    """The function that an op names in its first argument."""
    name = op.literals[0]
    if not isinstance(name, FunctionRef):
        raise InvalidIR(f"{op.name} needs a function, such as @forward, got {name!r}")
    return functions.lookup(module or module_of(op), name.name)


def reference_to(func: FuncOp) -> FunctionRef:
    return FunctionRef(func.sym_name.data)


def from_xdsl(op: CallOp) -> Op:
    """A detached copy of xDSL's own `func.call`."""
    name = FunctionRef(op.callee.string_value())
    return call.create([name, list(map(Value, op.operands))], op.result_types)


def to_xdsl(op: Op) -> CallOp:
    """xDSL's own `func.call`, whose generic form other tools read."""
    return CallOp(op.literals[0].name, op.operands, op.result_types)
