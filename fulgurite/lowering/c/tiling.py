"""Which loops to cut into pieces for the sake of the cache."""

from fulgurite.analysis.indexing import Index, Remainder, Variable
from fulgurite.ir import sizes
from fulgurite.lowering.loops.form import Buffer, Nest, Scope, loads_in

# In elements: the side of a square tile, and the length of a strip between prefetches.
TILE, STRIP = 32, 256


def transposing_pair(nest: Nest) -> tuple[Variable, Variable] | None:
    """The last two variables, if an access runs along the first and across the second."""
    if len(nest.sweeps) != 1 or len(nest.sweeps[0].loops) != 1:
        return None
    (loop,) = nest.sweeps[0].loops
    variables = loop.variables if nest.row.extent == 1 else [nest.row, *loop.variables]
    stores = all(
        isinstance(w.target, Buffer) and w.target.scope is not Scope.THREAD for w in loop.writes
    )
    if len(variables) < 2 or not stores:
        return None
    outer, inner = variables[-2:]
    offsets = [write.offset for write in loop.writes]
    offsets += [offset for _, offset in loads_in(loop.scalars)]
    transposes = any(_step(x, outer) == 1 and _step(x, inner) not in (0, 1) for x in offsets)
    return (outer, inner) if transposes and not sizes.provably_le(inner.extent, TILE) else None


def _step(offset: Index, variable: Variable) -> sizes.Size:
    """How far the offset moves with the variable, other than where a remainder wraps."""
    return sum(
        factor
        for atom, factor in offset.terms.items()
        if variable == (atom.of.sole_atom if isinstance(atom, Remainder) else atom)
    )


def rows_to_prefetch(nest: Nest) -> dict[Variable, list[tuple[Buffer, Index]]]:
    """For the busiest loop after the first sweep: where the next row of each operand starts.

    That loop works in cache, so memory would otherwise stand idle meanwhile.
    """
    loops = [sweep.loops[0] for sweep in nest.sweeps if len(sweep.loops) == 1]
    loops = [loop for loop in loops if len(loop.variables) == 1]
    if nest.row.extent == 1 or len(loops) < 2:
        return {}
    first, busiest = loops[0], max(loops[1:], key=lambda loop: len(loop.scalars))
    (column,) = first.variables
    if column.extent != busiest.variables[0].extent or sizes.provably_le(column.extent, STRIP):
        return {}
    starts = [
        (buffer, offset.without(column) + offset.terms[nest.row])
        for buffer, offset in loads_in(first.scalars)
        if offset.terms.keys() == {nest.row, column} and offset.terms[column] == 1
    ]
    return {busiest.variables[0]: starts} if starts else {}
