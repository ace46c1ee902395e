"""How the rows and columns of a nest are shared among programs. A heuristic, with no tuning."""

import enum
from collections.abc import Mapping

import attrs

from fulgurite.ir import sizes
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.lowering.loops.form import Nest, Partials, Sweep, loads_in
from fulgurite.lowering.triton.machine import (
    MIN_PROGRAMS,
    fits_on_chip,
    is_transposed,
    variables_in,
)

# Eight elements of half precision are the 16 bytes that one thread can load at once.
_ELEMENTS_OF_A_WARP = 32 * 8
_TILE, _LOOPED_TILE = 1024, 2048
# The side of a tile that is enough for whole memory transactions.
_SIDE = 64
# Partial results are worth their traffic only if each stands for this many tiles,
_MIN_STEPS = 4
# and more warps than this cannot run at once.
_MAX_WARPS = 4096
# A symbolic size may be far larger than in the example.
_MIN_SYMBOLIC = 128


class Kept(enum.Enum):
    """The axis that remains after a reduction to partial results."""

    ROWS = enum.auto()
    COLUMNS = enum.auto()
    NEITHER = enum.auto()


@attrs.frozen
class Tiling:
    """A program takes each `row_programs`-th tile of rows, and in them likewise for columns."""

    rows: int
    # For each width of a sweep, the columns in a tile.
    columns: Mapping[Size, int]
    row_programs: Size
    column_programs: Size
    warps: int

    @property
    def programs(self) -> Size:
        return sizes.normalize(self.row_programs * self.column_programs)

    def parts(self, kept: Kept) -> Size:
        """How many programs contribute to each element of a reduction."""
        if kept is Kept.NEITHER:
            return self.programs
        return self.column_programs if kept is Kept.ROWS else self.row_programs


def width_of(sweep: Sweep) -> Size:
    (loop,) = sweep.loops
    return sizes.product(variable.extent for variable in loop.variables)


def kept_axes(nest: Nest) -> dict[Partials, Kept]:
    kept = {}
    for write in (write for sweep in nest.sweeps for write in sweep.loops[0].writes):
        if isinstance(write.target, Partials):
            names = variables_in(write.offset)
            assert len(names) <= 1, "a reduction keeps one axis at most"
            axis = Kept.ROWS if nest.row.key in names else Kept.COLUMNS
            kept[write.target] = axis if names else Kept.NEITHER
    return kept


def count_tiles(extent: Size, side: int) -> Size:
    return sizes.call("floordiv", extent + side - 1, side)


def tile(nest: Nest, shape_env: ShapeEnv) -> Tiling:
    def likely(size: Size) -> int:
        return max(shape_env.hint(size), _MIN_SYMBOLIC if sizes.is_symbolic(size) else 1)

    kept, height = set(kept_axes(nest).values()), likely(nest.row.extent)
    widths = list(map(width_of, nest.sweeps))
    loads = loads_in(scalar for sweep in nest.sweeps for scalar in sweep.loops[0].scalars)
    transposes = any(is_transposed(offset, nest.row.key) for _, offset in loads)
    divides_rows = len(nest.sweeps) == 1 and not nest.sweeps[0].totals
    if divides_rows:
        rows, side = _free_tile(height, likely(widths[0]), kept, transposes)
        columns = {widths[0]: side}
    elif transposes and sum(width != 1 for width in widths) == 1 and not kept:
        # Eight elements of f32 are the least that memory moves at once.
        rows = min(max(_power_above(height) // MIN_PROGRAMS, 8), 32, _power_above(height))
        columns = {w: min(_power_above(likely(w)), 2 * _LOOPED_TILE // rows) for w in widths}
    else:
        looped = _LOOPED_TILE * (1 if height >= 4 * MIN_PROGRAMS else 2)
        columns = {width: _power_above(likely(width)) for width in widths}
        columns |= {w: min(side, looped) for w, side in columns.items() if not fits_on_chip(w)}
        rows = _rows_of_tile(height, max(columns.values()))
    elements = rows * max(columns.values())
    warps = max(min(elements // _ELEMENTS_OF_A_WARP, 8 if elements <= 4096 else 16), 1)

    row_programs, column_programs = count_tiles(nest.row.extent, rows), 1
    if divides_rows:
        column_programs = count_tiles(widths[0], columns[widths[0]])
    if Kept.COLUMNS in kept:
        beside = count_tiles(likely(widths[0]), columns[widths[0]]) if divides_rows else 1
        row_programs = _fewer(row_programs, _MAX_WARPS // warps // beside)
    elif kept and divides_rows:
        column_programs = _fewer(column_programs, _MAX_WARPS // warps // count_tiles(height, rows))
    return Tiling(rows, columns, row_programs, column_programs, warps)


def _power_above(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _rows_of_tile(height: int, columns: int) -> int:
    """Short rows share a program, as far as enough programs remain."""
    for_a_warp, spare = _ELEMENTS_OF_A_WARP // columns, _power_above(height) // MIN_PROGRAMS
    return max(min(_TILE // columns, max(for_a_warp, spare), _power_above(height)), 1)


def _free_tile(height: int, width: int, kept: set[Kept], transposes: bool) -> tuple[int, int]:
    """The rows and columns of a tile, where the elements of a row do not depend on each other."""
    elements = _LOOPED_TILE if kept or transposes else _TILE
    if not kept and height * width < elements * MIN_PROGRAMS // 2:
        elements //= 4
    columns = min(_power_above(width), elements)
    if transposes or Kept.COLUMNS in kept:
        columns = min(columns, max(_SIDE, elements // _power_above(height)))
    # A narrower tile leaves fewer threads idle at the end of each row.
    while height > 1 and columns > 2 * _SIDE and -width % columns > width // 8:
        columns //= 2
    return min(elements // columns, _power_above(height)), columns


def _fewer(tiles: Size, most: int) -> Size:
    """How many programs share `tiles` tiles, if each adds a partial result."""
    return sizes.call("min", count_tiles(tiles, _MIN_STEPS), max(most, 1))
