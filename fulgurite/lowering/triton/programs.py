"""Turns each tiled nest into the code of one GPU program, which computes on tiles."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from xdsl.ir import Block, SSAValue

from fulgurite.dialects import loop, low
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.loop import COMBINERS, Affine, dtype_of, indices, shape_of, value_type
from fulgurite.dialects.low import LowOp
from fulgurite.ir import functions, sizes
from fulgurite.ir.op import Effect
from fulgurite.ir.sizes import Size
from fulgurite.lowering.loops.accesses import WRITES, buffers_of, find, known_length, privatize
from fulgurite.lowering.loops.emitter import Emitter, identity, loop_body, named
from fulgurite.lowering.triton.tiling import Kept, count_tiles, is_divisible, kept_by, levels

_REDUCED_DIMS = {Kept.ROWS: (1,), Kept.COLUMNS: (0,), Kept.NEITHER: (1, 0)}


class _Axis(NamedTuple):
    # 0 for rows and 1 for columns.
    dim: int
    extent: Size
    side: int
    programs: Size

    @staticmethod
    def of(op: LowOp, dim: int) -> "_Axis":
        if None in (axis := _Axis(dim, op.literals[0], op.arg("tile"), op.arg("programs"))):
            raise low.unsupported(op, "a loop that states no tile and programs")
        return axis

    @property
    def is_looped(self) -> bool:
        return self.programs != count_tiles(self.extent, self.side)


def distribute(kernel: Kernel) -> None:
    for nest in find(low.implementation(kernel, loop.kernel), loop.nest):
        rows, _ = levels(nest)
        for alloc in find(nest, loop.alloc):
            if alloc.parent_op() is not rows:
                raise low.unsupported(alloc, "a buffer for each element")
            length, (private,) = known_length(alloc.results[0], alloc), alloc.results
            count = sizes.product((length, rows.literals[0]))
            shared = Emitter(nest).alloc((count,), dtype_of(private))
            privatize(private, shared, rows.body.args[0], length)
        program = _Program(nest)
        if program.count != 0:
            Emitter(nest).op(loop.spawn, (program.count,), nest.arg("warps"), body=program.build())
        functions.replace_op(nest, ())


class _Program:
    """A reduction accumulates a whole tile, and threads exchange values only once, at its end."""

    def __init__(self, nest: LowOp) -> None:
        self._rows, columns = levels(nest)
        self._row = _Axis.of(self._rows, 0)
        self._columns = {op: _Axis.of(op, 1) for op in columns}
        across = {axis.programs for axis in self._columns.values()} or {1}
        if across != {1} and not is_divisible(self._rows):
            raise low.unsupported(nest, "several programs for a row that has several passes")
        self._programs = self._row.programs, across.pop()
        self.count = sizes.product(self._programs)
        self._stored = buffers_of(find(nest, *WRITES))
        self._block, self._program = loop_body("program")
        self._out = Emitter(self._block)
        # What has become of each value of the nest, and the axes along which that varies.
        self._values: dict[SSAValue, SSAValue] = {}
        self._axes: dict[SSAValue, frozenset[_Axis]] = {}
        self._positions: dict[_Axis, SSAValue] = {}
        self._masks: dict[_Axis, SSAValue] = {}
        # The current tile of each reduction, by its `loop.accumulate` or its loop's result.
        self._running: dict[Hashable, SSAValue] = {}

    def build(self) -> Block:
        for op, axis in self._columns.items():
            if not axis.is_looped:
                self._place(op, axis, self._first(axis))
        for op in find(self._rows, loop.owner):
            self._values[op.results[0]] = self._out.index(self._owner(op))
        outer = self._start(self._rows, Kept.COLUMNS, Kept.NEITHER)
        self._walk(self._rows, self._row, outer, lambda: self._ops(self._rows, {self._row}))
        self._finish(outer)
        return self._block

    def _number_along(self, dim: int) -> Sequence[Any]:
        """The atom, if any, that numbers the programs along an axis. Neighbours share rows."""
        if self._programs[dim] == 1:
            return ()
        if self._programs[1 - dim] == 1:
            return (self._program,)
        return (("rem" if dim else "div", indices.of(self._program), self._programs[1]),)

    def _first(self, axis: _Axis) -> Affine:
        return 0, *((atom, axis.side) for atom in self._number_along(axis.dim))

    def _owner(self, op: LowOp) -> Affine:
        dims = {int(variable is not self._rows.body.args[0]) for variable in op.operands}
        atoms = self._number_along(*dims) if len(dims) == 1 else [self._program] * bool(dims)
        return 0, *((atom, 1) for atom in atoms)

    def _place(self, op: LowOp, axis: _Axis, first: Affine) -> None:
        """Gives the loop's variable its positions, from `first` on."""
        if axis.is_looped or axis not in self._positions:
            shape = (1, axis.side) if axis.dim else (axis.side, 1)
            steps = self._out.value(loop.range_, axis.dim, type=value_type(None, shape))
            positions = steps if first == indices.ZERO else self._out.index((*first, (steps, 1)))
            self._positions[axis] = named(positions, "column" if axis.dim else "row")
            self._axes[positions] = frozenset([axis])
            if axis.extent == 0 or sizes.quotient(axis.extent, axis.side) is None:
                test = value_type(torch.bool, shape)
                mask = self._out.value(loop.below, indices.of(positions), axis.extent, type=test)
                self._masks[axis] = named(mask, "mask")
        self._values[op.body.args[0]] = self._positions[axis]

    def _walk(
        self, op: LowOp, axis: _Axis, reductions: Sequence[Hashable], emit: Callable[[], None]
    ) -> None:
        """What `emit` emits runs for each of this program's tiles along `axis`."""
        if not axis.is_looped:
            self._place(op, axis, self._first(axis))
            return emit()
        outside, carried = self._out, [self._running[key] for key in reductions]
        body, first = loop_body("tile", carried)
        self._out = Emitter(body)
        self._running.update(
            zip(reductions, (named(x, "running") for x in body.args[1:]), strict=True)
        )
        self._place(op, axis, indices.of(first))
        emit()
        given = [self._running[key] for key in reductions]
        step = sizes.normalize(axis.programs * axis.side)
        arguments = {"start": self._first(axis), "step": step, "carried": carried}
        made = outside.loop(loop.for_, axis.extent, body, given, **arguments)
        self._running.update(zip(reductions, made.results, strict=True))
        self._out = outside

    def _ops(self, around: LowOp, axes: set[_Axis]) -> None:
        for op in low.ops_in(around.body):
            if op in self._columns:
                self._pass(op)
            elif op.operator is loop.store:
                buffer, index, value, mask = op.args
                index, mask = self._address(buffer, index), self._mask(axes, mask)
                self._out.op(loop.store, buffer, index, self._value(value), mask)
            elif op.operator is loop.scatter:
                self._scatter(op, axes)
            elif op.operator is loop.accumulate:
                dims = _REDUCED_DIMS[kept_by(op, self._rows)]
                self._add(op, op.args[2], op.args[3], [x for x in axes if x.dim in dims])
            elif op.operator not in (loop.yield_, loop.owner):
                self._values[op.results[0]] = self._compute(op)

    def _scatter(self, op: LowOp, axes: set[_Axis]) -> None:
        buffer, index, value, reduction, chosen, extent, mask = op.args
        shape = self._row.side, max((axis.side for axis in axes if axis.dim), default=1)
        # Each iteration counts, also where neither the value nor the index varies.
        type = value_type(dtype_of(value), shape)
        value = self._out.value(loop.broadcast, self._value(value), type=type)
        rest = reduction, self._value(chosen), extent, self._mask(axes, mask)
        self._out.op(loop.scatter, buffer, self._index(index), value, *rest)

    def _pass(self, op: LowOp) -> None:
        """A loop over the columns."""
        axis, within = self._columns[op], self._start(op, Kept.ROWS)
        totals = list(zip(op.results, loop.yielded(op), op.arg("reductions"), strict=True))
        for result, _, reduction in totals:
            self._start_running(result, reduction, dtype_of(result), axis)

        def emit() -> None:
            self._ops(op, {self._row, axis})
            for result, term, reduction in totals:
                self._add(result, term, reduction, [axis])

        self._walk(op, axis, [*find(op, loop.accumulate), *op.results], emit)
        for result, _, reduction in totals:
            total = self._reduced(result, reduction, (1,), dtype_of(result))
            self._values[result], self._axes[total] = total, frozenset([self._row])
        self._finish(within)

    def _column_of(self, op: LowOp) -> _Axis | None:
        return self._columns.get(next(low.parents(op)))

    def _start(self, around: LowOp, *kept: Kept) -> list[LowOp]:
        ops = [op for op in find(around, loop.accumulate) if kept_by(op, self._rows) in kept]
        for op in ops:
            self._start_running(op, op.args[3], dtype_of(op.args[2]), self._column_of(op))
        return ops

    def _start_running(
        self, key: Hashable, reduction: str, dtype: torch.dtype, column: _Axis | None
    ) -> None:
        # Threads exchange whole registers.
        widened = dtype if dtype.itemsize >= 4 else torch.int32
        shape = self._row.side, column.side if column else 1
        self._running[key] = self._out.constant(identity(reduction, dtype), widened, shape)

    def _add(self, key: Hashable, term: SSAValue, reduction: str, axes: Iterable[_Axis]) -> None:
        if key not in self._running:
            raise low.unsupported(key, "a reduction that has one term for each element")  # pyright: ignore
        old = self._running[key]
        new = self._out.apply(
            COMBINERS[reduction], old, self._out.cast(self._value(term), dtype_of(old))
        )
        mask = self._mask(axes)
        self._running[key] = new if mask is None else self._out.apply("where", mask, new, old)

    def _reduced(
        self, key: Hashable, reduction: str, dims: Sequence[int], dtype: torch.dtype
    ) -> SSAValue:
        x = self._running[key]
        for dim in (dim for dim in dims if shape_of(x)[dim] > 1):
            x = self._out.reduce(x, reduction, dim)
        return named(self._out.cast(x, dtype), "total")

    def _finish(self, ops: Sequence[LowOp]) -> None:
        for op in ops:
            (buffer, index, _, reduction), kept = op.args, kept_by(op, self._rows)
            column, dims = self._column_of(op), _REDUCED_DIMS[kept]
            if kept is Kept.COLUMNS and column and column.is_looped:
                raise low.unsupported(op, "keeping columns of which a program has several tiles")
            total = self._reduced(op, reduction, dims, dtype_of(buffer))
            mask = self._mask(axis for axis in (self._row, column) if axis and axis.dim not in dims)
            self._out.op(loop.store, buffer, self._index(index), total, mask)

    def _value(self, old: SSAValue) -> SSAValue:
        return self._values.get(old, old)

    def _axes_of(self, values: Iterable[SSAValue]) -> frozenset[_Axis]:
        return frozenset[_Axis]().union(*(self._axes.get(value, ()) for value in values))

    def _mask(self, axes: Iterable[_Axis], test: SSAValue | None = None) -> SSAValue | None:
        """Whether a position along `axes` exists, and `test` holds there."""
        masks = [self._masks[axis] for axis in sorted(axes) if axis in self._masks]
        return self._out.all_of([*masks, self._value(test)] if test else masks)

    def _address(self, buffer: SSAValue, index: Affine) -> Affine:
        if len(index) == 1 and self._row.extent == 1 and buffer in self._stored:
            # A total is a tile, so a load that is to be replaced by it has to be one too.
            return *index, (self._positions[self._row], 1)
        return self._index(index)

    def _index(self, index: Affine) -> Affine:
        return index[0], *((self._atom(atom), factor) for atom, factor in index[1:])

    def _atom(self, atom: Any) -> SSAValue:
        if type(atom) is not tuple:
            return self._value(atom)
        # A value of its own, which `loop-cse` can share.
        dividend = self._index(atom[1])
        value = self._out.index((0, ((atom[0], dividend, atom[2]), 1)))
        self._axes[value] = self._axes_of(indices.values_in(dividend))
        return value

    def _compute(self, op: LowOp) -> SSAValue:
        axes, out = self._axes_of(map(self._value, op.operands)), self._out
        if op.operator is loop.load:
            buffer, index, mask = op.args
            index = self._address(buffer, index)
            axes |= self._axes_of(indices.values_in(index))
            value = out.load(buffer, index, self._mask(axes, mask))
        elif op.operator is loop.index:
            value = out.index(self._index(op.args[0]), dtype_of(op.results[0]))
        elif op.operator is loop.check:
            x, holds, mask = op.args
            x, holds = self._value(x), self._value(holds)
            type = value_type(dtype_of(x), loop.common_shape((x, holds)))
            value, axes = (
                out.value(loop.check, x, holds, self._mask(axes, mask), type=type),
                self._axes_of((x, holds)),
            )
        elif (
            op.operator.effect is Effect.NONE
            and len(op.results) == 1
            and not shape_of(op.results[0])
        ):
            operands = list(map(self._value, op.operands))
            type = value_type(dtype_of(op.results[0]), loop.common_shape(operands))
            copy = op.create(operands=operands, result_types=[type], properties=dict(op.properties))
            value = out.insert(copy).results[0]
        else:
            raise low.unsupported(op, "this op in a nest")
        self._axes[value] = axes
        return value
