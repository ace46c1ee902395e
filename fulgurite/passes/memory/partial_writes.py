"""Part of `bufferize`: the ops that change a part of an argument do so in place."""

from collections.abc import Collection, Iterator, Sequence

from xdsl.dialects.builtin import UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue, Use

from fulgurite.analysis.aliasing import memory_of, memory_read_by
from fulgurite.dialects import mem
from fulgurite.dialects.torch import autograd, boundary, collectives
from fulgurite.dialects.torch.autograd import undetached
from fulgurite.dialects.torch.outlining import is_known_everywhere
from fulgurite.ir import functions
from fulgurite.ir.op import Op, module_of, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.passes.memory.copies import copy_before, is_result
from fulgurite.runtime import scatters

# These take an argument for its history, and not for its elements.
_LINKS = autograd.attach, autograd.history


def chain_to(value: SSAValue, names: Collection[str]) -> list[Op]:
    """The ops of these names that give a value, each by changing the result of the one before."""
    chain: list[Op] = []
    while (op := producer(value)) and op.name in names:
        chain.append(op)
        value = op.operands[0]
    return chain[::-1]


def write_parts_in_place(main: FuncOp) -> None:
    ops = boundary.computation(main)
    if any(y.grad for op in ops if op.operator not in _LINKS for y in op.values):
        return  # PyTorch's autograd may save what they read.
    for write in filter(boundary.is_plain_write, functions.body(main)):
        target, result = write.operands[0], producer(write.operands[1])
        if result is None or result.operator is not boundary.result:
            continue
        chain = chain_to(new := result.operands[0], scatters.IN_PLACE)
        is_own = boundary.result_written(new) is result
        if chain and is_own and undetached(chain[0].operands[0]) is target:
            _write_in_place(main, chain)


def _write_in_place(main: FuncOp, chain: Sequence[Op]) -> None:
    """What is read of the old contents after a write is copied before it, unless that is much."""
    places = {op: at for at, op in enumerate(main.body.block.ops)}
    size = ShapeEnv(module_of(main)).bytes_of
    stale = {op: list(_stale_reads(op, places)) for op in chain}
    values = {use.operation.operands[use.index]: op for op in chain for use in stale[op]}
    is_returned = any(functions.storage_root(y).owner in chain for y in functions.returned(main))
    if is_returned or 2 * sum(size(x.type) for x in values) > size(chain[0].results[0].type):
        return
    waits = (op for op in functions.body(main) if collectives.start_of(op))
    if any(_is_in_flight(wait, op, places) for wait in waits for op in chain):
        return
    if not all(_can_precede(x, op, places) for x, op in values.items()):
        return
    copies = {x: copy_before(_moved_before(x, op), op) for x, op in values.items()}
    for op, uses in stale.items():
        op.attributes[mem.IN_PLACE] = UnitAttr()
        for use in uses:
            use.operation.operands[use.index] = copies[use.operation.operands[use.index]]


def _stale_reads(write: Op, places: dict[Operation, int]) -> Iterator[Use]:
    """A `torch.result` reads its operand, of which it gets a copy."""
    old = memory_of(write.operands[0])
    for op, place in places.items():
        if place < places[write] or boundary.is_epilogue(op):
            continue
        if isinstance(op, Op) and op.operator.is_view:
            continue
        is_link = not isinstance(op, Op) or op.operator in _LINKS
        for index, x in enumerate(op.operands):
            is_exempt = (op is write and index == 0) or (is_link and not _is_computed(x))
            if not is_exempt and memory_of(x) is old and not is_result(x):
                yield Use(op, index)


def _is_in_flight(wait: Op, write: Op, places: dict[Operation, int]) -> bool:
    return places[wait] > places[write] and memory_of(write.operands[0]) in memory_read_by(wait)


def _is_computed(x: SSAValue) -> bool:
    op = producer(x)
    return op is not None and op.operator not in _LINKS and not boundary.is_epilogue(op)


def _can_precede(x: SSAValue, write: Op, places: dict[Operation, int]) -> bool:
    op = producer(x)
    if op is None or places.get(op, -1) < places[write] or is_known_everywhere(x):
        return True
    return op.operator.is_view and all(_can_precede(y, write, places) for y in op.operands)


def _moved_before(x: SSAValue, write: Op) -> SSAValue:
    op = producer(x)
    if op and op.parent and write.is_before_in_block(op):
        for operand in op.operands:
            _moved_before(operand, write)
        op.detach()
        write.parent.insert_op_before(op, write)  # pyright: ignore
    return x
