"""How kernels are cut into loop nests for a GPU.

Every reduction keeps its rows, its columns or neither, and so is one over the axes of a tile.
"""

from collections.abc import Sequence

import attrs

from fulgurite.analysis.indexing import Index, Remainder, Variable
from fulgurite.ir import sizes
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.lowering.loops.description import TargetDescription
from fulgurite.lowering.loops.form import Buffer
from fulgurite.lowering.loops.loop_fusion import Kind, LoopFusion, Statement

# In elements: the widest row that a program holds in registers.
WIDEST_ON_CHIP = 8192
# Fewer programs than this leave a large GPU partly idle.
MIN_PROGRAMS = 256
_SHORTEST_ROW = 32


def fits_on_chip(width: Size) -> bool:
    return not sizes.is_symbolic(width) and width <= WIDEST_ON_CHIP


def variables_in(index: Index) -> set[str]:
    return {atom.key for atom in index.atoms() if isinstance(atom, Variable)}


def is_transposed(offset: Index, row: str = "row") -> bool:
    """Whether it varies along both axes, and neighbours in memory are in neighbouring rows."""

    def steps_with_row(index: Index) -> bool:
        return any(
            steps_with_row(atom.of) if isinstance(atom, Remainder) else atom.key == row
            for atom, factor in index.terms.items()
            if factor == 1
        )

    return len(variables_in(offset)) == 2 and steps_with_row(offset)


def _needs_dividing(rows: Size, width: Size, shape_env: ShapeEnv) -> bool:
    """Whether a program for each row would leave too much work to too few programs."""
    if rows == 1:
        return not fits_on_chip(width)
    return shape_env.hint(rows) < MIN_PROGRAMS and shape_env.hint(width) > 4 * WIDEST_ON_CHIP


def _keeps_columns(statement: Statement) -> bool:
    columns = statement.order[statement.split :]
    return statement.kind is Kind.ACROSS_ROWS and any(
        dim not in statement.reduced for dim in columns
    )


class TiledLoopFusion(LoopFusion):
    @staticmethod
    def arranged(reduction: Statement, shape_env: ShapeEnv) -> Statement:
        if reduction.order[-1] not in reduction.reduced:
            return reduction.pinned(Kind.ACROSS_ROWS, reduced_first=True)
        within = reduction.pinned(Kind.WITHIN_ROWS)
        rows = within.rows(within.split)
        if not _needs_dividing(rows, within.width(within.split), shape_env):
            return within
        # A reduction to one number can take the rows of any nest.
        return reduction if rows == 1 else reduction.pinned(Kind.ACROSS_ROWS)

    def preferred_split(self, statement: Statement) -> int:
        """One long row, which is aligned whatever the shape, unless rows save loads."""
        offsets = {
            split: [offset for _, offset in self.reads(attrs.evolve(statement, split=split))]
            for split in statement.splits[1:-1]
        }
        # Only tiles with two long sides can both read and write neighbouring elements.
        transposing = [split for split, found in offsets.items() if any(map(is_transposed, found))]
        # What is the same all along a row is loaded, and computed, once for it.
        repeating = [
            split
            for split, found in offsets.items()
            if {"row"} in map(variables_in, found)
            and self._shape_env.hint(statement.width(split)) >= _SHORTEST_ROW
        ]
        return min(transposing, default=max(repeating, default=0))

    def rows_suit(self, statement: Statement, split: int) -> bool:
        return True

    def row_of(self, buffer: Buffer, offset: Index, length: Size) -> Index:
        return offset.divide(length)[0]

    def stands_alone(self, statement: Statement) -> bool:
        return False

    def may_share(self, rows: Size, statements: Sequence[Statement]) -> bool:
        return all(
            fits_on_chip(statement.width(statement.split))
            if _keeps_columns(statement)
            else not _needs_dividing(rows, statement.width(statement.split), self._shape_env)
            for statement in statements
        )


# Arithmetic is cheap here, next to traffic to memory and to launches.
GPU = TargetDescription(TiledLoopFusion, stored_if_shared=64, stored_if_repeated=24, is_gpu=True)
