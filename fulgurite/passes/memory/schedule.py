import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from fulgurite.analysis.aliasing import memory_of
from fulgurite.analysis.liveness import liveness_along
from fulgurite.dialects.torch import boundary, collectives, scalars
from fulgurite.ir import calls, functions
from fulgurite.ir.op import Effect, Op, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.passes.autodiff.partition import Partitioned
from fulgurite.passes.memory.calls import given_up
from fulgurite.passes.memory.overlap import overlapped


@dataclass(frozen=True)
class Schedule(ModulePass):
    """Order each function for a low peak of memory.

    An op that frees more than it allocates runs as soon as it can. One that frees nothing runs
    just before its first use. Collectives then start early and are waited for late, in their
    order, as far as that adds no more than a sixteenth to the peak.
    """

    name = "schedule"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        found, shape_env = Partitioned.all_in(op), ShapeEnv(op)
        if not found:
            for func in functions.functions(op):
                if calls.REPEATED not in func.attributes:
                    _reorder(func, {}, shape_env)
        for partitioned in found:
            _reorder(partitioned.forward, {}, shape_env)
            for backward in partitioned.nodes:
                saved = map(memory_of, partitioned.saved_for(backward))
                _reorder(backward, dict(zip(backward.args, saved, strict=False)), shape_env)


def _reorder(func: FuncOp, given: dict[SSAValue, SSAValue], shape_env: ShapeEnv) -> None:
    ops = boundary.computation(func)
    if not ops:
        return
    for callee, dying in given_up(func, given):
        _reorder(callee, dying, shape_env)

    def peak() -> int:
        return liveness_along(list(func.body.block.ops), given, (), shape_env).peak_bytes

    end, before = ops[-1].next_op, peak()
    _place(_Order(func, ops, given, shape_env).ops, end)
    if peak() > before:
        _place(ops, end)
    if any(map(collectives.waits_of, ops)):
        _place(overlapped(func, given, shape_env), end)


def _place(ops: Sequence[Op], end: Operation | None) -> None:
    assert end is not None and end.parent is not None
    for op in ops:
        op.detach()
        end.parent.insert_op_before(op, end)


class _Order:
    def __init__(
        self, func: FuncOp, ops: Sequence[Op], given: dict[SSAValue, SSAValue], shape_env: ShapeEnv
    ) -> None:
        self._shape_env, self._given = shape_env, given
        self._positions = {op: index for index, op in enumerate(ops)}
        self._done: dict[Op, None] = {}
        self._hopeful: list[tuple[int, Op]] = []
        # The ops that have yet to read each storage which this function could free.
        self._readers: defaultdict[SSAValue, set[Operation]] = defaultdict(set)
        for op in func.body.block.ops:
            if not (op in self._positions and self._is_view(op)):
                for root in self._freeable(op):
                    self._readers[root].add(op)
        # Hooks and other ranks wait for a gradient, so it is never put off.
        gradients = set(map(memory_of, functions.returned(func))) if given else set()
        for op in ops:
            stays = op.effect is not Effect.NONE or op.operator in scalars.FUNCTION_OF
            stays = stays or not gradients.isdisjoint(op.results)
            if stays or (self._freeable(op) and not self._is_view(op)):
                self._run(op)
        for op in ops:
            self._run(op)

    @property
    def ops(self) -> list[Op]:
        return list(self._done)

    @staticmethod
    def _is_view(op: Operation) -> bool:
        return isinstance(op, Op) and (op.operator.is_view or op.operator is boundary.result)

    def _freeable(self, op: Operation) -> set[SSAValue]:
        roots = (self._given.get(root, root) for root in map(memory_of, op.operands))
        return {root for root in roots if producer(root) and self._shape_env.bytes_of(root.type)}

    def _missing(self, op: Op) -> list[Op]:
        sources = filter(None, map(producer, op.operands))
        return [
            source for source in sources if source in self._positions and source not in self._done
        ]

    def _is_ready(self, op: Op) -> bool:
        return op.effect is Effect.NONE and all(
            (self._is_view(source) or not source.operands) and self._is_ready(source)
            for source in self._missing(op)
        )

    def _pays(self, op: Op) -> bool:
        freed = (root for root in self._freeable(op) if self._readers[root] == {op})
        gain = sum(self._shape_env.bytes_of(root.type) for root in freed)
        return gain > sum(self._shape_env.bytes_of(result.type) for result in op.results)

    def _run(self, first: Op) -> None:
        waiting = [first]
        while waiting or self._hopeful:
            if not waiting:
                op = heapq.heappop(self._hopeful)[1]
                if op not in self._done and self._is_ready(op) and self._pays(op):
                    waiting.append(op)
            elif (op := waiting[-1]) in self._done:
                waiting.pop()
            elif missing := self._missing(op):
                waiting += sorted(missing, key=self._positions.__getitem__, reverse=True)
            else:
                self._finish(op)

    def _finish(self, op: Op) -> None:
        self._done[op] = None
        if self._is_view(op):
            return
        candidates: set[Operation] = set()
        for root in self._freeable(op):
            self._readers[root].discard(op)
            if len(self._readers[root]) == 1:
                candidates |= self._readers[root]
        for result in op.results:
            candidates |= self._readers.get(result, set())
        for candidate in self._positions.keys() & candidates:
            heapq.heappush(self._hopeful, (self._positions[candidate], candidate))
