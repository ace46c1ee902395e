"""Keeps the errors that eager raises, and that compiled code would step around."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from fulgurite.dialects.torch import boundary
from fulgurite.dialects.torch.library import Fact, facts_of
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.interfaces import may_fail
from fulgurite.ir.op import Effect, Op


def keep_what_may_fail(module: ModuleOp, block: Block) -> None:
    """An unused op still raises at a bad index or a zero divisor."""
    needed: set[Operation | Block] = {functions.terminator(block)}
    for op in reversed(list(block.ops)):
        if isinstance(op, Op) and op not in needed:
            if op.effect is Effect.NONE and not may_fail(op):
                continue
            if op.effect is Effect.NONE and op.next_op is not None:
                with Builder(module, op.next_op):
                    boundary.evaluate(op.values[0])
        if not isinstance(op, Op) or Fact.ONLY_SHAPES not in facts_of(op.operator):
            needed.update(operand.owner for operand in op.operands)
