"""A function as a sequence of labelled steps, in which equal stretches can be looked for."""

import functools
from collections.abc import Hashable, Iterator, Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, OpResult, SSAValue

from fulgurite.dialects.torch import autograd, boundary, scalars
from fulgurite.dialects.torch.aten import Aten, aten
from fulgurite.dialects.torch.library import is_custom
from fulgurite.dialects.torch.outlining import is_known_everywhere
from fulgurite.ir import calls, functions
from fulgurite.ir.builder import CHECKPOINT
from fulgurite.ir.op import Effect, Op, producer
from fulgurite.ir.types import TensorType, has_grad
from fulgurite.passes.chunking import CHUNKED

_FILLS = tuple(map(aten, ("scalar_tensor", "full", "zeros", "ones")))


class Steps:
    """The ops that compute. Views and constants are free: whoever needs one can make it again."""

    def __init__(self, func: FuncOp) -> None:
        ops = functions.body(func)
        self._fixed = set(map(producer, _seen_by_the_caller(ops)))
        self._numbers: dict[Hashable, int] = {}
        self.label = functools.cache(self._label)
        self.free = set(filter(self._is_free, ops))
        self.ops = [op for op in ops if op not in self.free]
        self.labels = list(map(self.label, self.ops))

    def _can_move(self, op: Op) -> bool:
        is_function = op.operator is autograd.attach and op.argument("tape") is None
        is_atens = isinstance(op.operator, Aten) and not is_custom(op)
        if op in self._fixed or not (is_atens or (is_function and _is_pure(op))):
            return False
        if CHUNKED in op.attributes:  # Its loop takes ops of both directions of @main.
            return False
        # Rules follow a number that changes back to its symbol, which an argument would hide.
        takes_numbers = any(map(_changes, op.operands))
        return op.effect is not Effect.OBSERVABLE and not takes_numbers

    def _is_free(self, op: Op) -> bool:
        if op.operator in (scalars.constant, scalars.size, scalars.literal):
            return op not in self._fixed
        return (op.operator.is_view or op.operator in _FILLS) and self._can_move(op)

    def _label(self, op: Op) -> int:
        """Equal for ops that compute the same from their operands, and that may move."""
        key: Hashable = op
        if op in self.free or self._can_move(op):
            given = (x.owner.properties["args"] for x in op.operands if is_known_everywhere(x))  # pyright: ignore
            marks = (item for item in op.attributes.items() if item[0] != CHECKPOINT)
            types = *op.operand_types, *op.result_types
            key = op.operator, op.properties["args"], *given, *types, frozenset(marks)
        return self._numbers.setdefault(key, len(self._numbers))

    def readers(self, value: SSAValue) -> Iterator[Operation]:
        """The steps that use a value, or a view of it."""
        for use in value.uses:
            if use.operation in self.free:
                for view in use.operation.results:
                    yield from self.readers(view)
            else:
                yield use.operation

    def leaving(self, stretch: Sequence[Op]) -> list[OpResult]:
        inside = set(stretch)
        return [y for op in stretch for y in op.results if not inside.issuperset(self.readers(y))]

    def signature(self, stretch: Sequence[Op]) -> Hashable:
        """Equal for stretches that one function can stand for."""
        places: dict[Operation, int] = {op: place for place, op in enumerate(stretch)}

        def origin(x: SSAValue) -> Hashable:
            """None for a value from outside."""
            if not isinstance(x, OpResult):
                return None
            if (op := x.op) in places:
                return places[op], x.index
            viewed = origin(op.operands[0]) if op in self.free and op.operands else None
            return viewed and (viewed, self.label(op), x.index)

        return (
            tuple((self.label(op), *map(origin, op.operands)) for op in stretch),
            tuple(map(origin, self.leaving(stretch))),
            _pattern([op.attributes.get(CHECKPOINT) for op in stretch]),
            _pattern([id(op.location) for op in stretch]),
        )


def _is_pure(node: Op) -> bool:
    """Whether the backward of a custom Function is ops that could move by themselves."""
    ops = functions.body(calls.callee(node))
    return all(op.effect is Effect.NONE and not (is_custom(op) or op.regions) for op in ops)


def _pattern(items: Sequence[Hashable]) -> tuple[int, ...]:
    """Which of them are equal, and which are None."""
    numbers: dict[Hashable, int] = {None: 0}
    return tuple(numbers.setdefault(item, len(numbers)) for item in items)


def _changes(x: SSAValue) -> bool:
    return not isinstance(x.type, TensorType) and not is_known_everywhere(x)


def _seen_by_the_caller(ops: Sequence[Op]) -> Iterator[SSAValue]:
    """A hook on a result has to see all its uses, and a write may be made in place."""
    for op in ops:
        if op.operator is boundary.write_back and (new := producer(op.operands[1])):
            yield from new.operands
        elif op.operator in (boundary.result, boundary.alias):
            yield from (x for x in op.operands if has_grad(x.type))
