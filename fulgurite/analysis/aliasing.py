"""Whose memory a value is in."""

from xdsl.ir import BlockArgument, OpResult, SSAValue

from fulgurite.dialects.torch import autograd, boundary
from fulgurite.ir import calls, functions
from fulgurite.ir.op import producer


def memory_of(value: SSAValue) -> SSAValue:
    """The argument, or the result of an op, that owns the memory which `value` may share.

    For a result of `torch.call`, that is a value of the callee, or else one that was passed to it.
    """
    while (source := _aliased(value)) is not None:
        value = source
    return value


def in_callee(value: SSAValue) -> SSAValue:
    """What the callee returns for a result of `torch.call`. Any other value stays."""
    op = producer(value)
    if op is None or op.operator is not autograd.call:
        return value
    assert isinstance(value, OpResult)
    return functions.returned(calls.callee(op))[value.index]


def _aliased(value: SSAValue) -> SSAValue | None:
    if (op := producer(value)) is None:
        return None
    assert isinstance(value, OpResult)
    # A `torch.result` gets a `mem.copy` where it must not share.
    if op.operator.is_view or op.operator in (boundary.result, autograd.history):
        return op.operands[0]
    if op.operator is autograd.attach:
        return (output := op.argument("outputs")[value.index]) and output.ssa
    if op.operator is autograd.call:
        inner = memory_of(in_callee(value))
        return op.operands[inner.index] if isinstance(inner, BlockArgument) else inner
    return None
