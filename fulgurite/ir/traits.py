"""What xDSL's own passes, such as its CSE and DCE, may do with our ops."""

from typing import cast

from xdsl.ir import Operation
from xdsl.traits import EffectInstance, MemoryEffect, MemoryEffectKind

from fulgurite.ir.functions import users
from fulgurite.ir.op import Effect, Op


class EffectOfOp(MemoryEffect):
    """An op that allocates is never merged with another, but is erased when it is unused."""

    @classmethod
    def get_effects(cls, op: Operation) -> set[EffectInstance]:
        op = cast(Op, op)
        if op.effect is not Effect.NONE:
            return {EffectInstance(MemoryEffectKind.WRITE)}
        # xDSL compares regions without the types in them.
        if op.has_identity or op.regions or reaches_the_caller(op) or _is_freed(op):
            return {EffectInstance(MemoryEffectKind.ALLOC, result) for result in op.results}
        return set()


def _is_freed(op: Operation) -> bool:
    """After `bufferize` each value has its own `mem.free`, and cannot stand in for a later one."""
    return any(use.operation.name == "mem.free" for result in op.results for use in result.uses)


def reaches_the_caller(op: Operation) -> bool:
    """The caller may overwrite a result, so backward must not come to save the same tensor."""
    readers = (user for result in op.results for user in users(result) if isinstance(user, Op))
    return any(
        user.operator.has_identity or (user.operator.is_view and reaches_the_caller(user))
        for user in readers
    )
