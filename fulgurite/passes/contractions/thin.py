"""Writes out a matmul that does too little arithmetic to be worth a pass over memory of its own."""

import functools
import operator
from typing import Any

import torch

from fulgurite import targets
from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import FLOATS
from fulgurite.dialects.prim.views import reshape_to
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import functions, sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.interfaces import made_by
from fulgurite.ir.op import Op, producer
from fulgurite.ir.remarks import remark
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value
from fulgurite.passes.tiling.canonical import transposed
from fulgurite.passes.tiling.finding import Product, makes_scores, product_of

_MAX_SIDE = 4
# Below this many elements in its largest tensor, a kernel costs more to compile than it saves.
MIN_ELEMENTS = 1 << 16
_LINEAR, _ADDMM = aten("linear"), aten("addmm")


def write_out_if_thin(op: Op, target: str, shape_env: ShapeEnv) -> None:
    if (product := _product_of(op)) is None or product.a.dtype not in FLOATS:
        return
    a, b, bias, out = product.a, product.b, product.bias, op.values[0]
    if out.grad or (product.alpha, product.beta if bias else 1) != (1, 1):
        return
    rows, depth, columns = sizes.product(a.shape[b.ndim - 2 : -1]), a.shape[-1], out.shape[-1]

    def is_large(x: Value) -> bool:
        return shape_env.hint(x.numel) >= MIN_ELEMENTS

    # A sum pays only where the kernel that makes its large operand can take it along.
    def gains(x: Value, side: Any) -> bool:
        is_made = prim.kind_of(producer(functions.storage_root(x.ssa))) is prim.Kind.POINTWISE
        return _is_short(side) and is_large(x) and is_made and x.device.type == "cpu"

    is_shallow = _is_short(depth) and is_large(out) and not makes_scores(op, shape_env)
    if not (is_shallow or gains(a, columns) or gains(b, rows)):
        return
    if isinstance(targets.choose(target, out.device), str):
        return
    with Builder.before(op):
        if op.operator is _LINEAR:
            a, b = reshape_to(a, (rows, depth)), transposed(b)
        if is_shallow:
            result = _sum_of_outer_products(a, b)
        elif gains(a, columns):
            result = _column_by_column(a, b)
        else:
            result = transposed(_column_by_column(_swapped(b), _swapped(a)))
        result = reshape_to(result, out.shape)
        functions.replace_op(op, [(result + bias if bias else result).ssa])


def _product_of(op: Op) -> Product | None:
    """That of a `linear` has its weight as it is."""
    if op.operator is _LINEAR:
        x, weight, bias = op.arguments
        return Product(x, weight, bias, 1) if weight.ndim == 2 else None
    if op.operator is _ADDMM:
        bias, a, b, beta, alpha = op.arguments
        return Product(a, b, bias, beta, alpha)
    return product_of(op)


def _is_short(side: Any) -> bool:
    return isinstance(side, int) and 1 <= side <= _MAX_SIDE


def _sum_of_outer_products(a: Value, b: Value) -> Value:
    last, b = a.ndim - 1, in_rows(b) if _is_transposed(b) else b
    products = (
        prim.slice(a, last, k, k + 1) * prim.slice(b, last - 1, k, k + 1)
        for k in range(a.shape[-1])
    )
    return functools.reduce(operator.add, products)


def _column_by_column(a: Value, b: Value) -> Value:
    """Each sum runs over `a` as it lies in memory."""
    last = a.ndim - 1
    count = range(b.shape[-1])
    if _is_transposed(a):
        columns = (prim.slice(b, last, n, n + 1) for n in count)
        sums = [transposed(prim.sum(_swapped(a) * column, [last - 1])) for column in columns]
    else:
        rows = _swapped(b) if _is_transposed(b) else in_rows(transposed(b))
        sums = [prim.sum(a * prim.slice(rows, last - 1, n, n + 1), [last]) for n in count]
    return prim.cat(sums, last) if len(sums) > 1 else sums[0]


def in_rows(x: Value) -> Value:
    """A copy of a transposed matrix, since vector loads with a stride are several times slower."""
    if 1 in x.shape[-2:]:
        return x
    copy = aten("clone").emit([x, torch.contiguous_format])
    remark(copy, "it transposes the small operand of a thin matmul", unfused=True)
    return copy.values[0]


def _is_transposed(x: Value) -> bool:
    inner = made_by(x, prim.permute)
    return bool(inner) and inner[1] == (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)


def _swapped(x: Value) -> Value:
    inner = made_by(x, prim.permute)
    return inner[0] if inner and _is_transposed(x) else transposed(x)
