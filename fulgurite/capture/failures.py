"""Keeps the errors that eager raises, and that compiled code would step around."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from fulgurite.dialects.torch import boundary
from fulgurite.dialects.torch.aten import Aten
from fulgurite.dialects.torch.decompositions import DECOMPOSITIONS
from fulgurite.dialects.torch.library import is_library_call
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Effect, Op
from fulgurite.ir.value import Value, is_tensor

_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")


def keep_what_may_fail(module: ModuleOp, block: Block) -> None:
    """An unused op still raises at a bad index or a zero divisor."""
    needed: set[Operation | Block] = {functions.terminator(block)}
    for op in reversed(list(block.ops)):
        if isinstance(op, Op) and op not in needed:
            if op.effect is Effect.NONE and not _may_fail(op):
                continue
            if op.effect is Effect.NONE and op.next_op is not None:
                with Builder(module, op.next_op):
                    boundary.evaluate(op.values[0])
        if not _needs_only_shapes(op):
            needed.update(operand.owner for operand in op.operands)


def _needs_only_shapes(op: Operation) -> bool:
    return "_like." in op.name or ".new_" in op.name


def _may_fail(op: Op) -> bool:
    if not isinstance(op.operator, Aten) or op.operator.is_view or not op.results:
        return False
    if not any(is_tensor(Value(x)) for x in op.operands):
        return False
    if op.operator.overload.overloadpacket.__name__ in _DIVISIONS:
        return not op.values[0].dtype.is_floating_point
    if op.operator.is_pointwise:
        return False
    indices = (
        x for x in map(Value, op.operands[1:]) if is_tensor(x) and not x.dtype.is_floating_point
    )
    return any(indices) or not (op.name in DECOMPOSITIONS or is_library_call(op))
