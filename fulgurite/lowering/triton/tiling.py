"""How the rows and columns of a nest are shared among programs. A heuristic, with no tuning."""

import enum

from fulgurite.dialects import loop, low
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.low import LowOp
from fulgurite.ir import sizes
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.lowering.loops.accesses import WRITES, find, loops_in, offset_of, variable
from fulgurite.lowering.triton.description import MIN_PROGRAMS, fits_on_chip, is_transposed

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
    """The axis that remains after a `loop.accumulate`."""

    ROWS = enum.auto()
    COLUMNS = enum.auto()
    NEITHER = enum.auto()


def levels(nest: LowOp) -> tuple[LowOp, list[LowOp]]:
    """The loop over rows, and those over columns. This target's tiles have two dimensions."""
    ops = low.ops_in(nest.body)
    columns = loops_in(ops[0]) if len(ops) == 1 and ops[0].regions else None
    if columns is None or ops[0].results or any(map(loops_in, columns)):
        raise low.unsupported(nest, "a nest other than one loop with loops of one level inside")
    for op in (*ops, *columns):
        if op.operator is not loop.parallel or op.args[1:3] != [(0,), ()]:
            raise low.unsupported(op, "tiling a loop that is serial or has a start or a stop")
    return ops[0], columns


def kept_by(op: LowOp, rows: LowOp) -> Kept:
    varying = {x for x in loop.indices.values_in(op.args[1]) if loop.extent_of(x) is not None}
    if len(varying) > 1:
        raise low.unsupported(op, "a reduction that keeps both rows and columns")
    if not varying:
        return Kept.NEITHER
    return Kept.ROWS if rows.body.args[0] in varying else Kept.COLUMNS


def count_tiles(extent: Size, side: int) -> Size:
    return sizes.call("floordiv", extent + side - 1, side)


def tile(kernel: Kernel) -> None:
    for nest in find(low.implementation(kernel, loop.kernel), loop.nest):
        tile_nest(nest, kernel.shape_env)


def tile_nest(nest: LowOp, shape_env: ShapeEnv) -> None:
    def likely(size: Size) -> int:
        return max(shape_env.hint(size), _MIN_SYMBOLIC if sizes.is_symbolic(size) else 1)

    outer, inner = levels(nest)
    kept = {kept_by(op, outer) for op in find(nest, loop.accumulate)}
    extent, widths = outer.literals[0], [op.literals[0] for op in inner] or [1]
    height, row = likely(extent), variable(outer.body.args[0]).key
    transposes = any(is_transposed(offset_of(load), row) for load in find(nest, loop.load))
    divides_rows = is_divisible(outer)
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

    row_programs, column_programs = count_tiles(extent, rows), 1
    if divides_rows:
        column_programs = count_tiles(widths[0], columns[widths[0]])
    if Kept.COLUMNS in kept:
        beside = count_tiles(likely(widths[0]), columns[widths[0]]) if divides_rows else 1
        row_programs = _fewer(row_programs, _MAX_WARPS // warps // beside)
    elif kept and divides_rows:
        column_programs = _fewer(column_programs, _MAX_WARPS // warps // count_tiles(height, rows))
    nest.update(warps=warps)
    outer.update(tile=rows, programs=row_programs)
    for op in inner:
        op.update(tile=columns[op.literals[0]], programs=column_programs)


def is_divisible(rows: LowOp) -> bool:
    """Whether several programs can share a row, since its elements do not depend on each other."""
    inner, writes = loops_in(rows), any(op.operator in WRITES for op in low.ops_in(rows.body))
    return not inner or (len(inner) == 1 and not inner[0].results and not writes)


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
