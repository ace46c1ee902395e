"""Whose memory a value is in."""

from typing import overload

from xdsl.ir import BlockArgument, OpResult, SSAValue

from fulgurite.dialects import fusion, mem
from fulgurite.dialects.torch import autograd, boundary, collectives
from fulgurite.ir import calls
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value


@overload
def memory_of(value: SSAValue) -> SSAValue: ...
@overload
def memory_of(value: Value) -> Value: ...
def memory_of(value: SSAValue | Value) -> SSAValue | Value:
    """The argument, or the result of an op, that owns the memory which `value` may share.

    For a result of `torch.call`, that is a value of the callee, or else one that was passed to it.
    """
    if isinstance(value, Value):
        return Value(memory_of(value.ssa))
    while (source := _aliased(value)) is not None:
        value = source
    return value


def memory_read_by(op: Op) -> list[SSAValue]:
    """A view reads none, and a collective goes on reading until its wait."""
    start = collectives.start_of(op)
    operands = () if op.operator.is_view else (*op.operands, *(start.operands if start else ()))
    return list(map(memory_of, operands))


def may_alias(a: Value, b: Value) -> bool:
    """Whether two values may be in one memory. Two arguments count as separate."""
    return memory_of(a) == memory_of(b)


def is_in_an_argument(value: SSAValue) -> bool:
    """Whether `bufferize` has its op write it straight into the argument that it replaces."""
    if (op := producer(value)) is None:
        return False
    assert isinstance(value, OpResult)
    buffer = producer(outs[value.index]) if (outs := fusion.outs_of(op)) else None
    is_written = mem.IN_PLACE in op.attributes or op.operator is mem.store
    return is_written or (buffer is not None and buffer.operator is mem.reuse)


def in_callee(value: SSAValue) -> SSAValue:
    """What the callee returns for a result of `torch.call`. Any other value stays."""
    op = producer(value)
    return calls.returned_for(value) if op and op.operator is autograd.call else value


def _aliased(value: SSAValue) -> SSAValue | None:
    if (op := producer(value)) is None:
        return None
    assert isinstance(value, OpResult)
    # A `torch.result` gets a `mem.copy` where it must not share.
    if op.operator.is_view or op.operator in (boundary.result, autograd.history):
        return op.operands[0]
    if mem.ACCUMULATES in op.attributes:
        return op.operands[0]
    if op.operator is autograd.attach:
        return (output := op.argument("outputs")[value.index]) and output.ssa
    if op.operator is autograd.call:
        inner = memory_of(in_callee(value))
        return op.operands[inner.index] if isinstance(inner, BlockArgument) else inner
    return None
