"""Loop fusion: which nest, and which pass over its rows, computes each stored value."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs
from xdsl.ir import SSAValue

from fulgurite.analysis import indexing
from fulgurite.analysis.indexing import ZERO, Index, Variable
from fulgurite.analysis.lookups import is_sparse_scatter
from fulgurite.ir import sizes
from fulgurite.ir.op import Op
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Shape, Size
from fulgurite.lowering.loops.elements import Elements, Position, address, row_and_column
from fulgurite.lowering.loops.form import Buffer, Scalar, ScalarOperand, loads_in

# In elements: less work than this is not worth a second thread.
PARALLEL_WORK = 32768
_SHORTEST_ROW, _MIN_ROWS, _MIN_RESULTS = 64, 8, 4


class Kind(enum.Enum):
    POINTWISE = enum.auto()
    WITHIN_ROWS = enum.auto()
    ACROSS_ROWS = enum.auto()
    # It reduces into a buffer that an earlier statement has filled.
    SCATTER = enum.auto()
    # It steps along the first dimension of a row, and reads what the step before has stored.
    SCAN = enum.auto()


@attrs.define(eq=False)
class Statement:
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
    scatter: Op | None = None
    # Whether a scan steps from the last element to the first.
    reverse: bool = False
    # Whether it reduces each step of a scan by itself, in the scan's nest.
    is_by_steps: bool = False
    # Whether it is a scan, or may share a row with one, or reads what those have stored.
    follows_scans: bool = False

    def rows(self, split: int) -> Size:
        return sizes.product(self.shape[dim] for dim in self.order[:split])

    def width(self, split: int) -> Size:
        return sizes.product(self.shape[dim] for dim in self.order[split:])

    @property
    def splits(self) -> Sequence[int]:
        return [self.split] if self.is_pinned else range(len(self.order) + 1)

    @property
    def needs_whole_rows(self) -> bool:
        return self.kind in (Kind.WITHIN_ROWS, Kind.SCAN) or self.is_by_steps

    def pinned(self, kind: Kind, *, reduced_first: bool = False) -> "Statement":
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

    def write(self, elements: Elements, position: Position) -> "Write":
        place, chosen = (
            elements.chosen(self.scatter, position) if self.scatter else (position, None)
        )
        return Write(self, self.offset(place), self.element(elements, position), chosen)


class Write(NamedTuple):
    statement: Statement
    offset: Index
    value: Scalar
    # A scatter's checked index.
    chosen: Scalar | None


@attrs.define(eq=False)
class PlannedNest:
    rows: Size
    passes: list[list[Statement]] = attrs.Factory(list)


class LoopFusion:
    """Puts each statement into the first nest where its inputs are ready, or else into a new one.

    Its choices suit a CPU. For another target, a subclass replaces `arranged`, `preferred_split`,
    `rows_suit`, `row_of`, `may_share` and `stands_alone`.
    """

    def __init__(
        self,
        statements: Sequence[Statement],
        stored: Mapping[SSAValue, Buffer | ScalarOperand],
        shape_env: ShapeEnv,
    ) -> None:
        self._stored, self._shape_env = stored, shape_env
        self._row_counts = [
            statement.rows(statement.split) for statement in statements if statement.is_pinned
        ]
        self._edge_counts = {x.rows(x.split) for x in statements if x.scatter}
        self.nests: list[PlannedNest] = []
        # The statement that fills each buffer, with the numbers of its nest and pass.
        self.homes: dict[Buffer, tuple[Statement, int, int]] = {}
        # The nests that read each buffer.
        self.readers: dict[Buffer, set[int]] = {}
        self._reads: dict[tuple[Buffer, Kind, int], list[tuple[Buffer, Index]]] = {}
        self._positions: dict[tuple[Buffer, Index], Position] = {}
        # Scans come last and start a nest, in which all that they need is ready.
        for statement in statements:
            if not statement.follows_scans:
                self._place(statement, 0)
        start = len(self.nests)
        for statement in statements:
            if statement.follows_scans:
                self._place(statement, start)

    @staticmethod
    def arranged(reduction: Statement, shape_env: ShapeEnv) -> Statement:
        """Turns a reduction across rows into one within rows, where that is quicker."""
        count, work = map(shape_env.hint, (reduction.buffer.length, reduction.width(0)))
        is_innermost = reduction.order[-1] in reduction.reduced
        if is_innermost and (count >= _MIN_RESULTS or work < PARALLEL_WORK):
            return reduction.pinned(Kind.WITHIN_ROWS)
        return reduction

    def is_large(self, statement: Statement) -> bool:
        return self._shape_env.hint(statement.width(0)) >= PARALLEL_WORK

    def _place(self, statement: Statement, start: int) -> None:
        preferred = self._split_of_reduction(statement)
        if preferred is None:
            preferred = self.preferred_split(statement)
        statement.split = preferred
        inputs = {buffer for buffer, _ in self._loads(statement)}
        homes = [self.homes[buffer] for buffer in inputs]
        # These are complete only after their nest.
        late = Kind.ACROSS_ROWS, Kind.SCATTER
        first = max((number + (source.kind in late) for source, number, _ in homes), default=0)
        if statement.scatter:
            first = max(first, self.homes[statement.buffer][1] + 1)
        # In a scatter's own nest, each row's values need no more than a row's memory.
        is_on_edges = statement.rows(preferred) in self._edge_counts
        for number in range(max(first, start), len(self.nests)):
            split = next(
                (s for s in statement.splits if statement.rows(s) == self.nests[number].rows), None
            )
            if split is None:
                continue
            if split == preferred or (not is_on_edges and self.rows_suit(statement, split)):
                statement.split = split
                if self._join(statement, number):
                    break
        else:
            statement.split, number = preferred, len(self.nests)
            self.nests.append(PlannedNest(statement.rows(preferred), [[statement]]))
            self.homes[statement.buffer] = statement, number, 0
        for buffer in inputs:
            self.readers.setdefault(buffer, set()).add(number)

    def rows_suit(self, statement: Statement, split: int) -> bool:
        """Rows that are too few would leave threads idle, and too short ones vector lanes."""
        rows, width = map(self._shape_env.hint, (statement.rows(split), statement.width(split)))
        return not self.is_large(statement) or (rows >= _MIN_ROWS and width >= _SHORTEST_ROW)

    def _split_of_reduction(self, statement: Statement) -> int | None:
        """The rows of a reduction come first, so that it can join."""
        if statement.is_pinned:
            return statement.split
        for split in statement.splits:
            if statement.rows(split) != 1 and statement.rows(split) in self._row_counts:
                return split
        return None

    def preferred_split(self, statement: Statement) -> int:
        hint = self._shape_env.hint
        suitable = [
            split
            for split in statement.splits
            if hint(statement.rows(split)) >= _MIN_ROWS
            and hint(statement.width(split)) >= _SHORTEST_ROW
        ]
        # Rows that are not reduced need no partial results.
        unreduced = [s for s in suitable if not set(statement.order[:s]) & set(statement.reduced)]
        return max(unreduced or suitable, default=0)

    def may_share(self, rows: Size, statements: Sequence[Statement]) -> bool:
        """Whether statements may share a nest in which each row is the work of one thread."""
        return rows != 1 or not any(map(self.is_large, statements))

    def stands_alone(self, statement: Statement) -> bool:
        """Threads share a sparse scatter by where it writes, which may be very uneven."""
        op = statement.scatter
        return (
            op is not None and self.is_large(statement) and is_sparse_scatter(op, self._shape_env)
        )

    def _variables(self, statement: Statement) -> tuple[Index, Index]:
        row, column = (
            Variable("row", statement.rows(statement.split)),
            Variable("i", statement.width(statement.split)),
        )
        return indexing.of(row), indexing.of(column)

    def reads(self, statement: Statement) -> list[tuple[Buffer, Index]]:
        if (key := (statement.buffer, statement.kind, statement.split)) not in self._reads:
            elements = Elements(self._stored)
            statement.write(elements, statement.position(*self._variables(statement)))
            self._reads[key] = loads_in(elements.scalars)
            self._positions |= elements.positions
        return self._reads[key]

    def _loads(self, statement: Statement) -> list[tuple[Buffer, Index]]:
        """What a statement reads of what other statements store."""
        reads = self.reads(statement) if self.homes else ()
        return [(buffer, offset) for buffer, offset in reads if buffer in self.homes]

    def _join(self, statement: Statement, number: int) -> bool:
        nest, width, earliest = self.nests[number], statement.width(statement.split), 0
        if self.stands_alone(statement) or self.stands_alone(nest.passes[0][0]):
            return False
        row = self._variables(statement)[0]
        for buffer, offset in self._loads(statement):
            source, home, row_pass = self.homes[buffer]
            if home != number:
                continue
            written = source.offset(source.position(*self._variables(source)))
            if nest.rows != 1:
                length = sizes.quotient(buffer.length, nest.rows)
                if length is None or written.divide(length)[0] != row:
                    return False
                if self.row_of(buffer, offset, length) != row:
                    return False
            # In the pass that stores an element, it is still at hand.
            same_element = offset == written and source.width(source.split) == width
            at_hand = source.kind is Kind.POINTWISE and same_element
            earliest = max(earliest, row_pass if at_hand else row_pass + 1)
        is_scan = statement.kind is Kind.SCAN
        row_pass = len(nest.passes) if is_scan else self._pass_for(nest, width, earliest)
        # Threads can divide a row only while it takes a single pass and has no row reduction.
        statements = [statement, *(other for others in nest.passes for other in others)]
        divisible = row_pass == 0 and not any(t.needs_whole_rows for t in statements)
        if not (divisible and len(nest.passes) == 1) and not self.may_share(nest.rows, statements):
            return False
        if row_pass == len(nest.passes):
            nest.passes.append([])
        nest.passes[row_pass].append(statement)
        self.homes[statement.buffer] = statement, number, row_pass
        return True

    def row_of(self, buffer: Buffer, offset: Index, length: Size) -> Index:
        """The offset into a part of a `cat` or `pad` leaves the row only where it is not loaded."""
        return row_and_column(buffer, self._positions[buffer, offset], length)[0]

    @staticmethod
    def _pass_for(nest: PlannedNest, width: Size, earliest: int) -> int:
        """A scan has its pass to itself."""
        firsts = (statements[0] for statements in nest.passes[earliest:])
        widths = (None if x.kind is Kind.SCAN else x.width(x.split) for x in firsts)
        return next(
            (number for number, w in enumerate(widths, earliest) if w == width), len(nest.passes)
        )
