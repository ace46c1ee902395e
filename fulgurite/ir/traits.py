"""The effects of our ops in xDSL's terms, which its own CSE and DCE heed too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from xdsl.ir import Operation
from xdsl.traits import DefaultResource, EffectInstance, MemoryEffect, MemoryEffectKind, Resource

from fulgurite.ir.functions import users
from fulgurite.ir.op import Effect, Op


@dataclass(frozen=True)
class NamedResource(Resource):
    label: str

    def name(self) -> str:
        return self.label


# An op whose effect is on this may touch any other resource too.
ANYTHING, GENERATORS = DefaultResource(), NamedResource("generators")
# By the part of an op's name before its last two: what the effect of such an op is on.
RESOURCES: dict[str, Callable[[Op], Resource]] = {}


def resource_of(op: Op) -> Resource | None:
    """What an op's effect is on. None if it has no effect."""
    if (effect := op.effect) is not Effect.OBSERVABLE:
        return GENERATORS if effect is Effect.RANDOM else None
    rule = RESOURCES.get(op.name.rsplit(".", 2)[0])
    return rule(op) if rule else ANYTHING


class EffectOfOp(MemoryEffect):
    """An op that allocates is never merged with another, but is erased when it is unused."""

    @classmethod
    def get_effects(cls, op: Operation) -> set[EffectInstance]:
        op = cast(Op, op)
        if (resource := resource_of(op)) is not None:
            return {EffectInstance(MemoryEffectKind.WRITE, resource=resource)}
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
