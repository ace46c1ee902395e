"""Part of `bufferize`: the ops that change a part of an argument do so in place."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from xdsl.dialects.builtin import UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue, Use

from fulgurite.analysis.aliasing import memory_of
from fulgurite.dialects import mem
from fulgurite.dialects.torch import autograd, boundary, collectives
from fulgurite.dialects.torch.autograd import undetached
from fulgurite.dialects.torch.outlining import is_known_everywhere
from fulgurite.ir import functions
from fulgurite.ir.op import Op, module_of, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.passes.memory.copies import copy_before
from fulgurite.runtime import scatters

# These take an argument for its history, and not for its elements.
_LINKS = autograd.attach, autograd.history
# Where each op stood before any copy was made.
Places = Mapping[Operation, int]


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
    places: Places = {op: at for at, op in enumerate(main.body.block.ops)}
    returned = {functions.storage_root(y).owner for y in functions.returned(main)}
    for write in filter(boundary.is_plain_write, functions.body(main)):
        target, result = write.operands[0], producer(write.operands[1])
        if result is None or result.operator is not boundary.result:
            continue
        chain = chain_to(new := result.operands[0], scatters.IN_PLACE)
        is_own = boundary.result_written(new) is result and returned.isdisjoint(chain)
        if chain and is_own and undetached(chain[0].operands[0]) is target:
            _write_in_place(chain, places)


def _write_in_place(chain: Sequence[Op], places: Places) -> None:
    """What is read of the old contents after a write is copied before it, unless that is much."""
    size = ShapeEnv(module_of(chain[0])).bytes_of
    stale = {op: _stale_reads(op, places) for op in chain}
    values = {_operand(use): op for op in chain for use in stale[op]}
    if 2 * sum(size(x.type) for x in values) > size(chain[0].results[0].type):
        return
    in_flight = (places[use.operation] < places[op] for op in chain for use in stale[op])
    if any(in_flight) or not all(_can_precede(x, op, places) for x, op in values.items()):
        return
    copies = {x: copy_before(_moved_before(x, op), op) for x, op in values.items()}
    for op, uses in stale.items():
        op.attributes[mem.IN_PLACE] = UnitAttr()
        for use in uses:
            use.operation.operands[use.index] = copies[_operand(use)]


def _operand(use: Use) -> SSAValue:
    return use.operation.operands[use.index]


def _stale_reads(write: Op, places: Places) -> list[Use]:
    def is_late(use: Use) -> bool:
        if use.operation is write:
            return use.index > 0
        # A collective goes on reading until its wait.
        waits = collectives.waits_of(use.operation) if isinstance(use.operation, Op) else ()
        return any(places.get(op, -1) > places[write] for op in (use.operation, *waits))

    return list(filter(is_late, dict.fromkeys(_reads(memory_of(write.operands[0])))))


def _reads(x: SSAValue) -> Iterator[Use]:
    """Of `x` and of its views. A `torch.result` reads, since it gets a copy."""
    for use in x.uses:
        op = use.operation
        is_link = not isinstance(op, Op) or op.operator in _LINKS or boundary.is_epilogue(op)
        if is_link and producer(x) is None:
            continue
        if not (isinstance(op, Op) and op.operator.is_view) or is_link:
            yield use
        if isinstance(op, Op) and not is_link and op.operator is not boundary.result:
            for y in (y for y in op.results if memory_of(y) is memory_of(x)):
                yield from _reads(y)


def _can_precede(x: SSAValue, write: Op, places: Places) -> bool:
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
