"""Builds the loop nests of a region."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from weakref import WeakKeyDictionary

import attrs
import torch
from xdsl.dialects.builtin import ModuleOp

from fulgurite.analysis import indexing
from fulgurite.analysis.indexing import ZERO, Index, Variable
from fulgurite.dialects.fusion import Kernel, label
from fulgurite.ir import sizes
from fulgurite.ir.op import module_of
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.lowering.loops.elements import Elements
from fulgurite.lowering.loops.form import (
    Buffer,
    Loop,
    LoopKernel,
    Nest,
    Partials,
    Scope,
    Sweep,
    Total,
    Write,
    loads_in,
)
from fulgurite.lowering.loops.machine import CPU, Machine
from fulgurite.lowering.loops.placement import Kind, PlannedNest, Task
from fulgurite.lowering.loops.work import Work

_MAX_LOOPS_IN_A_SWEEP = 12
_BUILT: WeakKeyDictionary[ModuleOp, dict[Hashable, LoopKernel]] = WeakKeyDictionary()


def to_loops(region: Kernel, machine: Machine = CPU) -> LoopKernel:
    module = module_of(region.op)
    built, key = _BUILT.setdefault(module, {}), (machine, region.op.literals)
    if key not in built:
        built[key] = _Builder(region, ShapeEnv(module), machine).build()
    return built[key]


@attrs.frozen
class _Span:
    """Part of a row: the column that each setting of the variables stands for."""

    variables: tuple[Variable, ...]
    column: Index

    def replace(self, old: Variable, new: Sequence[Variable], by: Index) -> "_Span":
        at = self.variables.index(old)
        kept = [variable for variable in new if variable.extent != 1]
        column = self.column.without(old) + by * self.column.terms[old]
        return _Span((*self.variables[:at], *kept, *self.variables[at + 1 :]), column)


class _Builder:
    def __init__(self, region: Kernel, shape_env: ShapeEnv, machine: Machine) -> None:
        self._region, self._shape_env, self._machine = region, shape_env, machine
        self._work = Work(region, shape_env, machine)
        self._stored = self._work.stored
        self._loaded: set[Buffer] = set()
        self._names = itertools.count()

    def build(self) -> LoopKernel:
        operands, results = self._work.operands, self._work.results
        arranged = self._machine.placement.arranged
        tasks = [arranged(t, self._shape_env) if t.reduction else t for t in self._work.tasks]
        placement = self._machine.placement(tasks, self._stored, self._shape_env)
        for buffer, (_, at, _) in placement.homes.items():
            rows, private = placement.nests[at].rows, placement.readers.get(buffer) == {at}
            if buffer.scope is Scope.KERNEL and private and rows != 1:
                buffer.scope, buffer.length = Scope.THREAD, sizes.quotient(buffer.length, rows)
        # Last to first, so that it is known by then whether anything loads a temporary.
        nests = [self._nest(planned) for planned in reversed(placement.nests)][::-1]
        running = [partials.running for nest in nests for partials in nest.partials]
        used = [t.buffer for t in tasks if t.buffer not in results and self._is_needed(t)]
        return LoopKernel(label(self._region.body), operands, results, used + running, nests)

    def _is_needed(self, task: Task) -> bool:
        return task.buffer.scope is Scope.RESULT or task.buffer in self._loaded

    def _nest(self, planned: PlannedNest) -> Nest:
        row, partials = Variable("row", planned.rows), []
        sweeps = [self._sweep(tasks, row, partials) for tasks in reversed(planned.sweeps)][::-1]
        work = sizes.normalize(sum(tasks[0].width(0) for tasks in planned.sweeps))
        splits_row = planned.rows == 1 and len(sweeps) == 1 and not sweeps[0].totals
        splits_row = splits_row and all(loop.variables for loop in sweeps[0].loops)
        return Nest(row, sweeps, partials, work, splits_row)

    def _sweep(self, tasks: Sequence[Task], row: Variable, partials: list[Partials]) -> Sweep:
        targets = {t: self._target(t, indexing.of(row)) for t in tasks if self._is_needed(t)}
        partials += [target for target in targets.values() if isinstance(target, Partials)]
        at_hand = {task.buffer for task in tasks if task.kind is Kind.POINTWISE}
        stored = {value: each for value, each in self._stored.items() if each not in at_hand}
        column = self._variable(tasks[0].width(tasks[0].split))
        waiting = [_Span((column,) if column.extent != 1 else (), indexing.of(column))]
        loops: list[Loop] = []
        while waiting:
            span, elements = waiting.pop(0), Elements(stored)
            writes = [_write(*pair, elements, indexing.of(row), span) for pair in targets.items()]
            may_cut = len(loops) + len(waiting) + 1 < _MAX_LOOPS_IN_A_SWEEP
            refinements = self._refinements(span, elements, writes, may_cut)
            if self._machine.refines_loops and (finer := next(refinements, None)):
                waiting[:0] = finer
            else:
                loops.append(Loop(span.variables, elements.scalars, writes))
                self._loaded |= {buffer for buffer, _ in loads_in(elements.scalars)}
        return Sweep(loops, [target for target in targets.values() if isinstance(target, Total)])

    def _target(self, task: Task, row: Index) -> Buffer | Total | Partials:
        if task.kind is Kind.POINTWISE:
            return task.buffer
        dtype = task.buffer.dtype
        if task.reduction == "sum" and dtype.is_floating_point and self._machine.sums_in_double:
            dtype = torch.float64
        if task.kind is Kind.WITHIN_ROWS:
            return Total(task.reduction, dtype, task.buffer, task.offset(task.position(row, ZERO)))
        contended = task.split == 0 or set(task.order[: task.split]) & set(task.reduced)
        scope = Scope.THREAD if contended else Scope.KERNEL
        running = attrs.evolve(
            task.buffer, name=f"{task.buffer.name}_running", dtype=dtype, scope=scope
        )
        return Partials(task.reduction, running, task.buffer)

    def _variable(self, extent: Size) -> Variable:
        return Variable(f"i{next(self._names)}", sizes.normalize(extent))

    def _refinements(
        self, span: _Span, elements: Elements, writes: Sequence[Write], may_cut: bool
    ) -> Iterator[list[_Span]]:
        """Ways to rid the loop of a division by nesting, or of a test by cutting it in two."""
        found = [write.offset for write in writes] + [s.index for s in elements.scalars if s.index]
        for variable, count, period in indexing.periods(found, span.variables):
            outer, inner = self._variable(count), self._variable(period)
            nested = indexing.of(outer) * period + indexing.of(inner)
            yield [span.replace(variable, (outer, inner), nested)]
        if not may_cut:
            return
        for index, bound in elements.open_tests:
            variable, cut = (index + -index.constant).sole_atom, bound - index.constant
            if not isinstance(variable, Variable) or variable not in span.variables:
                continue
            if sizes.provably_le(1, cut) and sizes.provably_le(cut + 1, variable.extent):
                low, high = self._variable(cut), self._variable(variable.extent - cut)
                yield [
                    span.replace(variable, (low,), indexing.of(low)),
                    span.replace(variable, (high,), indexing.of(high) + cut),
                ]


def _write(
    task: Task, target: Buffer | Total | Partials, elements: Elements, row: Index, span: _Span
) -> Write:
    position = task.position(row, span.column)
    return Write(target, task.offset(position), task.element(elements, position))
