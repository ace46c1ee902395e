"""Replaces `torch.associative_scan` by a tree of combinations, or by a `torch.scan`."""

from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.dialects.torch import flow
from fulgurite.dialects.torch.aten import aten, view
from fulgurite.dialects.torch.autograd import detach
from fulgurite.ir import functions, sizes
from fulgurite.ir.builder import current_builder, shape_env
from fulgurite.ir.nodes import copy_block
from fulgurite.ir.op import Op
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import can_have_grad, has_grad
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.inner import as_stated
from fulgurite.passes.flow.transforms import batched_block, inlined
from fulgurite.passes.transforms.sketches import specialized
from fulgurite.passes.transforms.vmap import with_batches

# From this many elements in a row, a trip of a loop takes far longer than its host code.
_LARGE_ROW = 1 << 15
# The error of a chain grows with its length, and that of a tree with its depth.
_LONGEST_CHAIN = 1 << 10


def expansion(op: Op, xs: Sequence[Value], invariants: Sequence[Value]) -> list[Value]:
    found = _chain(op, xs, invariants) if _prefers_a_chain(xs) else _tree(op, xs, invariants)
    return [view(as_stated(x, y), y.shape) for x, y in zip(found, op.values, strict=True)]


def _prefers_a_chain(xs: Sequence[Value]) -> bool:
    """It combines half as often and is compiled once, but its rows cannot run side by side."""
    facts, length = shape_env(), xs[0].shape[0]
    is_large = sum(facts.hint(sizes.product(x.shape[1:])) for x in xs) >= _LARGE_ROW
    is_precise = all(x.dtype.itemsize >= 4 or not can_have_grad(x.dtype) for x in xs)
    if not (is_large and is_precise and xs[0].device.type == "cpu"):
        return False
    return facts.at_most(2, length) and facts.at_most(length, _LONGEST_CHAIN)


def _chain(op: Op, xs: Sequence[Value], invariants: Sequence[Value]) -> list[Value]:
    block, length = copy_block(op.regions[0].block), xs[0].shape[0]
    flow.end_block(block, [*functions.terminator(block).operands] * 2)
    heads = [_rows(x, 0, 1) for x in xs]
    carries, rest = [view(x, x.shape[1:]) for x in heads], [_rows(x, 1, length - 1) for x in xs]
    tails = flow.emit(flow.scan, [carries, rest, invariants, False], [block]).values[len(xs) :]
    pairs = zip(heads, tails, block.args, strict=False)
    return [
        _joined([head, tail if has_grad(arg.type) else detach(tail)]) for head, tail, arg in pairs
    ]


def _tree(op: Op, xs: Sequence[Value], invariants: Sequence[Value]) -> Sequence[Value]:
    """As in eager: neighbours are combined and scanned, which gives the odd rows."""
    body, module = op.regions[0].block, current_builder().module

    def combine(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        given, count = [*left, *right, *invariants], left[0].shape[0]
        is_batched = [at < 2 * len(xs) for at in range(len(given))]
        block, _ = batched_block(module, body, is_batched, count, with_batches, range(len(xs)))
        return inlined(block, given)

    def scan(rows: Sequence[Value]) -> Sequence[Value]:
        if (length := rows[0].shape[0]) < 2:
            return rows
        count = length // 2
        even, odd = zip(*(_parted(_rows(x, 0, 2 * count)) for x in rows), strict=True)
        odd = scan(combine(even, odd))
        if later := count - 1:
            rest = combine([_rows(x, 0, later) for x in odd], [_rows(x, 1, later) for x in even])
            even = [_joined([_rows(x, 0, 1), y]) for x, y in zip(even, rest, strict=True)]
        found = list(map(_interleaved, even, odd))
        if length % 2 == 0:
            return found
        last = combine([_rows(x, later, 1) for x in odd], [_rows(x, length - 1, 1) for x in rows])
        return list(map(_joined, zip(found, last, strict=True)))

    length = specialized(xs[0].shape[0])
    if length == 1:
        return [_emit("clone", [x, torch.contiguous_format], x.shape, x) for x in xs]
    return scan([view(x, (length, *x.shape[1:])) for x in xs])


def _emit(name: str, arguments: Sequence[Any], shape: Sequence[Size], *given: Value) -> Value:
    """With its type stated, which spares PyTorch's shape function."""
    type = given[0].type.replace(shape=shape, grad=any(x.grad for x in given))
    return aten(name).emit(arguments, [type]).values[0]


def _rows(x: Value, start: int, count: Size) -> Value:
    shape, end = (count, *x.shape[1:]), sizes.normalize(start + count)
    return x if shape == x.shape else _emit("slice.Tensor", [x, 0, start, end, 1], shape, x)


def _joined(parts: Sequence[Value], dim: int = 0) -> Value:
    shape = list(parts[0].shape)
    shape[dim] = sum(x.shape[dim] for x in parts)
    return _emit("cat", [parts, dim], shape, *parts)


def _parted(x: Value) -> Sequence[Value]:
    """The even rows and the odd ones. Unlike that of slices with a step, its gradient fuses."""
    half = x.type.replace(shape=(x.shape[0] // 2, *x.shape[1:]))
    pairs = view(x, (half.shape[0], 2, *x.shape[1:]))
    return aten("unbind.int").emit([pairs, 1], [half, half]).values


def _interleaved(even: Value, odd: Value) -> Value:
    count, *row = odd.shape
    return view(_joined([view(x, (count, 1, *row)) for x in (even, odd)], 1), (2 * count, *row))
