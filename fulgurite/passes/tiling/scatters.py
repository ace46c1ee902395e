"""Moves a scatter up to the scores that it adds, as for the gradient of a learned bias.

Between the two there are sums over the batch, views, and additions over the layers that share the
bias. Each of those needs a matrix in memory. The index passes through them in the other direction.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence

from xdsl.ir import SSAValue

from fulgurite.dialects import prim
from fulgurite.dialects.prim.views import broadcast_to, reshape_to
from fulgurite.dialects.torch.decompositions.base import along
from fulgurite.ir import functions, layouts
from fulgurite.ir.builder import Builder, shape_env
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.tiling.finding import Origins, is_short

# From the index of the scatter's updates to that of one of their terms, and the masks on the way.
Transport = Callable[[Value], list[Value]]


def lift_scatters(ops: Sequence[Op], found: Origins) -> None:
    # What follows from scores by ops that an index can pass through.
    linear: set[SSAValue] = set()
    for op in ops:
        if any(x in found or x in linear for x in op.operands) and _is_linear(op, found):
            linear.update(op.results)
    for op in (op for op in ops if op.operator is prim.scatter):
        start, dim, index, updates, reduction = op.arguments
        if reduction != "sum" or op.values[0].grad or not start.dtype.is_floating_point:
            continue
        terms = list(_terms(updates, lambda index: [index], linear))
        shapes = [m.values[0].shape for x, _ in terms for m in found.get(x.ssa, ())]
        with Builder.before(op):
            if not shapes or not all(is_short(start, shape, shape_env()) for shape in shapes):
                continue
            flat, total = _flat_index(start, dim, index), start
            zeros = prim.full(0.0, (start.numel,), start.dtype, start.device)
            for x, transport in terms:
                places, *masks = transport(flat)
                for mask in masks:
                    x = prim.where(mask, x.to(start.dtype), 0)
                given = (reshape_to(y, (x.numel,)) for y in (places, x.to(start.dtype)))
                total = total + reshape_to(prim.scatter(zeros, 0, *given), start.shape)
        functions.replace_op(op, [total.ssa])


def _flat_index(table: Value, dim: int, index: Value) -> Value:
    strides = layouts.dense_strides(table.shape)
    flat = index * strides[dim]
    for other, size in enumerate(table.shape):
        if other != dim and size != 1:
            flat = flat + along(prim.iota(size, table.device), other, table.ndim) * strides[other]
    # A bad index must stay one.
    return prim.where((index >= 0) & (index < table.shape[dim]), flat, -1)


def _terms(
    x: Value, transport: Transport, linear: Collection[SSAValue]
) -> Iterator[tuple[Value, Transport]]:
    """Tensors whose scatters add up to that of `x`."""
    if x.ssa not in linear or (op := producer(x)) is None:
        yield x, transport
        return
    terms = op.arguments[1:] if op.operator is prim.where else op.arguments
    for y in filter(is_tensor, terms):
        yield from _terms(y, functools.partial(_index_before, op, transport), linear)


def _is_linear(op: Op, found: Origins) -> bool:
    if op.operator is prim.add:
        # Terms with the same matmuls are computed together anyway.
        a, b = (found.get(x, frozenset()) for x in op.operands)
        return all(map(is_tensor, op.arguments)) and a.isdisjoint(b) and bool(a) == bool(b)
    if op.operator is prim.where:
        condition, *choices = op.arguments
        return condition.ssa not in found and any(not is_tensor(x) and x == 0 for x in choices)
    if op.operator is prim.cast:
        return op.arguments[0].dtype.is_floating_point
    return op.operator in (prim.reshape, prim.permute, prim.sum)


def _index_before(op: Op, transport: Transport, index: Value) -> list[Value]:
    if op.operator is prim.where:
        condition, chosen, _ = op.arguments
        return [*transport(index), condition if is_tensor(chosen) else prim.not_(condition)]
    return [_moved_before(op, each) for each in transport(index)]


def _moved_before(op: Op, index: Value) -> Value:
    x = op.arguments[0]
    if op.operator is prim.permute:
        return prim.permute(index, [op.literals[1].index(dim) for dim in range(x.ndim)])
    return (
        reshape_to(index, x.shape) if op.operator is prim.reshape else broadcast_to(index, x.shape)
    )
