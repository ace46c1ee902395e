"""How the scores are cut into strips and tiles. A heuristic, with no tuning."""

from collections.abc import Iterable, Sequence

import attrs
from xdsl.ir import Block, SSAValue

from fulgurite.analysis import indexing
from fulgurite.analysis.indexing import Variable
from fulgurite.analysis.tiles import Kept, Sink, Tiling
from fulgurite.dialects.prim.base import HALVES
from fulgurite.ir import sizes
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.ir.value import Value
from fulgurite.lowering.loops.accesses import encoded
from fulgurite.lowering.loops.elements import Position
from fulgurite.lowering.loops.emitter import Emitter
from fulgurite.lowering.triton.scores.values import Span
from fulgurite.lowering.triton.tiling import count_tiles

# Four warps share one instruction of an H100's tensor cores, on 64 rows.
WARPS = 4
# `tl.dot` takes no shorter side.
_SHORTEST = 16
# Without tensor cores, a thread holds whole lines of both factors, and these would spill.
_ON_TENSOR_CORES = (64, 64), (64, 32), (32, 32)
# Rows then share nothing, so each gets a program.
_WITHOUT_MATMULS = 1, 4096
# The bytes of sums and scores that leave a thread enough of its 255 registers for all else.
_REGISTER_BYTES = 32 * WARPS * 160 * 4
# Any GPU with tensor cores for bf16 has this much shared memory for a program.
_SHARED_BYTES = 96 * 1024
# Triton loads this many tiles ahead.
_STAGES = 3


@attrs.frozen
class Strips:
    """Tiles are `height` along the side that a strip owns, and `width` along the other."""

    batch: Sequence[Variable]
    own: Variable
    other: Variable
    owns_rows: bool
    height: int
    width: int
    shape_env: ShapeEnv

    @property
    def count(self) -> Size:
        """In each matrix."""
        return count_tiles(self.own.extent, self.height)

    @property
    def tiles(self) -> Size:
        """In each strip."""
        return count_tiles(self.other.extent, self.width)

    def down(self, strip: SSAValue) -> Span:
        return Span(self.own, self.height, (0, (strip, self.height)))

    def across(self, tile: SSAValue) -> Span:
        return Span(self.other, self.width, (0, (tile, self.width)))

    def depth(self, factor: SSAValue) -> Span:
        """The whole last dimension of a matmul's operand."""
        extent = Value(factor).shape[-1]
        return Span(Variable("depth", extent), _covering(extent, self.shape_env))

    def at(self, *last: Variable) -> Position:
        return tuple(map(indexing.of, (*self.batch, *last)))

    def at_scores(self, is_reduced: bool = False) -> Position:
        """The position of a score, or of the strip's reduction over it."""
        sides = indexing.of(self.own), indexing.ZERO if is_reduced else indexing.of(self.other)
        return *self.at(), *(sides if self.owns_rows else sides[::-1])


def choose_strips(tiling: Tiling, sinks: Sequence[Sink], kept: Kept, shape_env: ShapeEnv) -> Strips:
    def bytes_in_a_row(factors: Iterable[SSAValue], least: int = 0) -> int:
        found = map(Value, factors)
        return sum(_covering(x.shape[-1], shape_env) * max(x.dtype.itemsize, least) for x in found)

    owns_rows = kept is Kept.ROWS
    own, other = Variable("row", tiling.rows), Variable("column", tiling.columns)
    held, visited = ({matmul[n] for matmul in tiling.matmuls} for n in (1, 2))
    if not owns_rows:
        own, other, held, visited = other, own, visited, held
    factors = [sink.factor for sink in sinks if sink.factor]
    sums, scores = (
        bytes_in_a_row(factors, 4),
        sum(Value(x.value).dtype.itemsize for x in tiling.matmuls),
    )
    streamed = _STAGES * bytes_in_a_row(visited.union(factors))

    def fits(height: int, width: int) -> bool:
        in_registers = height * (sums + width * scores)
        in_shared = height * bytes_in_a_row(held) + width * streamed
        return in_registers <= _REGISTER_BYTES and in_shared <= _SHARED_BYTES

    is_half = all(Value(x).dtype in HALVES for x in (*held, *factors))
    candidates = [*_ON_TENSOR_CORES * is_half, (32, _SHORTEST)]
    candidates = candidates if tiling.matmuls else [_WITHOUT_MATMULS]
    height, width = next((x for x in candidates if fits(*x)), (_SHORTEST, _SHORTEST))
    height, width = (
        side if sizes.is_symbolic(extent) else min(side, _covering(extent, shape_env))
        for side, extent in ((height, own.extent), (width, other.extent))
    )
    batch = [Variable(f"batch{dim}", size) for dim, size in enumerate(tiling.batch)]
    return Strips(batch, own, other, owns_rows, height, width, shape_env)


def _covering(extent: Size, shape_env: ShapeEnv) -> int:
    """The shortest side of a tile that is known to hold it."""
    side = max(1 << (shape_env.hint(extent) - 1).bit_length(), _SHORTEST)
    return next(side << n for n in range(64) if shape_env.proves_at_most(extent, side << n))


def numbered(block: Block, program: SSAValue, *variables: Variable) -> dict[Variable, SSAValue]:
    """Gives each program a setting of the variables. The last one varies fastest."""
    extents = tuple(variable.extent for variable in variables)
    places = indexing.unflatten(indexing.of(Variable("program", sizes.product(extents))), extents)
    return {
        variable: Emitter(block).index(encoded(place, lambda _: program))
        for variable, place in zip(variables, places, strict=True)
    }
