"""Which nest and which sweep computes each stored value."""

import enum
from collections.abc import Mapping, Sequence

import attrs
from xdsl.ir import SSAValue

from fulgurite.analysis import indexing
from fulgurite.analysis.indexing import ZERO, Index, Variable
from fulgurite.ir import sizes
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Shape, Size
from fulgurite.lowering.loops.elements import Elements, Position, address
from fulgurite.lowering.loops.form import Buffer, Scalar, ScalarOperand, loads_in

# In elements: less work than this is not worth a second thread.
PARALLEL_WORK = 32768
_SHORTEST_ROW, _MIN_ROWS, _MIN_TOTALS = 64, 8, 4


class Kind(enum.Enum):
    POINTWISE = enum.auto()
    WITHIN_ROWS = enum.auto()
    ACROSS_ROWS = enum.auto()


@attrs.define(eq=False)
class Task:
    """Fills one buffer, by visiting every element of `shape`."""

    buffer: Buffer
    # What is stored, or for a reduction what is reduced.
    value: SSAValue
    shape: Shape
    # The dimensions other than those of size 1, outermost first.
    order: Sequence[int]
    kind: Kind = Kind.POINTWISE
    reduction: str = ""
    reduced: Sequence[int] = ()
    # How many leading dimensions of `order` make up the rows.
    split: int = 0
    # Whether `split` was chosen together with `order`, and so cannot change.
    is_pinned: bool = False

    def rows(self, split: int) -> Size:
        return sizes.product(self.shape[dim] for dim in self.order[:split])

    def width(self, split: int) -> Size:
        return sizes.product(self.shape[dim] for dim in self.order[split:])

    @property
    def splits(self) -> Sequence[int]:
        return [self.split] if self.is_pinned else range(len(self.order) + 1)

    def pinned(self, kind: Kind, *, reduced_first: bool = False) -> "Task":
        """This reduction, with the kept dimensions as its rows, or else the reduced ones."""
        leading = [dim for dim in self.order if (dim in self.reduced) == reduced_first]
        order = [*leading, *(dim for dim in self.order if dim not in leading)]
        return attrs.evolve(self, kind=kind, order=order, split=len(leading), is_pinned=True)

    def position(self, row: Index, column: Index) -> Position:
        position = [ZERO] * len(self.shape)
        for flat, dims in ((row, self.order[: self.split]), (column, self.order[self.split :])):
            extents = tuple(self.shape[dim] for dim in dims)
            for dim, index in zip(dims, indexing.unflatten(flat, extents), strict=True):
                position[dim] = index
        return tuple(position)

    def offset(self, position: Position) -> Index:
        kept = tuple(ZERO if dim in self.reduced else index for dim, index in enumerate(position))
        return address(self.buffer, kept)

    def element(self, elements: Elements, position: Position) -> Scalar:
        return elements.fill(self.buffer, self.value, position)


@attrs.define(eq=False)
class PlannedNest:
    rows: Size
    sweeps: list[list[Task]] = attrs.Factory(list)


