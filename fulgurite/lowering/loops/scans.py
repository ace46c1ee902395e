"""The order of a scan's loops, which the work around it follows so as to share its rows."""

from collections.abc import Iterator, Mapping, Sequence, Set

from xdsl.ir import SSAValue

from fulgurite.dialects import prim
from fulgurite.ir import layouts, sizes
from fulgurite.ir.layouts import Strides
from fulgurite.ir.op import Op, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value
from fulgurite.lowering.loops.loop_fusion import Kind, Statement

# In elements. A shorter step would leave vector lanes idle, and a longer one has fewer rows.
_SHORTEST_STEP = 16
_KEEP_DIMS = prim.slice, prim.pad, prim.cat, prim.linear_scan


def follow_scans(
    ops: Sequence[Op], strides: dict[SSAValue, Strides], shape_env: ShapeEnv
) -> set[SSAValue]:
    """Give each scan its order in `strides`, and so each value of its size that it meets.

    Returns all those values.
    """
    done: set[SSAValue] = set()
    for scan in (op for op in ops if op.operator is prim.linear_scan):
        own = _order(scan, strides[scan.results[0]], shape_env)
        waiting: list[tuple[SSAValue, Sequence[int]]] = [(scan.results[0], own)]
        while waiting:
            x, order = waiting.pop()
            if x not in done and producer(x):
                done.add(x)
                strides[x] = layouts.dense_strides(Value(x).shape, order)
                waiting += _neighbours(x, order)
    return done


def mark_statements(
    statements: Sequence[Statement],
    ops: Sequence[Op],
    beside: Set[SSAValue],
    stored: Mapping[SSAValue, object],
) -> None:
    """`beside` is what `follow_scans` has returned."""
    later = set(beside)
    for op in ops:
        later.update(() if later.isdisjoint(op.operands) else op.results)
    buffers = {stored[x] for x in later if x in stored}
    steps = {x.width(x.split + 1) for x in statements if x.kind is Kind.SCAN and x.split}
    for each in statements:
        each.follows_scans = each.value in later or each.buffer in buffers
        if each.kind is Kind.ACROSS_ROWS and each.value in beside:
            split = len(each.order) - len(each.reduced)
            is_innermost = set(each.order[split:]) == set(each.reduced)
            each.is_by_steps = is_innermost and each.width(split) in steps


def _order(scan: Op, strides: Strides, shape_env: ShapeEnv) -> list[int]:
    """The steps go as far inside as they can, so that a row's states stay in cache."""
    shape, dim = scan.values[0].shape, scan.argument("dim")
    order = list(layouts.order_of(shape, strides, shape_env))
    outer, inner = order[: order.index(dim)], order[order.index(dim) + 1 :]
    while shape_env.hint(sizes.product(shape[each] for each in inner[1:])) >= _SHORTEST_STEP:
        outer.append(inner.pop(0))
    return [*outer, dim, *inner]


def _neighbours(x: SSAValue, order: Sequence[int]) -> Iterator[tuple[SSAValue, Sequence[int]]]:
    for op in (x.owner, *(use.operation for use in x.uses)):
        if not isinstance(op, Op):
            continue
        ends = [y for y in (*op.operands, *op.results) if y is not x and Value(y).is_tensor]
        if prim.kind_of(op) is prim.Kind.POINTWISE or op.operator in _KEEP_DIMS:
            yield from ((y, order) for y in ends)
        elif op.operator is prim.permute:
            dims = op.argument("dims")
            yield ends[0], [dims[dim] if op is x.owner else dims.index(dim) for dim in order]
