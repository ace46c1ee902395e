"""Which operands a kernel may write its results over."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fulgurite.analysis import indexing
from fulgurite.analysis.indexing import Index
from fulgurite.ir import sizes
from fulgurite.lowering.loops.form import Buffer, Loop, LoopKernel, Nest, ScalarOperand, loads_in


class _Access(NamedTuple):
    # The numbers of the nest and of the sweep.
    time: tuple[int, int]
    nest: Nest
    loop: Loop
    offset: Index


def overwritable(kernel: LoopKernel) -> list[set[int]]:
    """For each result, the operands of its size that are done with each element it writes."""
    loads: defaultdict[object, list[_Access]] = defaultdict(list)
    stores: defaultdict[object, list[_Access]] = defaultdict(list)
    for outer, nest in enumerate(kernel.nests):
        for inner, sweep in enumerate(nest.sweeps):
            for loop in sweep.loops:
                for buffer, offset in loads_in(loop.scalars):
                    loads[buffer].append(_Access((outer, inner), nest, loop, offset))
                for write in loop.writes:
                    stores[write.target].append(_Access((outer, inner), nest, loop, write.offset))

    def may_overwrite(result: Buffer, operand: Buffer | ScalarOperand) -> bool:
        if not isinstance(operand, Buffer) or not stores[result]:
            return False
        is_alike = (operand.length, operand.dtype) == (result.length, result.dtype)
        return is_alike and all(
            _comes_first(load, stores[result], result) for load in loads[operand]
        )

    return [
        {at for at, operand in enumerate(kernel.operands) if may_overwrite(result, operand)}
        for result in kernel.results
    ]


def _comes_first(load: _Access, stores: Sequence[_Access], result: Buffer) -> bool:
    """Whether a load sees none of the stores, which are all in one sweep."""
    time, nest = stores[0].time, stores[0].nest
    if load.time == time:
        # Each element is stored once, so by no other iteration than the one that loads it.
        return any(store.loop is load.loop and store.offset == load.offset for store in stores)
    if load.time > time or load.nest is not nest or nest.row.extent == 1:
        return load.time < time
    length, row = sizes.quotient(result.length, nest.row.extent), indexing.of(nest.row)
    return length is not None and all(x.offset.divide(length)[0] == row for x in (load, *stores))
