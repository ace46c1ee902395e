"""The gradient of a tensor that is read slice by slice, without a padded copy for each slice."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fulgurite.dialects.prim.views import with_size
from fulgurite.dialects.torch.aten import aten, view, zeros
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op
from fulgurite.ir.remarks import remark
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.rules import accumulated
from fulgurite.passes.sums.terms import MIN_TERMS, is_plain, replace_terms


class _Place(NamedTuple):
    dim: int
    start: int
    stop: int


def _place_of(op: Op) -> _Place | None:
    """Where in its result an op puts its operand, if all the rest is zero."""
    if not is_plain(op, "select_backward", "slice_backward"):
        return None
    (part, _, dim, start, *rest), out = op.arguments, op.values[0]
    if not isinstance(dim, int) or rest[1:] not in ([], [1]) or part.dtype != out.dtype:
        return None
    size, length = out.shape[dim], part.shape[dim] if rest else 1
    if not all(isinstance(n, int) for n in (size, start, length)) or not length:
        return None
    start = max(start + size, 0) if start < 0 else start
    return _Place(dim % out.ndim, start, start + length)


def join_pieces(terms: Sequence[Op]) -> None:
    by_dim: defaultdict[int, defaultdict[_Place, list[Op]]] = defaultdict(lambda: defaultdict(list))
    for op in terms:
        if place := _place_of(op):
            by_dim[place.dim][place].append(op)
    for dim, pieces in by_dim.items():
        apart: dict[_Place, list[Op]] = {}
        for place in sorted(pieces):
            if not apart or next(reversed(apart)).stop <= place.start:
                apart[place] = pieces[place]
        if len(apart) >= MIN_TERMS:
            chosen = {op for ops in apart.values() for op in ops}
            ops = [op for op in terms if op in chosen]
            with Builder.before(ops[-1]):
                total = _joined(apart, dim, ops[-1].values[0])
            remark(ops[-1], f"the gradients of {len(ops)} slices are joined")
            replace_terms(ops, total.ssa)


def _joined(pieces: dict[_Place, list[Op]], dim: int, like: Value) -> Value:
    def shaped(length: int) -> Sequence[int]:
        return with_size(like.shape, dim, length)

    def total(ops: Sequence[Op], shape: Sequence[int]) -> Value:
        return functools.reduce(accumulated, (view(op.arguments[0], shape) for op in ops))

    if len(pieces) == like.shape[dim]:
        parts = [total(ops, like.shape[:dim] + like.shape[dim + 1 :]) for ops in pieces.values()]
        return aten("stack").emit([parts, dim], [like.type]).values[0]
    parts, reached = [], 0
    for (_, start, stop), ops in pieces.items():
        if reached < start:
            parts.append(zeros(like.type.replace(shape=shaped(start - reached))))
        parts.append(total(ops, shaped(stop - start)))
        reached = stop
    if reached < like.shape[dim]:
        parts.append(zeros(like.type.replace(shape=shaped(like.shape[dim] - reached))))
    return aten("cat").emit([parts, dim], [like.type]).values[0]
