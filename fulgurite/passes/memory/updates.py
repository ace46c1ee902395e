from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fulgurite.analysis.aliasing import memory_read_by
from fulgurite.analysis.failures import can_raise
from fulgurite.dialects.torch import boundary, scalars
from fulgurite.ir import functions
from fulgurite.ir.op import Effect, Op, producer
from fulgurite.passes.autodiff.steps import merge_step


@dataclass(frozen=True)
class ScheduleUpdates(ModulePass):
    """Make one function of a whole training step, and update each parameter as early as it can.

    That is when its gradient is done, its old value has been read, and no op is left that may
    fail. So few gradients exist at a time, and an error finds the parameters unchanged.
    """

    name = "schedule-updates"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if backward := merge_step(op):
            main = functions.lookup(op, "main")
            ops = boundary.computation(main)
            end = ops[-1].next_op
            assert end is not None
            for each in _Order(ops, set(backward)).run():
                each.detach()
                main.body.block.insert_op_before(each, end)


def _is_free(op: Op) -> bool:
    is_light = op.operator.is_view or op.operator in (scalars.constant, scalars.size)
    return is_light and op.effect is Effect.NONE


class _Order:
    """Forward and backward keep their order. An op that follows them gets a slot in between."""

    def __init__(self, ops: Sequence[Op], backward: Collection[Op]) -> None:
        count = max((at for at, op in enumerate(ops, 1) if op in backward), default=0)
        self._ops, self._backward = ops, backward
        self._fixed = [op for op in ops[:count] if not _is_free(op)]
        # The ops that have to run before each.
        self._needs: dict[Op, list[Op]] = {}
        self._updates: set[Op] = set()
        readers: defaultdict[SSAValue, list[Op]] = defaultdict(list)
        effects: list[Op] = []
        for op in ops:
            self._needs[op] = list(filter(None, map(producer, op.operands)))
            if op.effect is not Effect.NONE:
                self._needs[op] += effects
                effects = [op]
            for argument in filter(None, map(boundary.destination_of, op.results)):
                self._needs[op] += readers[argument]
                self._updates.add(op)
            for memory in memory_read_by(op):
                readers[memory].append(op)
        self._placed: dict[Op, None] = {}

    def run(self) -> list[Op]:
        failing = [op for op in self._ops if can_raise(op)]
        slots = self._slots(0)
        slots = self._slots(max(map(slots.__getitem__, failing), default=0))
        fixed, waiting = set(self._fixed), defaultdict[int, list[Op]](list)
        for op in (*failing, *self._readers_of_gradients()):
            if op not in fixed:
                waiting[slots[op]].append(op)
        for slot in range(len(self._fixed) + 1):
            for op in (*self._fixed[max(slot - 1, 0) : slot], *waiting[slot]):
                self._place(op)
        for op in self._ops:
            self._place(op)
        return list(self._placed)

    def _slots(self, first_update: int) -> dict[Op, int]:
        """After how many of the fixed ops each op can run. None enters forward."""
        slots = {op: at for at, op in enumerate(self._fixed, 1)}
        start = sum(op not in self._backward for op in self._fixed)
        for op in (op for op in self._ops if op not in slots):
            least = first_update if op in self._updates else 0
            least = least if _is_free(op) else max(least, start)
            slots[op] = max([least, *(slots[x] for x in self._needs[op])])
        return slots

    def _readers_of_gradients(self) -> list[Op]:
        """Any other op frees nothing, and runs when it is needed."""
        found = dict.fromkeys(op for op in self._ops if op in self._backward)
        for op in self._ops:
            if any(x.owner in found for x in op.operands):
                found[op] = None
        return [op for op in found if not _is_free(op) and op.operator is not boundary.result]

    def _place(self, first: Op) -> None:
        waiting = [first]
        while waiting:
            if missing := [op for op in self._needs[waiting[-1]] if op not in self._placed]:
                waiting += reversed(missing)
            else:
                self._placed[waiting.pop()] = None
