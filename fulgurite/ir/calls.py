"""`func.call`, in MLIR's syntax. It is an `Op`, so a pass can treat it like any other."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Self, cast

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer

from fulgurite.ir import functions
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.literals import OPERAND, FunctionRef, LiteralAttr
from fulgurite.ir.op import Effect, Op, Parameter, effect_of_region, module_of
from fulgurite.ir.operator import Operator
from fulgurite.ir.value import Value

# On a function that is compiled once, and that host code calls. Any other is inlined.
# Its location lists the places of its ops, and that of a call lists what stands there instead.
REPEATED = "torch.repeated"
# On a repeated function whose calls must stay apart, since together they would take more memory.
NO_INLINE = "torch.no_inline"
# On a call of a repeated function, and on the call of its backward: a number that the two share.
PAIR = "torch.pair"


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
        if not isinstance(module := op.get_toplevel_object(), ModuleOp):
            return self.effect
        func = callee(op, module)
        # A budget inlines layers. It has to be able to repeat the calls that it cannot inline.
        is_layer = REPEATED in func.attributes and NO_INLINE not in func.attributes
        return self.effect if is_layer else effect_of_region(func.body)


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


def returned_for(result: SSAValue) -> SSAValue:
    """What the callee returns for a result of an op that names a function."""
    assert isinstance(result, OpResult) and isinstance(result.op, Op)
    return functions.terminator(callee(result.op).body.block).operands[result.index]


def redirect(op: Op, func: FuncOp, operands: Sequence[SSAValue], kept: int) -> None:
    """Let a call run another function. Its first `kept` results stay the values that they are."""
    op.operands = list(operands)
    op.properties["args"] = LiteralAttr.of((reference_to(func), (OPERAND,) * len(operands)))
    op.set_results(kept, func.function_type.outputs.data)


def has_repeated(module: ModuleOp) -> bool:
    return any(REPEATED in func.attributes for func in functions.all_functions(module))


def is_repeated(op: Operation | Block) -> bool:
    """Whether it is a call of a repeated function."""
    return isinstance(op, call.op_class) and REPEATED in callee(op).attributes


def calls_in(*blocks: Block) -> list[Op]:
    return [op for block in blocks for op in functions.ops_of(block) if op.operator is call]


def by_callee(ops: Iterable[Op], module: ModuleOp | None = None) -> dict[FuncOp, list[Op]]:
    found: defaultdict[FuncOp, list[Op]] = defaultdict(list)
    for op in ops:
        found[callee(op, module)].append(op)
    return found


def repeated_calls(module: ModuleOp) -> dict[FuncOp, list[Op]]:
    """The calls of each repeated function that a pass should rewrite."""
    blocks = (func.body.block for func in functions.functions(module) if has_repeated(module))
    return by_callee(filter(is_repeated, calls_in(*blocks)), module)


def ops_run_by(func: FuncOp) -> list[Op]:
    """The ops of a function and of their regions, and those of each function that it calls."""
    return _ops_run_in(functions.blocks(func))


def ops_in_regions(op: Op) -> list[Op]:
    """Likewise for the regions of a branch or a loop."""
    return _ops_run_in([x for region in op.regions for x in functions.blocks_in(region.block)])


def _ops_run_in(blocks: Sequence[Block]) -> list[Op]:
    own = (op for block in blocks for op in functions.ops_of(block))
    return [*own, *(op for inner in by_callee(calls_in(*blocks)) for op in ops_run_by(inner))]


def from_xdsl(op: CallOp) -> Op:
    """A detached copy of xDSL's own `func.call`."""
    name = FunctionRef(op.callee.string_value())
    return call.create([name, list(map(Value, op.operands))], op.result_types)


def to_xdsl(op: Op) -> CallOp:
    """xDSL's own `func.call`, whose generic form other tools read."""
    return CallOp(op.literals[0].name, op.operands, op.result_types)
