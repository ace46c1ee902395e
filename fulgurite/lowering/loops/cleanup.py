"""Removes `loop` ops that repeat earlier ones, and those that nothing needs."""

from collections.abc import Hashable

from xdsl.ir import Block, SSAValue

from fulgurite.dialects import loop, low
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.low import LowOp
from fulgurite.ir import functions
from fulgurite.ir.op import Effect
from fulgurite.lowering.loops.accesses import WRITES, accesses_to, buffers_of, find
from fulgurite.lowering.loops.emitter import Emitter

_EFFECTS = (*WRITES, loop.check, loop.barrier, loop.prefetch)


def merge_equal_ops(kernel: Kernel) -> None:
    merge_equal_ops_in(low.implementation(kernel, loop.kernel).body)


def merge_equal_ops_in(block: Block) -> None:
    _merge(block, {}, [])


def _merge(block: Block, computed: dict[Hashable, LowOp], accesses: list[LowOp]) -> None:
    """`accesses` are the loads and stores whose values their buffers still hold."""
    for op in low.ops_in(block):
        if op.regions or op.operator in WRITES:
            written = buffers_of(find(op, *WRITES))
            accesses = [access for access in accesses if access.operands[0] not in written]
        if op.operator is loop.spawn:
            _merge(op.body, {}, [])
        elif op.regions:
            _merge(op.body, dict(computed), list(accesses))
        elif op.operator is loop.store:
            accesses.append(op)
        elif op.operator is loop.load:
            if (value := _in_register(op, accesses)) is not None:
                functions.replace_op(op, [value])
            else:
                accesses.append(op)
        elif op.operator.effect is Effect.NONE or op.operator is loop.check:
            key = op.operator, tuple(op.operands), op.properties["args"], op.result_types
            if (earlier := computed.setdefault(key, op)) is not op:
                functions.replace_op(op, earlier.results)


def _in_register(load: LowOp, accesses: list[LowOp]) -> SSAValue | None:
    """What a load would read, if a register has it."""
    (buffer, index, mask), (result,) = load.args, load.results
    for earlier in (access for access in accesses if access.operands[0] is buffer):
        _, own_index, *stored, own_mask = earlier.args
        if own_index != index or not _conditions(own_mask) <= _conditions(mask):
            continue
        (value,) = stored or earlier.results
        if value.type == result.type:
            return value
        if loop.common_shape((value, result)) == loop.shape_of(result):
            return Emitter(load).value(loop.broadcast, value, type=result.type)
    return None


def _conditions(mask: SSAValue | None) -> set[SSAValue]:
    """The tests that must all hold."""
    if mask is not None and isinstance(mask.owner, loop.pointwise("and").op_class):
        return set[SSAValue]().union(*map(_conditions, mask.owner.operands))
    return set() if mask is None else {mask}


def erase_dead_ops(kernel: Kernel) -> None:
    _erase_dead(low.implementation(kernel, loop.kernel).body)


def _erase_dead(block: Block) -> None:
    """Last to first, so that it is known by then whether anything loads a temporary."""
    for op in reversed(low.ops_in(block)):
        if op.regions:
            _erase_dead(op.body)
        if op.operator in WRITES:
            buffer = op.operands[0]
            is_needed = isinstance(buffer.owner, Block) or accesses_to(buffer, loop.load)
        else:
            is_needed = op.operator is loop.yield_ or find(op, *_EFFECTS)
        if not is_needed and all(result.first_use is None for result in op.results):
            block.erase_op(op)
