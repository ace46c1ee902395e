"""Combines the partial results of programs in a fixed order, so that no atomics are needed."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import attrs

from fulgurite.analysis import indexing
from fulgurite.analysis.indexing import Variable
from fulgurite.ir import sizes
from fulgurite.ir.sizes import Shape
from fulgurite.lowering.loops.form import (
    Buffer,
    Loop,
    Nest,
    Partials,
    Scalar,
    Scope,
    Sweep,
    Total,
    Write,
    loads_in,
)
from fulgurite.lowering.triton.tiling import Tiling, kept_axes, width_of


def parts_of(nest: Nest, tiling: Tiling) -> dict[Partials, Buffer]:
    """A buffer with a row for each program, for the reductions that no one program completes."""
    buffers = {}
    for partials, kept in kept_axes(nest).items():
        result, count = partials.result, tiling.parts(kept)
        if count != 1:
            shape, strides = (count, result.length), (result.length, 1)
            buffers[partials] = Buffer(
                f"{result.name}_parts",
                result.dtype,
                shape,
                strides,
                Scope.KERNEL,
                sizes.product(shape),
            )
    return buffers


def finishing_nests(
    parts: Mapping[Partials, Buffer], following: Nest | None
) -> tuple[list[Nest], bool]:
    """A nest for each shape of `parts`, and whether the last also does the work of `following`."""
    alike: defaultdict[Shape, dict[Partials, Buffer]] = defaultdict(dict)
    for partials, buffer in parts.items():
        alike[buffer.shape][partials] = buffer
    nests = [_combining(each, Variable("row", length)) for (_, length), each in alike.items()]
    for at, group in enumerate(alike.values()):
        if following is not None and _goes_on_with(following, group):
            (loop,) = following.sweeps[0].loops
            (row,) = loop.variables or (following.row,)
            nest = _combining(group, row)
            sweeps = [*nest.sweeps, Sweep([attrs.evolve(loop, variables=())], ())]
            return [*nests[:at], *nests[at + 1 :], attrs.evolve(nest, sweeps=sweeps)], True
    return nests, False


def _combining(parts: Mapping[Partials, Buffer], row: Variable) -> Nest:
    count, length = next(iter(parts.values())).shape
    part, element = Variable("part", count), indexing.of(row)
    offset = indexing.of(part) * length + element
    totals = [Total(x.reduction, x.result.dtype, x.result, element) for x in parts]
    loads = [Scalar("load", x.dtype, (), (x, offset), at) for at, x in enumerate(parts.values())]
    writes = [Write(total, element, load) for total, load in zip(totals, loads, strict=True)]
    sweep = Sweep([Loop([part], loads, writes)], totals)
    return Nest(row, [sweep], (), sizes.product((count, length)), splits_row=False)


def _goes_on_with(nest: Nest, finished: Collection[Partials]) -> bool:
    """Whether each element of `nest` needs only the same element of each result, as a cast does."""
    sweep, *others = nest.sweeps
    if others or sweep.totals or nest.partials or nest.row.extent != 1:
        return False
    (loop,), results = sweep.loops, {partials.result for partials in finished}
    element = sum(map(indexing.of, loop.variables), indexing.ZERO)
    loads = loads_in(loop.scalars)
    is_aligned = all(offset == element for buffer, offset in loads if buffer in results)
    return is_aligned and all(result.length == width_of(sweep) for result in results)
