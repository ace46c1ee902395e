"""Branches and loops: the ops whose regions run any number of times.

A region is isolated, takes tensors, and ends in `torch.yield`. An argument with `grad` is one that
the region can be differentiated by, whether or not its operand has `grad`. As in eager, every float
result has `grad` if any operand has. Results share no memory with operands, or with each other.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, BlockArgument, Operation, OpResult, Region, SSAValue

from fulgurite.dialects.torch.control import require_yield, yield_
from fulgurite.ir import calls, functions
from fulgurite.ir.builder import shape_env
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.interfaces import may_fail
from fulgurite.ir.op import Effect, Op, Parameter, producer
from fulgurite.ir.op_verifier import format_types, type_mismatch, verifier
from fulgurite.ir.operator import Operator
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import TapeType, TensorType, has_grad, without_grad
from fulgurite.ir.value import Value, is_tensor

# `torch.cond`: runs its first region if `pred` is true, else its second. Both take `invariants`.
cond = Operator("torch.cond", (Parameter("pred"), Parameter("invariants")), None, regions=2)

# `torch.while_loop`: both regions take the carries and `invariants`. While the first yields true,
# the second yields the next carries. Each further value that it yields goes onto a tape.
while_loop = Operator(
    "torch.while_loop", (Parameter("carries"), Parameter("invariants")), None, regions=2
)

# `scan`, or without carries `map`: the region takes the carries, a row of each of `xs`, and
# `invariants`. It yields the next carries, and then a row of each further result. If `xs` are
# tapes, so are those results. With `reverse`, the last row comes first.
scan = Operator(
    "torch.scan",
    (*map(Parameter, ("carries", "xs", "invariants")), Parameter("reverse", False)),
    None,
    regions=1,
)

# `associative_scan` along the first dimension. The region takes an earlier row of each of `xs`,
# a later row of each, and `invariants`. It yields their combination. A result has `grad` only if
# its rows have.
associative_scan = Operator(
    "torch.associative_scan", (Parameter("xs"), Parameter("invariants")), None, regions=1
)

OPERATORS = cond, while_loop, scan, associative_scan


class Operands(NamedTuple):
    """In the order in which a region takes them."""

    carries: Sequence[Any]
    xs: Sequence[Any]
    invariants: Sequence[Any]

    def split(self, items: Iterable[Any]) -> "Operands":
        """Items that go with these operands one to one, such as a region's arguments."""
        remaining = iter(items)
        return Operands(*([next(remaining) for _ in group] for group in self))

    @property
    def flat(self) -> list[Any]:
        return [*self.carries, *self.xs, *self.invariants]


def is_flow(op: Operation | None) -> bool:
    return isinstance(op, Op) and op.operator in OPERATORS


def is_inside(op: Operation) -> bool:
    """Whether it is in a region of a branch or a loop."""
    return (owner := op.parent_op()) is not None and (is_flow(owner) or is_inside(owner))


def operands_of(op: Op) -> Operands:
    """As a region takes them, which for an associative scan is each of `xs` twice."""
    named = dict(zip(op.operator.positions, op.arguments, strict=True))
    groups = Operands(*(named.get(name, ()) for name in Operands._fields))
    return (
        groups._replace(xs=(*groups.xs, *groups.xs)) if op.operator is associative_scan else groups
    )


def bodies_of(op: Op) -> list[Block]:
    """The blocks that yield what the results are made of. A loop's condition is none of them."""
    return [region.block for region in op.regions[op.operator is while_loop :]]


def trip_count(op: Op) -> Size | None:
    """How often a `torch.scan` runs its region. None where only the data can tell."""
    xs = operands_of(op).xs
    return xs[0].shape[0] if xs and all(map(is_tensor, xs)) else None


def holds_random_ops(op: Op) -> bool:
    """Its own effect does not tell, since a stronger one hides that."""
    return any(inner.effect is Effect.RANDOM for inner in calls.ops_in_regions(op))


def counted_type(value: SSAValue) -> Attribute:
    """What stands for its memory. A loop's tape counts as one row, as the loop does as one trip."""
    if not (isinstance(value.type, TapeType) and is_flow(op := producer(value))):
        return value.type
    assert op is not None and isinstance(value, OpResult)
    return functions.terminator(bodies_of(op)[0]).operand_types[value.index]


def invariant_for(arg: BlockArgument) -> SSAValue | None:
    """The operand that an argument of a region is every time."""
    op = arg.block.parent_op()
    assert isinstance(op, Op)
    operands = operands_of(op)
    is_invariant = arg.index >= len(operands.carries) + len(operands.xs)
    return operands.flat[arg.index].ssa if is_invariant else None


def calls_in_regions(module: ModuleOp) -> dict[FuncOp, list[Op]]:
    """The calls of each function that has been made of a region."""
    ops = filter(is_flow, functions.bodies(module) if calls.has_repeated(module) else ())
    found = calls.calls_in(*(region.block for op in ops for region in op.regions))
    return calls.by_callee(filter(calls.is_repeated, found), module)


def end_block(block: Block, values: Iterable[SSAValue]) -> None:
    """Let it yield these, in place of what it has yielded or returned."""
    last, end = block.last_op, yield_.create([list(map(Value, values))], ())
    if last is not None and last.name in (yield_.name, "func.return"):
        block.erase_op(last)
    block.add_op(end)