class Placement:
    """Puts each task into the first nest where its inputs are ready, or else into a new one.

    Its choices suit a CPU. For another machine, a subclass replaces `arranged`, `preferred_split`,
    `rows_suit` and `may_share`.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        stored: Mapping[SSAValue, Buffer | ScalarOperand],
        shape_env: ShapeEnv,
    ) -> None:
        self._stored, self._shape_env = stored, shape_env
        self._row_counts = [task.rows(task.split) for task in tasks if task.is_pinned]
        self.nests: list[PlannedNest] = []
        # The task that fills each buffer, with the numbers of its nest and sweep.
        self.homes: dict[Buffer, tuple[Task, int, int]] = {}
        # The nests that read each buffer.
        self.readers: dict[Buffer, set[int]] = {}
        for task in tasks:
            self._place(task)

    @staticmethod
    def arranged(reduction: Task, shape_env: ShapeEnv) -> Task:
        """Turns a reduction across rows into one within rows, where that is quicker."""
        count, work = map(shape_env.hint, (reduction.buffer.length, reduction.width(0)))
        is_innermost = reduction.order[-1] in reduction.reduced
        if is_innermost and (count >= _MIN_TOTALS or work < PARALLEL_WORK):
            return reduction.pinned(Kind.WITHIN_ROWS)
        return reduction

    def is_large(self, task: Task) -> bool:
        return self._shape_env.hint(task.width(0)) >= PARALLEL_WORK

    def _place(self, task: Task) -> None:
        preferred = self._split_of_reduction(task)
        if preferred is None:
            preferred = self.preferred_split(task)
        task.split = preferred
        inputs = {buffer for buffer, _ in self._loads(task)}
        homes = [self.homes[buffer] for buffer in inputs]
        # A reduction across rows is complete only after its nest.
        ready = (at + 1 if source.kind is Kind.ACROSS_ROWS else at for source, at, _ in homes)
        first = max(ready, default=0)
        for at in range(first, len(self.nests)):
            split = next((s for s in task.splits if task.rows(s) == self.nests[at].rows), None)
            if split is not None and (split == preferred or self.rows_suit(task, split)):
                task.split = split
                if self._join(task, at):
                    break
        else:
            task.split, at = preferred, len(self.nests)
            self.nests.append(PlannedNest(task.rows(preferred), [[task]]))
            self.homes[task.buffer] = task, at, 0
        for buffer in inputs:
            self.readers.setdefault(buffer, set()).add(at)

    def rows_suit(self, task: Task, split: int) -> bool:
        """Rows that are too few would leave threads idle, and too short ones vector lanes."""
        rows, width = map(self._shape_env.hint, (task.rows(split), task.width(split)))
        return not self.is_large(task) or (rows >= _MIN_ROWS and width >= _SHORTEST_ROW)

    def _split_of_reduction(self, task: Task) -> int | None:
        """The rows of a reduction come first, so that it can join."""
        if task.is_pinned:
            return task.split
        for split in task.splits:
            if task.rows(split) != 1 and task.rows(split) in self._row_counts:
                return split
        return None

    def preferred_split(self, task: Task) -> int:
        hint = self._shape_env.hint
        suitable = [
            split
            for split in task.splits
            if hint(task.rows(split)) >= _MIN_ROWS and hint(task.width(split)) >= _SHORTEST_ROW
        ]
        # Rows that are not reduced need no partial results.
        unreduced = [s for s in suitable if not set(task.order[:s]) & set(task.reduced)]
        return max(unreduced or suitable, default=0)

    def may_share(self, rows: Size, tasks: Sequence[Task]) -> bool:
        """Whether tasks may share a nest in which each row is the work of one thread."""
        return rows != 1 or not any(map(self.is_large, tasks))

    def _variables(self, task: Task) -> tuple[Index, Index]:
        row, column = Variable("row", task.rows(task.split)), Variable("i", task.width(task.split))
        return indexing.of(row), indexing.of(column)

    def reads(self, task: Task) -> list[tuple[Buffer, Index]]:
        elements = Elements(self._stored)
        task.element(elements, task.position(*self._variables(task)))
        return loads_in(elements.scalars)

    def _loads(self, task: Task) -> list[tuple[Buffer, Index]]:
        """What a task reads of what other tasks store."""
        return [(buffer, offset) for buffer, offset in self.reads(task) if buffer in self.homes]

    def _join(self, task: Task, at: int) -> bool:
        nest, width, earliest = self.nests[at], task.width(task.split), 0
        row = self._variables(task)[0]
        for buffer, offset in self._loads(task):
            source, home, sweep = self.homes[buffer]
            if home != at:
                continue
            written = source.offset(source.position(*self._variables(source)))
            if nest.rows != 1:
                length = sizes.quotient(buffer.length, nest.rows)
                if length is None or any(x.divide(length)[0] != row for x in (offset, written)):
                    return False
            # In the sweep that stores an element, it is still at hand.
            same_element = offset == written and source.width(source.split) == width
            at_hand = source.kind is Kind.POINTWISE and same_element
            earliest = max(earliest, sweep if at_hand else sweep + 1)
        sweep = self._sweep_for(nest, width, earliest)
        # Threads can divide a row only while it takes a single sweep and has no totals.
        tasks = [task, *(each for others in nest.sweeps for each in others)]
        divisible = sweep == 0 and all(t.kind is not Kind.WITHIN_ROWS for t in tasks)
        if not (divisible and len(nest.sweeps) == 1) and not self.may_share(nest.rows, tasks):
            return False
        if sweep == len(nest.sweeps):
            nest.sweeps.append([])
        nest.sweeps[sweep].append(task)
        self.homes[task.buffer] = task, at, sweep
        return True

    @staticmethod
    def _sweep_for(nest: PlannedNest, width: Size, earliest: int) -> int:
        widths = (tasks[0].width(tasks[0].split) for tasks in nest.sweeps[earliest:])
        return next((at for at, w in enumerate(widths, earliest) if w == width), len(nest.sweeps))
