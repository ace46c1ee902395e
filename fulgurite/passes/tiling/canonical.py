"""Writes a cluster again in the one form that `analysis/tiles.py` describes.

All scores get the same shape, so views are left only on what they are combined with.
"""

from collections.abc import Mapping
from typing import Any

from xdsl.ir import SSAValue

from fulgurite.analysis.tiles import contract
from fulgurite.dialects import prim
from fulgurite.dialects.prim.views import broadcast_to, reshape_to
from fulgurite.ir import functions, sizes
from fulgurite.ir.builder import Builder, shape_env
from fulgurite.ir.interfaces import made_by
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.tiling.finding import Cluster, Product, product_of, swaps


def transposed(x: Value, is_wanted: bool = True) -> Value:
    return prim.permute(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)) if is_wanted else x


def rewrite(cluster: Cluster, order: Mapping[Any, int]) -> tuple[list[SSAValue], list[SSAValue]]:
    """Returns the results of the new matmuls that make scores, and the scores needed whole.

    `order` has the place of each op that was there before any cluster was written again.
    """
    rewriter, users = _Rewriter(cluster), dict.fromkeys(cluster.users())
    own: list[Any] = [*users, *(x.owner for x in cluster.is_transposed)]
    for op in sorted(filter(order.__contains__, own), key=order.__getitem__):
        with Builder.before(op):
            rewriter.visit(op, op in users)
    for other in (user for user in users if user not in order):
        with Builder.before(other):
            rewriter.keep_whole(other)
    return rewriter.matmuls, rewriter.whole


class _Rewriter:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._flags = cluster, cluster.is_transposed
        self._batch, self._new = cluster.shape[:-2], dict[SSAValue, Value]()
        self.matmuls: list[SSAValue] = []
        self.whole: list[SSAValue] = []

    def visit(self, op: Op, is_user: bool) -> None:
        if not is_user:
            self._new[op.results[0]] = self._scores(op)
        elif self._cluster.reduces(op, shape_env()):
            (x,) = (Value(x) for x in op.operands if x in self._flags)
            functions.replace_op(op, [self._sink(op, x).ssa])
        else:
            self.keep_whole(op)

    def keep_whole(self, op: Any) -> None:
        for position, x in enumerate(op.operands):
            if x in self._flags:
                # This reshape changes nothing. It stands for the scores in memory.
                stored = prim.reshape(self._new[x], self._cluster.shape)
                self.whole.append(stored.ssa)
                in_order = transposed(stored, self._flags[x])
                op.operands[position] = reshape_to(in_order, Value(x).shape).ssa

    def _scores(self, op: Op) -> Value:
        is_transposed = self._flags[op.results[0]]
        if swaps(op) is not None:
            return self._new[op.operands[0]]
        if (product := product_of(op)) is None:
            return op.operator(*(self._operand(x, is_transposed) for x in op.arguments))
        a, b = self._factor(product.a, False), self._factor(product.b, True)
        scores = contract(b, a, -1, -1) if is_transposed else contract(a, b, -1, -1)
        self.matmuls.append(scores.ssa)
        bias = product.bias and broadcast_to(product.bias, op.values[0].shape)
        return _finished(scores, product, self._operand(bias, is_transposed), op)

    def _operand(self, x: Any, is_transposed: bool) -> Any:
        """What goes with scores, in their shape. A broadcast along a side comes last."""
        if not is_tensor(x):
            return x
        if x.ssa in self._new:
            return self._new[x.ssa]
        sides = self._cluster.shape[:-3:-1] if is_transposed else self._cluster.shape[-2:]
        if x.shape[-2:] == sides and (repeated := made_by(x, prim.broadcast)):
            sides = (1, 1, *repeated[0].shape)[-2:]
            x = broadcast_to(repeated[0], (*x.shape[:-2], *sides))
        x = transposed(reshape_to(x, (*self._batch, *sides)), is_transposed)
        return broadcast_to(x, self._cluster.shape)

    def _factor(self, x: Value, is_transposed: bool) -> Value:
        """An operand of a matmul as `[*batch, side, depth]`, in one spelling for all its uses."""
        last_two = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
        while (op := producer(x)) and op.operator is prim.permute and op.literals[1] == last_two:
            x, is_transposed = op.arguments[0], not is_transposed
        x = transposed(reshape_to(x, (*self._batch, *x.shape[-2:])), is_transposed)
        # A GPU pads the depth to a power of two, which has to be known when it compiles.
        shape_env().at_most(x.shape[-1], 1 << (shape_env().hint(x.shape[-1]) - 1).bit_length())
        return x

    def _sink(self, op: Op, x: Value) -> Value:
        scores, is_transposed = self._new[x.ssa], self._flags[x.ssa]
        if op.operator is prim.scatter:
            start, _, index, *_ = op.arguments
            return self._scatter(start, self._operand(index, is_transposed), scores)
        if (product := product_of(op)) is not None:
            is_first = x == product.a
            factor = self._factor(product.b, False) if is_first else self._factor(product.a, True)
            result = contract(scores, factor, -1 if is_first != is_transposed else -2, -2)
            result = reshape_to(transposed(result, not is_first), op.values[0].shape)
            return _finished(result, product, product.bias, op)
        # A tile is reduced along one side. Any other dimension is left to an ordinary kernel.
        dims, rank = list(op.literals[1]), scores.ndim
        along_columns = x.ndim - 1 - is_transposed
        first = along_columns if along_columns in dims else dims[-1]
        result = op.operator(scores, [rank - 1 if first == along_columns else rank - 2])
        result = reshape_to(result, [1 if d == first else size for d, size in enumerate(x.shape)])
        dims.remove(first)
        return op.operator(result, dims) if dims else result

    def _scatter(self, start: Value, index: Value, scores: Value) -> Value:
        """Each matrix adds to a table of its own, so that no two threads share one."""
        flat = (*self._batch, sizes.product(scores.shape[-2:]))
        zeros = prim.full(0.0, (*self._batch, *start.shape), start.dtype, start.device)
        # Two reshapes would fold into one, and leave no index that has the shape of the scores.
        index = prim.maximum(index, -1) if made_by(index, prim.reshape) else index
        given = prim.reshape(index, flat), prim.reshape(scores, flat)
        tables = prim.scatter(zeros, len(self._batch), *given)
        total = prim.sum(tables, tuple(range(len(self._batch)))) if self._batch else tables
        return start + reshape_to(total, start.shape)


def _finished(result: Value, product: Product, bias: Value | None, op: Op) -> Value:
    result = result if product.alpha == 1 else result * product.alpha
    if bias is not None:
        bias = bias.to(result.dtype)
        result = result + (bias if product.beta == 1 else bias * product.beta)
    return result.to(op.values[0].dtype)
