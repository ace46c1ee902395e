"""Puts off a sum over the batch until the scores are reduced, as for the gradient of a slope.

    sum_ij c[i, j] * sum_b x[b, i, j]  =  sum_bij c[i, j] * x[b, i, j]

On the left, the inner sum is a matrix in memory.
"""

from collections.abc import Sequence

from fulgurite.analysis.tiles import linear_in
from fulgurite.dialects import prim
from fulgurite.dialects.prim.views import broadcast_to, reshape_to
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.tiling.finding import Origins

_MAX_STEPS = 8


def merge_sums(ops: Sequence[Op], found: Origins) -> None:
    sides = {Value(x).shape[-2:] for x in found}
    for op in (op for op in ops if op.operator is prim.sum and not op.values[0].grad):
        x, dims = op.arguments
        is_of_matrix = x.shape[-2:] in sides and x.ssa not in found and dims[-1] >= x.ndim - 2
        if not is_of_matrix or (path := _path(x, found, _MAX_STEPS)) is None:
            continue
        (inner, _), *steps = path
        (terms, batch), summed = inner.arguments, inner.values[0]
        with Builder.before(op):
            for link, position in steps:
                given = [
                    broadcast_to(reshape_to(y, summed.shape), terms.shape) if is_tensor(y) else y
                    for y in link.arguments
                ]
                terms = link.operator(*given[:position], terms, *given[position + 1 :])
            pairs = zip(_long_dims(x), _long_dims(summed), strict=True)
            merged = sorted({*batch, *(theirs for own, theirs in pairs if own in dims)})
            total = reshape_to(prim.sum(terms, merged), op.values[0].shape)
        functions.replace_op(op, [total.ssa])


def _long_dims(x: Value) -> list[int]:
    return [dim for dim, size in enumerate(x.shape) if size != 1]


def _path(x: Value, found: Origins, steps: int) -> list[tuple[Op, int]] | None:
    """A sum of scores over the batch, and the ops from there to `x`, with the position of each."""
    if not steps or x.ssa in found or (op := producer(x)) is None:
        return None
    if op.operator is prim.sum:
        scores, dims = op.arguments
        return [(op, 0)] if scores.ssa in found and dims[-1] < scores.ndim - 2 else None
    if op.operator is prim.reshape:
        before, after = ([y.shape[dim] for dim in _long_dims(y)] for y in (op.arguments[0], x))
        return _path(op.arguments[0], found, steps - 1) if before == after else None
    # A cast would round each term, where it rounded their sum.
    for position in linear_in(op) if op.operator is not prim.cast else ():
        y = op.arguments[position]
        if is_tensor(y) and (path := _path(y, found, steps - 1)):
            return [*path, (op, position)]
    return None
