"""Which ops may raise on their data. No argument is overwritten while one has yet to run."""

from fulgurite.dialects import fusion, mem, prim
from fulgurite.dialects.torch import autograd, boundary, constants, random, scalars
from fulgurite.dialects.torch.aten import Aten
from fulgurite.dialects.torch.collectives import communicates
from fulgurite.dialects.torch.custom.gradients import rules_of_the_process
from fulgurite.dialects.torch.grad import requires_grad
from fulgurite.dialects.torch.library import is_custom, is_library_call
from fulgurite.ir import calls, functions
from fulgurite.ir.interfaces import CHECKED, may_fail
from fulgurite.ir.op import Effect, Op
from fulgurite.ir.types import is_static
from fulgurite.ir.value import Value

_HARMLESS = (
    *(scalars.constant, scalars.size, boundary.result, boundary.evaluate),
    *(random.get_generator, random.set_generator, *constants.WRITTEN_OUT),
)


def can_raise(op: Op) -> bool:
    """Running out of memory, or losing another rank, does not count."""
    if CHECKED in op.attributes or op.operator.is_view or op.operator in _HARMLESS:
        return False
    if boundary.is_epilogue(op) or mem.is_memory_op(op) or communicates(op):
        return False
    if fusion.is_fused(op):
        return fusion.checks_values(op)
    if op.operator is calls.call:
        return any(map(can_raise, functions.body(calls.callee(op))))
    if prim.kind_of(op) is not None:
        return may_fail(op)
    if not _is_atens(op):
        return True
    # ATen refuses a number that overflows the dtype.
    numbers = (x for x in op.operands if not Value(x).is_tensor and not is_static(x.type))
    converts = any(Value(x).dtype.is_floating_point for x in numbers)
    return may_fail(op) or (converts and not is_library_call(op))


def _is_atens(op: Op) -> bool:
    is_plain = isinstance(op.operator, Aten) and op.effect is not Effect.OBSERVABLE
    return is_plain and not is_custom(op)


def checks_indices(op: Op) -> bool:
    """Whether an op of a backward may fail, but only on what its op of forward has accepted."""
    if fusion.is_fused(op) or prim.kind_of(op) is not None:
        return can_raise(op)
    if not _is_atens(op) or not may_fail(op):
        return False
    tensors = (x for x in map(Value, op.operands) if x.is_tensor)
    return "_backward" in op.name or any(not x.dtype.is_floating_point for x in tensors)


def has_checked_backward(op: Op) -> bool:
    """Whether its gradient uses no index but its own. A user's backward may use any."""
    if op.operator is calls.call:
        return all(map(has_checked_backward, functions.body(calls.callee(op))))
    if op.operator is autograd.attach:
        return not any(map(can_raise, functions.body(calls.callee(op))))
    if any(rule.operator is op.operator for rule in rules_of_the_process()):
        return False
    is_ours = op.operator in (*_HARMLESS, autograd.with_data, requires_grad)
    return is_ours or _is_atens(op) or prim.kind_of(op) is not None or communicates(op)
