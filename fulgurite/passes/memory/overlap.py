"""Starts each collective early and waits for it late, so that kernels run while it is in flight.

Starts keep their order. So whatever sizes make of the rest, all ranks communicate alike.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from fulgurite.analysis.aliasing import memory_of
from fulgurite.dialects.torch import boundary, collectives
from fulgurite.ir.op import Op, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.traits import ANYTHING, resource_of

# By how much the function's peak of memory may grow.
_SLACK = 1 / 16


def overlapped(func: FuncOp, given: Mapping[SSAValue, SSAValue], shape_env: ShapeEnv) -> list[Op]:
    """Its computation in a new order. `given` names the memory of the arguments that it frees."""
    ops = boundary.computation(func)
    memory = _Memory(func, given, shape_env)
    order = _Order(memory, int(memory.peak_along(ops) * (1 + _SLACK)))
    for stretch in _stretches(ops):
        order.extend(stretch)
    return order.finished()


def _stretches(ops: Sequence[Op]) -> Iterator[list[Op]]:
    """Each ends in an op that no start may pass, so a start moves past one stretch at most."""
    stretch: list[Op] = []
    for op in ops:
        stretch.append(op)
        if collectives.is_start(op) or _is_barrier(op):
            yield stretch
            stretch = []
    yield stretch


def _is_barrier(op: Op) -> bool:
    return resource_of(op) is ANYTHING


def _is_view(op: Operation) -> bool:
    return isinstance(op, Op) and op.operator.is_view


def _without(ops: Sequence[Op], others: Iterable[Op]) -> list[Op]:
    left_out = set(others)
    return [op for op in ops if op not in left_out]


class _Memory:
    """The bytes in use after the ops that have run. A transfer holds its operands to its end."""

    def __init__(
        self, func: FuncOp, given: Mapping[SSAValue, SSAValue], shape_env: ShapeEnv
    ) -> None:
        self._given, self._shape_env, ops = given, shape_env, list(func.body.block.ops)
        self.touched = {op: set(self._touched_by(op)) for op in ops}
        self._users = Counter(x for op in ops for x in self.touched[op])
        self._sizes = {x: shape_env.bytes_of(x.type) * bool(producer(x)) for x in self._users}
        self.in_use = sum(self._sizes.get(x, 0) for x in set(given.values()))

    def root(self, x: SSAValue) -> SSAValue:
        op = producer(x := memory_of(x))
        return op.operands[0] if op and collectives.start_of(op) else self._given.get(x, x)

    def _touched_by(self, op: Operation) -> Iterator[SSAValue]:
        start = collectives.start_of(op) if isinstance(op, Op) else None
        return map(self.root, (*op.operands, *op.results, *(start.operands if start else ())))

    def made_by(self, op: Op) -> int:
        return sum(self._sizes[y] for y in op.results if self.root(y) is y)

    def run(self, op: Op) -> None:
        self._users.subtract(self.touched[op])
        freed = sum(self._sizes[x] for x in self.touched[op] if not self._users[x])
        self.in_use += self.made_by(op) - freed

    def peak_along(self, ops: Sequence[Op]) -> int:
        """If these ran next."""
        peak = before = self.in_use
        for op in ops:
            peak = max(peak, self.in_use + self.made_by(op))
            self.run(op)
        self._users.update(x for op in ops for x in self.touched[op])
        self.in_use = before
        return peak


class _Order:
    def __init__(self, memory: _Memory, limit: int) -> None:
        self._memory, self._limit, self._ops = memory, limit, list[Op]()
        # The waits that have yet to come, each with the memory that its transfer reads.
        self._in_flight: dict[Op, set[SSAValue]] = {}
        # Those, and the views of their results.
        self._put_off: dict[Op, None] = {}

    def extend(self, stretch: Sequence[Op]) -> None:
        ops = [op for op in stretch if not collectives.start_of(op)]
        early = self._to_run_meanwhile(ops)
        self._add(early)
        self._add(self._start_early(_without(ops, early)))

    def finished(self) -> list[Op]:
        self._run_put_off(list(self._put_off))
        return self._ops

    def _add(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if _is_view(op) and any(producer(x) in self._put_off for x in op.operands):
                self._put_off[op] = None
                continue
            self._make_way_for(op)
            self._run(op)
            for wait in collectives.waits_of(op):
                self._in_flight[wait] = set(self._read_by(op))
                self._put_off[wait] = None

    def _read_by(self, op: Op) -> Iterator[SSAValue]:
        return map(self._memory.root, op.operands)

    def _fits(self, ops: Sequence[Op]) -> bool:
        return self._memory.peak_along(ops) <= self._limit

    def _to_run_meanwhile(self, ops: Sequence[Op]) -> Sequence[Op]:
        """If nothing has run since the last start: ops that need no wait, as memory allows."""
        last = next((op for op in reversed(self._ops) if not _is_view(op)), None)
        if last is None or self._in_flight.keys().isdisjoint(collectives.waits_of(last)):
            return ()
        held_up, ready = set[Op | None](self._put_off), list[Op]()
        sent = set[SSAValue]().union(*self._in_flight.values())
        for op in ops:
            is_free = resource_of(op) is None and sent.isdisjoint(self._read_by(op))
            if is_free and held_up.isdisjoint(map(producer, op.operands)):
                ready.append(op)
            else:
                held_up.add(op)
        while ready and not self._fits([*ready, *self._in_flight, *_without(ops, ready)]):
            ready = ready[: len(ready) // 2]
        return ready

    def _start_early(self, ops: Sequence[Op]) -> Sequence[Op]:
        """If they end in a start: what that does not need follows it, as memory allows."""
        if not ops or _is_barrier(ops[-1]) or not collectives.waits_of(ops[-1]):
            return ops
        later = self._not_needed_by(ops[-1], ops[:-1])
        while later and not self._fits([*self._in_flight, *_without(ops, later), *later]):
            later = later[(len(later) + 1) // 2 :]
        return [*_without(ops, later), *later]

    def _not_needed_by(self, start: Op, ops: Sequence[Op]) -> list[Op]:
        needed, sent = set(map(producer, start.operands)), set(self._read_by(start))
        others, keeps_effects = list[Op](), False
        for op in reversed(ops):
            has_effect = resource_of(op) is not None
            stays = has_effect and keeps_effects
            if op in needed or stays or not sent.isdisjoint(self._read_by(op)):
                needed.update(map(producer, op.operands))
                keeps_effects |= has_effect
            else:
                others.append(op)
        return others[::-1]

    def _make_way_for(self, op: Op) -> None:
        self._run_put_off(map(producer, op.operands))
        # The last kernel to read a tensor may overwrite it.
        read = set() if _is_view(op) or collectives.is_start(op) else set(self._read_by(op))
        for wait, sent in list(self._in_flight.items()):
            lacks_memory = self._memory.in_use + self._memory.made_by(op) > self._limit
            if lacks_memory or _is_barrier(op) or not read.isdisjoint(sent):
                self._run_put_off([wait])

    def _run_put_off(self, ops: Iterable[Op | None]) -> None:
        for op in ops:
            if op is not None and op in self._put_off:
                del self._put_off[op]
                self._in_flight.pop(op, None)
                self._run_put_off(map(producer, op.operands))
                self._run(op)

    def _run(self, op: Op) -> None:
        self._ops.append(op)
        self._memory.run(op)
