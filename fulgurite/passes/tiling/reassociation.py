"""Moves a sum over the columns inside of a matmul, where that gives one that is known already.

    sum_j p[i, j] * (g[i] . v[j])  =  g[i] . (sum_j p[i, j] * v[j])

The left side is what the gradient of a softmax subtracts, and the bracket on the right is the
result of attention. So backward needs no pass over the scores for it.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import torch
from xdsl.ir import SSAValue

from fulgurite.analysis.tiles import Kept, Sink, linear_in
from fulgurite.dialects import prim
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value
from fulgurite.passes.tiling.numbering import Numbering

# A product that is shared on the way is written out each time, so there has to be an end.
_MAX_DEPTH = 12


def reassociate(sinks: Sequence[Sink], matmuls: Collection[SSAValue]) -> None:
    """`sinks` are in the order of their ops, with forward's first."""
    number, products = Numbering(), list[Sink]()
    for sink in (sink for sink in sinks if (sink.kept, sink.reduction) == (Kept.ROWS, "sum")):
        if sink.factor is not None:
            products.append(sink)
            continue
        found = (_through(known, sink, matmuls, number) for known in products)
        if pair := next(filter(None, found), None):
            op, (rows, product) = sink.op, pair
            with Builder.before(op):
                dtype = op.values[0].dtype
                # In half precision it is the rounded result that is saved anyway.
                terms = rows.to(dtype) * product.to(rows.dtype).to(dtype)
                functions.replace_op(op, [prim.sum(terms, [terms.ndim - 1]).ssa])


def _through(
    known: Sink, wanted: Sink, matmuls: Collection[SSAValue], number: Numbering
) -> tuple[Value, Value] | None:
    """`g` and the bracket."""
    assert known.factor is not None and known.op.parent is not None
    if not known.op.parent.is_ancestor(reader := wanted.op):
        return None
    dtype = Value(known.factor).dtype
    own, others = (Counter(_factors(Value(x.scores), dtype, number)) for x in (wanted, known))
    extra = list((own - others).elements())
    if others - own or len(extra) != 1 or extra[0] not in set(map(number, matmuls)):
        return None
    matmul = next(x for x in matmuls if number(x) is extra[0]).owner
    assert isinstance(matmul, Op) and matmul.parent is not None
    fits = number(matmul.operands[1]) is number(known.factor) and matmul.parent.is_ancestor(reader)
    return (Value(matmul.operands[0]), Value(known.value)) if fits else None


def _factors(x: Any, dtype: torch.dtype, number: Numbering, depth: int = 0) -> Iterator[Hashable]:
    """Those whose product is `x`, but for rounding to `dtype` or to something finer."""
    op = producer(x)
    linear = list(linear_in(op)) if op and x.is_tensor and depth < _MAX_DEPTH else []
    if op is None or not linear or (op.operator is prim.cast and is_coarser(x.dtype, dtype)):
        yield _key(x, number)
        return
    for position in linear:
        yield from _factors(op.arguments[position], dtype, number, depth + 1)
    if op.operator not in (prim.mul, prim.cast):
        rest = (None if n in linear else _key(y, number) for n, y in enumerate(op.arguments))
        yield op.operator, *rest


def is_coarser(dtype: torch.dtype, than: torch.dtype) -> bool:
    return torch.promote_types(dtype, than) != dtype


def _key(x: Any, number: Numbering) -> Hashable:
    return number(x.ssa) if isinstance(x, Value) else x
