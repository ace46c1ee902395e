"""Which values have the rows of the logits, and which ops treat each of those rows by itself."""

from typing import Self

import attrs

from fulgurite.dialects import prim
from fulgurite.dialects.torch.aten import Aten
from fulgurite.dialects.torch.library import MATMULS
from fulgurite.ir import sizes
from fulgurite.ir.interfaces import may_fail
from fulgurite.ir.op import Effect, Op
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Shape, Size
from fulgurite.ir.value import Value

# A value with at most this fraction of the logits' elements may be in memory whole.
_NARROW = 1 / 64


@attrs.frozen
class Rows:
    """The rows of a value are its leading dimensions, such as a batch and a sequence."""

    count: Size
    _most_narrow: float
    shape_env: ShapeEnv

    @classmethod
    def of(cls, logits: Value, shape_env: ShapeEnv) -> Self:
        return cls(
            sizes.product(logits.shape[:-1]), _NARROW * shape_env.hint(logits.numel), shape_env
        )

    def is_wide(self, x: Value) -> bool:
        return x.is_tensor and self.shape_env.hint(x.numel) > self._most_narrow

    def are(self, shape: Shape) -> bool:
        return self.shape_env.proves_equal(sizes.product(shape), self.count)

    def leading(self, x: Value) -> int:
        """How many of its dimensions are the rows. 0 if it has none."""
        ranks = range(1, x.ndim + 1) if x.is_tensor else ()
        return next((rank for rank in ranks if self.are(x.shape[:rank])), 0)

    def taken_by(self, op: Op) -> list[int] | None:
        """The positions of the operands whose row `i` gives row `i` of the result.

        Any other operand is needed whole. None for an op that mixes rows, or may.
        """
        if len(op.results) != 1 or not (leading := self.leading(y := op.values[0])):
            return None
        given = {n: x for n, x in enumerate(map(Value, op.operands)) if x.is_tensor}
        if op.operator in MATMULS:
            first, second, added = MATMULS[op.operator]
            is_plain = given[second].ndim == 2 and (added not in given or given[added].ndim < 2)
            return [first] if is_plain and leading < y.ndim else None
        if op.operator is prim.full:
            return []
        if op.operator is prim.broadcast:
            return [0] if self.are(aligned(given[0], y)[:leading]) else []
        if op.operator is prim.reshape:
            return [0] if self.leading(given[0]) else None
        if may_fail(op) and "index" not in op.operator.positions:
            return None  # It might fail on the rows that fill up the last chunk.
        if isinstance(op.operator, Aten) and op.operator.is_pointwise and op.effect is Effect.NONE:
            own = {n: x for n, x in given.items() if set(aligned(x, y)[:leading]) != {1}}
            return (
                list(own)
                if all(
                    x.shape[:leading] == y.shape[:leading] and x.ndim == y.ndim
                    for x in own.values()
                )
                else None
            )
        if prim.kind_of(op) in (None, prim.Kind.CREATION, prim.Kind.CONTRACTION):
            return None
        return list(given) if min(_dims_of(op), default=leading) >= leading else None


def aligned(x: Value, broadcast: Value) -> Shape:
    """The shape of `x`, in the rank of what it is broadcast to."""
    return (*[1] * (broadcast.ndim - x.ndim), *x.shape)


def _dims_of(op: Op) -> list[int]:
    """Those along which it moves or combines elements."""
    if op.operator is prim.permute:
        return [dim for dim, source in enumerate(op.argument("dims")) if dim != source]
    if "dims" in op.operator.positions:
        return list(op.argument("dims"))
    return [op.argument("dim")] if "dim" in op.operator.positions else []
