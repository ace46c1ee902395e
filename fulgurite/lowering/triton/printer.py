"""Prints one loop nest as a Triton kernel."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from fulgurite.ir import sizes
from fulgurite.ir.sizes import Size
from fulgurite.lowering.loops.elements import COMBINERS
from fulgurite.lowering.loops.form import Buffer, Loop, Nest, Partials, Sweep, Total, Write
from fulgurite.lowering.triton import table
from fulgurite.lowering.triton.tiles import Axis, Memory, Tile, Tiles, mask_of, shape_of
from fulgurite.lowering.triton.tiling import Kept, Tiling, count_tiles, kept_axes, width_of
from fulgurite.lowering.triton.writer import Writer

_REDUCED_DIMS = {Kept.ROWS: (1,), Kept.COLUMNS: (0,), Kept.NEITHER: (1, 0)}


class NestPrinter:
    """A reduction accumulates a whole tile, and threads exchange values only once, at its end."""

    def __init__(
        self, writer: Writer, nest: Nest, tiling: Tiling, parts: Mapping[Partials, Buffer]
    ) -> None:
        self._writer, self._nest, self._tiling, self._parts = writer, nest, tiling, parts
        self._kept: dict[object, Kept] = {
            total: Kept.ROWS for sweep in nest.sweeps for total in sweep.totals
        }
        self._kept.update(kept_axes(nest).items())
        self._accumulators: dict[object, str] = {}
        self._row = self._axis("row", 0, nest.row.extent, tiling.rows)
        self._columns = {
            width: self._axis(f"column{at or ''}", 1, width, side)
            for at, (width, side) in enumerate(tiling.columns.items())
        }
        self.memory = Memory(writer, self._row)

    def print(self) -> None:
        writer, tiling, sweeps = self._writer, self._tiling, self._nest.sweeps
        writer.line(f"program = {self._as_index('tl.program_id(0)')}")
        for width, column in self._columns.items():
            if not self._is_looped(width):
                self._place(column, width, self._first(column))
        for sweep in sweeps:
            self._start(sweep, Kept.COLUMNS, Kept.NEITHER)
        with self._walk(self._row, self._nest.row.extent, tiling.row_programs):
            for sweep in sweeps:
                self._sweep(sweep)
        for sweep in sweeps:
            self._finish(sweep, Kept.COLUMNS, Kept.NEITHER)

    @staticmethod
    def _axis(name: str, dim: int, extent: Size, side: int) -> Axis:
        is_whole = extent != 0 and sizes.quotient(extent, side) is not None
        return Axis(name, dim, side, None if is_whole else f"in_{name}")

    def _as_index(self, text: str) -> str:
        return table.convert(text, torch.int32, self._writer.index_dtype)

    def _is_looped(self, width: Size) -> bool:
        return self._tiling.column_programs != count_tiles(width, self._tiling.columns[width])

    def _number_along(self, dim: int) -> str:
        """Which of the programs along an axis this is. Neighbours work on the same rows."""
        counts = self._tiling.row_programs, self._tiling.column_programs
        if counts[dim] == 1:
            return "0"
        if counts[1 - dim] == 1:
            return "program"
        operator = "//" if dim == 0 else "%"
        return f"program {operator} {self._writer.size(self._tiling.column_programs)}"

    def _first(self, axis: Axis) -> str:
        number = self._number_along(axis.dim)
        return number if number == "0" or axis.side == 1 else f"{number} * {axis.side}"

    def _place(self, axis: Axis, extent: Size, first: str) -> None:
        if extent == 1:
            return
        along = ":, None" if axis.dim == 0 else "None, :"
        steps = self._as_index(f"tl.arange(0, {axis.side})[{along}]")
        positions = steps if first == "0" else f"{first} + {steps}"
        self._writer.line(f"{axis.name} = {positions}")
        if axis.mask:
            self._writer.line(f"{axis.mask} = {axis.name} < {self._writer.size(extent)}")

    @contextmanager
    def _walk(self, axis: Axis, extent: Size, programs: Size) -> Iterator[None]:
        """What is printed meanwhile runs for each of this program's tiles along `axis`."""
        if programs == count_tiles(extent, axis.side):
            if axis is self._row:
                self._place(axis, extent, self._first(axis))
            yield
            return
        stop, step = map(self._writer.size, (extent, sizes.normalize(programs * axis.side)))
        first, held = f"first_{axis.name}", dict(self.memory.held)
        with self._writer.loop(f"for {first} in range({self._first(axis)}, {stop}, {step}):"):
            self._place(axis, extent, first)
            yield
        self.memory.held = held

    def _tiles(self, loop: Loop, column: Axis) -> Tiles:
        axes = {self._nest.row.key: self._row} | {each.key: column for each in loop.variables}
        return Tiles(self._writer, self.memory, axes)

    def _sweep(self, sweep: Sweep) -> None:
        (loop,), width = sweep.loops, width_of(sweep)
        self._start(sweep, Kept.ROWS)
        if width != 0 and loop.writes:
            column = self._columns[width]
            with self.memory.sweep(), self._walk(column, width, self._tiling.column_programs):
                tiles = self._tiles(loop, column)
                tiles.compute(loop.scalars)
                for write in loop.writes:
                    self._write(write, tiles, frozenset((self._row, column)))
        self._finish(sweep, Kept.ROWS)

    def _write(self, write: Write, tiles: Tiles, axes: frozenset[Axis]) -> None:
        target, value = write.target, tiles.of(write.value)
        if isinstance(target, Buffer):
            self.memory.store(target, tiles.index(write.offset), value, axes)
            return
        name, dtype = self._accumulators[target], table.accumulated_as(write.value.dtype)
        term = table.convert(value.text, write.value.dtype, dtype)
        combined = table.apply(COMBINERS[target.reduction], dtype, name, term)
        mask = mask_of(axis for axis in axes if axis.dim in _REDUCED_DIMS[self._kept[target]])
        if mask:
            combined = f"tl.where({mask}, {combined}, {name})"
        self._writer.line(f"{name} = {combined}")

    def _reductions(
        self, sweep: Sweep, kept: tuple[Kept, ...]
    ) -> Iterator[tuple[Total | Partials, Write]]:
        for write in sweep.loops[0].writes:
            if not isinstance(write.target, Buffer) and self._kept[write.target] in kept:
                yield write.target, write

    def _start(self, sweep: Sweep, *kept: Kept) -> None:
        shape = shape_of((self._row, self._columns[width_of(sweep)]))
        for target, write in self._reductions(sweep, kept):
            dtype = write.value.dtype
            first = table.identity(target.reduction, dtype)
            name = self._accumulators[target] = self._writer.fresh(target.reduction)
            self._writer.line(
                f"{name} = {table.constant(first, table.accumulated_as(dtype), shape)}"
            )

    def _finish(self, sweep: Sweep, *kept: Kept) -> None:
        column = self._columns[width_of(sweep)]
        for target, write in self._reductions(sweep, kept):
            text, dims = self._accumulators[target], _REDUCED_DIMS[self._kept[target]]
            for axis in (column, self._row):
                if axis.dim in dims and axis.side > 1:
                    combine = COMBINERS[target.reduction]
                    text = f"tl.reduce({text}, {axis.dim}, {combine}, keep_dims=True)"
            text = table.convert(text, table.accumulated_as(write.value.dtype), write.value.dtype)
            # A single number is still a tile.
            remaining = [axis for axis in (self._row, column) if axis.dim not in dims]
            axes = frozenset(remaining or [Axis("single", 0, 1, None)])
            offset = self._tiles(sweep.loops[0], column).index(write.offset)
            buffer, offset = self._destination(target, offset)
            self.memory.store(buffer, offset, Tile(self._writer.name(text), axes), axes)

    def _destination(self, target: Total | Partials, offset: Tile) -> tuple[Buffer, Tile]:
        if isinstance(target, Total):
            return target.buffer, offset
        if target not in self._parts:
            return target.result, offset
        dims = _REDUCED_DIMS[self._kept[target]]
        part = self._number_along(dims[0]) if len(dims) == 1 else "program"
        if target.result.length != 1:
            part = f"{part} * {self._writer.size(target.result.length)} + {offset.text}"
        return self._parts[target], Tile(part, offset.axes)
