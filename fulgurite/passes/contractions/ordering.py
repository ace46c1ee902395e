"""Finds the sums of a large product, and computes them from its factors instead."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from xdsl.ir import Operation, SSAValue

from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import FLOATS
from fulgurite.dialects.prim.views import reshape_to
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op
from fulgurite.ir.remarks import remark
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.contractions.networks import Factor, Index, Network, flat, size_of
from fulgurite.passes.tiling.finding import product_of

# A product is large from so many elements on, if it also has so many times those of its operands.
_MIN_ELEMENTS, _MIN_GROWTH = 1 << 14, 2
_MAX_FACTORS, _MIN_GAIN = 6, 2
# How many multiplications a matmul does while a kernel passes over one element.
_MATMUL_SPEED = 16

Indices = frozenset[Index]


class _Plan(NamedTuple):
    # In elements that a kernel passes over.
    cost: float
    # Each step takes the factors at these positions, and appends their product.
    steps: tuple[tuple[int, int], ...]


def reorder(matmul: Op, shape_env: ShapeEnv) -> bool:
    """Whether the matmul has become unused."""
    product, out = product_of(matmul), matmul.values[0]
    assert product is not None
    elements, given = (shape_env.hint(n) for n in (out.numel, product.a.numel + product.b.numel))
    if out.dtype not in FLOATS or not given or elements < max(_MIN_ELEMENTS, _MIN_GROWTH * given):
        return False
    if (network := _of_matmul(matmul, {})) is None or not (sums := _sums_of(matmul, network)):
        return False
    # Two sums that are multiplied out lose half of their digits, unless they get twice as many.
    if any(x.multiplies_sums for x in sums.values()) and out.dtype == torch.float64:
        return False
    plans = {
        op: _cheapest([frozenset(x.indices) for x in found.factors], flat(found.dims), shape_env)
        for op, found in sums.items()
    }
    present = elements * (1 + len(sums) + shape_env.hint(product.a.shape[-1]) / _MATMUL_SPEED)
    cost = sum(plan.cost * (1 + sums[op].multiplies_sums) for op, plan in plans.items())
    if cost * _MIN_GAIN > present:
        return False
    remark(matmul, "its result is only summed, so its factors are contracted in another order")
    made: dict[Op, Value] = {}
    for op, found in sums.items():
        with Builder.before(op):
            made[op] = _emit(found, plans[op], op.values[0])
    for op, value in made.items():
        functions.replace_op(op, [value.ssa])
    return True


def _sums_of(matmul: Op, network: Network) -> dict[Op, Network] | None:
    """The ops in which all uses of the result end. None if it has to be built anyway."""
    known, sums = dict[SSAValue, Network]({matmul.results[0]: network}), dict[Op, Network]()
    waiting: set[Operation] = set(functions.users(matmul.results[0]))
    op: Any = matmul
    while waiting and (op := op.next_op) is not None:
        if op not in waiting:
            continue
        waiting.remove(op)
        found = _of_op(op, known) if isinstance(op, Op) else None
        if found is None or len(found.factors) > _MAX_FACTORS:
            return None
        if op.operator is prim.sum or product_of(op):
            sums[op] = found
            continue
        known[op.results[0]] = found
        if not all(map(_can_follow, users := list(functions.users(op.results[0])))):
            return None
        waiting.update(users)
    return None if waiting else sums


def _can_follow(op: Operation) -> bool:
    followed = (prim.reshape, prim.permute, prim.sum, prim.mul, prim.div)
    return isinstance(op, Op) and (op.operator in followed or product_of(op) is not None)


def _of_op(op: Op, known: dict[SSAValue, Network]) -> Network | None:
    if not _can_follow(op) or op.values[0].grad:
        return None
    if product_of(op):
        return _of_matmul(op, known)
    x, other = op.arguments
    if op.operator is prim.mul and not (is_tensor(x) and x.ssa in known):
        x, other = other, x
    if not is_tensor(x) or (network := known.get(x.ssa)) is None:
        return None
    if op.operator is prim.reshape:
        return network.reshaped(other)
    if op.operator in (prim.permute, prim.sum):
        return network.permuted(other) if op.operator is prim.permute else network.summed(other)
    if not is_tensor(other):
        return network.scaled(op.operator, other)
    if op.operator is prim.div and other.ssa in known:
        return None
    dims = dict(enumerate(network.dims))
    if other.ssa not in known:
        return network.times(Network.of(other, dims, op.operator is prim.div), network.dims)
    second = known[other.ssa].aligned(dims)
    return second and network.times(second, network.dims, is_square=other == x)


def _of_matmul(op: Op, known: dict[SSAValue, Network]) -> Network | None:
    product = product_of(op)
    if product is None or product.bias is not None or product.alpha != 1:
        return None
    # The side that is known already chooses the indices of what the two share.
    is_swapped = product.a.ssa not in known and product.b.ssa in known
    x, other = (product.b, product.a) if is_swapped else (product.a, product.b)
    first, last = known.get(x.ssa) or Network.of(x, {}), x.ndim - 1
    shared = dict(enumerate(first.dims[:-2]))
    shared[last - (not is_swapped)] = first.dims[last - is_swapped]
    second = known[other.ssa].aligned(shared) if other.ssa in known else Network.of(other, shared)
    if second is None:
        return None
    a, b = (second, first) if is_swapped else (first, second)
    return a.times(b, (*a.dims[:-1], b.dims[-1]))


def _cheapest(factors: Sequence[Indices], shown: Collection[Index], shape_env: ShapeEnv) -> _Plan:
    def count(indices: Indices) -> int:
        return shape_env.hint(size_of(indices))

    plans = [_Plan(0, ())] if len(factors) == 1 else []
    for i, j in itertools.combinations(range(len(factors)), 2):
        rest = [x for position, x in enumerate(factors) if position not in (i, j)]
        kept = frozenset(shown).union(*rest)
        a, b = factors[i] & (kept | factors[j]), factors[j] & (kept | factors[i])
        work = count(a | b) / (_MATMUL_SPEED if _is_matmul(a, b, kept) else 1)
        later = _cheapest([*rest, result := (a | b) & kept], shown, shape_env)
        cost = count(factors[i]) + count(factors[j]) + work + count(result) + later.cost
        plans.append(_Plan(cost, ((i, j), *later.steps)))
    return min(plans)


def _is_matmul(a: Indices, b: Indices, kept: Indices) -> bool:
    return bool((a & b) - kept and a - b and b - a)


def _emit(network: Network, plan: _Plan, like: Value) -> Value:
    dtype, shown = torch.float64 if network.multiplies_sums else like.dtype, flat(network.dims)
    factors = [
        Factor(1 / x.value.to(dtype) if x.is_divisor else x.value.to(dtype), x.indices)
        for x in network.factors
    ]
    for i, j in plan.steps:
        rest = [x for position, x in enumerate(factors) if position not in (i, j)]
        kept = frozenset(shown).union(*(x.indices for x in rest))
        factors = [*rest, _contract(factors[i], factors[j], kept)]
    result = _arranged(factors[0], [[index] for index in shown])
    result = prim.maximum(result, 0) if network.is_square else result
    for operator, number in network.scalings:
        result = operator(result, number)
    return reshape_to(result.to(like.dtype), like.shape)


def _contract(a: Factor, b: Factor, kept: Indices) -> Factor:
    a, b = _summed(a, kept.union(b.indices)), _summed(b, kept.union(a.indices))
    rows, columns = ([i for i in x.indices if i not in y.indices] for x, y in ((a, b), (b, a)))
    if not _is_matmul(frozenset(a.indices), frozenset(b.indices), kept):
        indices = tuple(dict.fromkeys(a.indices + b.indices if rows else b.indices + a.indices))
        x, y = (_arranged(z, [[i] if i in z.indices else [] for i in indices]) for z in (a, b))
        return _summed(Factor(x * y, indices), kept)
    shared = [index for index in a.indices if index in b.indices]
    batch, depth = [i for i in shared if i in kept], [i for i in shared if i not in kept]
    leading = [batch] if batch else []
    x, y = _arranged(a, [*leading, rows, depth]), _arranged(b, [*leading, depth, columns])
    return Factor(aten("bmm" if batch else "mm")(x, y), (*batch, *rows, *columns))


def _summed(x: Factor, kept: Indices) -> Factor:
    if not (dims := [dim for dim, index in enumerate(x.indices) if index not in kept]):
        return x
    total = prim.sum(reshape_to(x.value, [index.size for index in x.indices]), dims)
    return Factor(total, tuple(index for index in x.indices if index in kept))


def _arranged(x: Factor, groups: Sequence[Sequence[Index]]) -> Value:
    """With a dimension for each group of its indices."""
    value, order = x.value, [x.indices.index(index) for index in flat(groups)]
    if order != sorted(order):
        value = prim.permute(reshape_to(value, [index.size for index in x.indices]), order)
    return reshape_to(value, list(map(size_of, groups)))