def emit(operator: Operator, arguments: Sequence[Any], blocks: Sequence[Block]) -> Op:
    """An op whose regions are these blocks. Its result types follow from them."""
    op = operator.emit(arguments, ())
    for block in blocks:
        op.add_region(Region(block))
    update_results(op, 0)
    return op


def update_results(op: Op, kept: int) -> None:
    """Give it a result for each value that its regions yield. The first `kept` stay."""
    op.set_results(kept, _result_types(op, bodies_of(op)[0]))


def _result_types(op: Op, body: Block) -> list[Attribute]:
    operands, grad = operands_of(op), any(map(has_grad, op.operand_types))
    types = list(functions.terminator(body).operand_types)
    if op.operator is associative_scan:
        pairs = zip(op.argument("xs"), body.arg_types, strict=False)
        return [x.type.replace(grad=grad and has_grad(row)) for x, row in pairs]
    if op.operator is not cond:
        count, length = len(operands.carries), trip_count(op)
        types[count:] = (_stacked(type, length) for type in types[count:])
    return [type.replace(grad=grad) if isinstance(type, TensorType) else type for type in types]


def _stacked(row: Any, length: Size | None) -> Attribute:
    return TapeType() if length is None else row.replace(shape=(length, *row.shape))


def _require_types(subject: str, types: Iterable[Attribute], wanted: Iterable[Attribute]) -> None:
    sides = [[*map(without_grad, side)] for side in (types, wanted)]
    if difference := type_mismatch(sides[0], sides[1], shape_env()):
        raise InvalidIR(f"{subject} {difference}")


def _require_truth(subject: str, types: Sequence[Any]) -> None:
    fits = len(types) == 1 and isinstance(types[0], TensorType)
    if not fits or (types[0].shape, types[0].dtype) != ((), torch.bool):
        raise InvalidIR(f"{subject} {format_types(types)}, not one bool with no dimensions")


def _verify_operands(op: Op) -> None:
    for name, group in zip(Operands._fields, operands := operands_of(op), strict=True):
        kinds = (TensorType, TapeType) if name == "xs" and op.operator is scan else TensorType
        fits = isinstance(group, tuple) and all(isinstance(x, Value) for x in group)
        fits = fits and all(isinstance(x.ssa.type, kinds) for x in group)
        require(fits, f"{op.name} needs a list of tensors for its {name}")
    if op.operator is cond:
        _require_truth("torch.cond tests", op.operand_types[: isinstance(op.arguments[0], Value)])
    elif op.operator is not while_loop:
        require(operands.xs, f"{op.name} needs at least one of xs")
        tensors = list(filter(is_tensor, operands.xs))
        require(len(tensors) in (0, len(operands.xs)), f"{op.name} takes tensors or tapes for xs")
        require(all(x.ndim for x in tensors), f"{op.name} needs xs that have a first dimension")
        for x in tensors:
            is_alike = shape_env().equal(x.shape[0], tensors[0].shape[0])
            require(is_alike and x.shape[0] != 0, f"{op.name} needs xs of one length, at least 1")


def _verify(op: Op, module: ModuleOp) -> None:
    _verify_operands(op)
    operands, owner = operands_of(op), f"a region of {op.name}"
    for region in op.regions:
        require_yield(op, block := region.block)
        types = (*block.arg_types, *functions.terminator(block).operand_types)
        are_tensors = all(isinstance(type, TensorType) for type in types)
        require(are_tensors, f"{owner} takes and yields only tensors")
        count = len(operands.flat)
        require(len(block.args) == count, f"{owner} takes {len(block.args)} values, not {count}")
        rows = [
            x.type.replace(shape=x.shape[1:]) if x.is_tensor else arg.type
            for x, arg in zip(operands.xs, operands.split(block.args).xs, strict=True)
        ]
        carries, invariants = ([x.type for x in xs] for xs in operands[::2])
        _require_types(f"{owner} takes", block.arg_types, [*carries, *rows, *invariants])
        for x, arg in zip(operands.flat, block.args, strict=True):
            require(has_grad(arg.type) or not x.grad, f"{owner} needs grad on {arg.type}")
    if op.operator is while_loop:
        tested = functions.terminator(op.regions[0].block).operand_types
        _require_truth("the first region of torch.while_loop yields", tested)
    for block in bodies_of(op):
        yielded = functions.terminator(block).operand_types
        taken = block.arg_types[: len(operands.carries)]
        if op.operator is associative_scan:
            taken = block.arg_types[: len(operands.xs) // 2]
            _require_types(f"{owner} yields", yielded, taken)
        _require_types(f"{owner} carries on", yielded[: len(taken)], taken)
        if any(x.grad for x in operands.flat):
            pairs = zip(yielded, taken, strict=False)
            keeps_grad = all(has_grad(old) or not has_grad(new) for new, old in pairs)
            require(keeps_grad, f"{owner} needs grad on each carry that it yields with grad")
        if difference := type_mismatch(_result_types(op, block), op.result_types, shape_env()):
            raise InvalidIR(f"{op.name} gives {difference}")


for _operator in OPERATORS:
    verifier(_operator)(_verify)


@may_fail.of(*OPERATORS)
def _(op: Op) -> bool:
    return any(map(may_fail, calls.ops_in_regions(op)))
