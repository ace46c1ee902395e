"""Inserts the copies that keep the caller's tensors as separate as eager's.

Passes treat tensors as values, so they may turn a copy into an alias or merge equal results.
"""

from collections.abc import Iterable

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from fulgurite.analysis.aliasing import is_in_an_argument, memory_of
from fulgurite.dialects import mem
from fulgurite.dialects.torch import autograd, boundary, constants
from fulgurite.ir import functions
from fulgurite.ir.layouts import Strides
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value


def copy_before(value: SSAValue, before: Operation, strides: Strides | None = None) -> SSAValue:
    assert before.parent is not None
    readers = (user for user in functions.users(value) if isinstance(user, Op))
    location = (producer(value) or next(readers, before)).location
    op = mem.copy.create([Value(value), strides], [value.type])
    op.location = location
    before.parent.insert_op_before(op, before)
    return op.results[0]


def _outlives_the_call(memory: SSAValue) -> bool:
    return producer(memory) is None or constants.is_constant(memory)


def _is_result(value: SSAValue) -> bool:
    op = producer(functions.storage_root(value))
    return op is not None and op.operator in (boundary.result, autograd.attach, boundary.write_back)


def _is_another_arguments(memory: SSAValue, result: Op) -> bool:
    """Whether it is written in place, and this is not the result that says so."""
    return is_in_an_argument(memory) and boundary.result_written(memory) is not result


def copy_shared_results(block: Block) -> None:
    """Give each `torch.result` memory that no argument, other result or saved value has."""
    saved = {memory_of(x) for x in functions.terminator(block).operands if not _is_result(x)}
    claimed: set[SSAValue] = set()
    for op in functions.ops_of(block):
        if op.operator is boundary.result:
            memory = memory_of(op.operands[0])
            is_saved = memory in saved and not op.argument("saved")
            is_part = Value(memory).numel != op.values[0].numel
            is_taken = memory in claimed or _is_another_arguments(memory, op)
            if _outlives_the_call(memory) or is_taken or is_saved or is_part:
                op.operands[0] = copy_before(op.operands[0], op, op.argument("strides"))
            claimed.add(memory_of(op.operands[0]))


def copy_unsaved_arguments(forward: FuncOp) -> None:
    """The caller may overwrite an argument that eager's backward would not hold."""
    unsaved, end = functions.unsaved_arguments(forward), functions.terminator(forward.body.block)
    for index, value in enumerate(end.operands):
        if memory_of(value) in unsaved:
            end.operands[index] = copy_before(value, end)


def shared_returns(block: Block, cotangents: int = 0) -> set[int]:
    """The positions at which a block returns memory that is not its to give away.

    Its last arguments are `cotangents`. Like eager's nodes, backward may hand one on, or return
    one tensor twice: the engine sees that, but not two views of one memory.
    """
    first_cotangent = len(block.args) - cotangents
    owners: dict[SSAValue, SSAValue] = {}
    shared: set[int] = set()
    for index, value in enumerate(functions.terminator(block).operands):
        memory = memory_of(value)
        is_cotangent = isinstance(memory, BlockArgument) and memory.index >= first_cotangent
        is_second = memory in owners and not (cotangents and owners[memory] is value)
        if is_second or (_outlives_the_call(memory) and not is_cotangent):
            shared.add(index)
        owners.setdefault(memory, value)
    return shared


def copy_returned(block: Block, positions: Iterable[int], before: Operation) -> None:
    end = functions.terminator(block)
    for position in sorted(positions):
        end.operands[position] = copy_before(end.operands[position], before)


def copy_overwritten_arguments(main: FuncOp) -> None:
    """Before `autodiff`, PyTorch's autograd may save an argument ahead of the write to it."""
    computed = boundary.computation(main)
    if any(op.operator is autograd.call for op in computed):
        return
    if any(value.grad for op in computed for value in op.values):
        for write in [op for op in functions.body(main) if op.operator is boundary.write_back]:
            argument = write.operands[0]
            uses = [use for use in argument.uses if use.operation in computed]
            copy = copy_before(argument, computed[0])
            for use in uses:
                use.operation.operands[use.index] = copy
