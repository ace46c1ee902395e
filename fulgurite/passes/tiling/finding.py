"""Finds the matmuls whose results are far larger than their operands, and what uses those."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
import torch
from xdsl.ir import Block, Operation, SSAValue

from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import FLOATS, HALVES
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import functions, sizes
from fulgurite.ir.interfaces import may_fail
from fulgurite.ir.op import Op, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Shape, Size
from fulgurite.ir.value import Value, is_tensor

# A tile of each operand and of each result has to stay in the cache, or in registers.
MAX_DEPTH = 256
_MIN_SIDE, _MAX_OPS = 64, 160
# How many times its depth each side must be. Backward repeats the matmul, and a single one, such as
# a layer's, is a better shape for the library.
_SIDE_IF_BATCHED, _SIDE_IF_SINGLE = 2, 8

_PLAIN, _ADDING = (aten("mm"), aten("bmm")), aten("baddbmm")
# Like a comparison, these jump at a whole number.
_STEPS = prim.sign, prim.floor, prim.ceil, prim.trunc


class Product(NamedTuple):
    """`alpha * a @ b + beta * bias`."""

    a: Value
    b: Value
    bias: Value | None = None
    beta: float = 0
    alpha: float = 1


def product_of(op: Op) -> Product | None:
    if op.operator in _PLAIN:
        found = Product(*op.arguments)
    elif op.operator is _ADDING:
        bias, a, b, beta, alpha = op.arguments
        found = Product(a, b, None if beta == 0 else bias, beta, alpha)
    elif op.operator is prim.dot_general:
        a, b, contracted, batch = op.arguments
        leading = tuple(range(a.ndim - 2))
        is_plain = (contracted, batch) == (((a.ndim - 1,), (a.ndim - 2,)), (leading, leading))
        found = Product(a, b) if is_plain and a.ndim == b.ndim else None
    else:
        return None
    if found is None or isinstance(found.alpha, Value) or isinstance(found.beta, Value):
        return None
    return found if found.a.dtype in (*FLOATS, *HALVES) and not op.values[0].grad else None


def makes_scores(op: Op, shape_env: ShapeEnv) -> bool:
    product = product_of(op)
    return product is not None and is_shallow(op.values[0].shape, product.a.shape[-1], shape_env)


def is_shallow(shape: Shape, depth: Size, shape_env: ShapeEnv) -> bool:
    """Whether a matmul with a result of this shape is worth computing in tiles."""
    *batch, rows, columns = shape
    count = shape_env.hint(sizes.product(batch))
    if not count or not 1 <= shape_env.hint(depth) <= MAX_DEPTH:
        return False
    if sizes.depends_on_data((shape, depth)):  # Tiles take guards.
        return False
    side = min(shape_env.hint(rows), shape_env.hint(columns))
    # Lengths that are short in the example may be long in the next call.
    if batch and side and list(map(sizes.is_symbolic, (rows, columns, depth))) == [1, 1, 0]:
        return True
    times = _SIDE_IF_BATCHED if batch else _SIDE_IF_SINGLE
    return side >= max(_MIN_SIDE, times * shape_env.hint(depth))


def swaps(op: Op) -> bool | None:
    """Whether a view exchanges the last two dimensions, or keeps the order. None for any other."""
    if op.operator is not prim.permute:
        return False if op.operator is prim.reshape else None
    x, dims = op.arguments
    order = [dim for dim in dims if x.shape[dim] != 1]
    if order == (kept := sorted(order)):
        return False
    return True if order == [*kept[:-2], kept[-1], kept[-2]] else None


Origins = Mapping[SSAValue, frozenset[Op]]


def origins(ops: Sequence[Op], is_source: Callable[[Op], bool]) -> Origins:
    """For each value that has an element for each score, the matmuls that it follows from."""
    found: dict[SSAValue, frozenset[Op]] = {}
    for op in ops:
        if given := [found[x] for x in op.operands if x in found]:
            is_pointwise = prim.kind_of(op) is prim.Kind.POINTWISE and not may_fail(op)
            if (is_pointwise or swaps(op) is not None) and not op.values[0].grad:
                found[op.results[0]] = frozenset[Op]().union(*given)
        elif is_source(op):
            found[op.results[0]] = frozenset([op])
    return found


@attrs.define
class Cluster:
    """Scores that pointwise ops and views connect."""

    # `[*batch, rows, columns]`.
    shape: Shape
    # For each, whether its elements are in the order of `[*batch, columns, rows]` instead.
    is_transposed: dict[SSAValue, bool]

    def sides(self, x: SSAValue) -> Shape:
        return self.shape[:-3:-1] if self.is_transposed[x] else self.shape[-2:]

    def is_matrix(self, x: SSAValue) -> bool:
        """Whether its last two dimensions are the rows and the columns, in either order."""
        return Value(x).shape[-2:] == self.sides(x)

    def users(self) -> Iterator[Operation]:
        """The ops that read scores and give none."""
        found = (user for x in self.is_transposed for user in functions.users(x))
        for user in dict.fromkeys(found):
            if not any(y in self.is_transposed for y in user.results):
                yield user

    def reduces(self, op: Operation, shape_env: ShapeEnv) -> bool:
        """Whether an op that reads scores can take them a tile at a time."""
        read = [x for x in op.operands if x in self.is_transposed]
        if not isinstance(op, Op) or len(read) != 1 or any(y.grad for y in op.values):
            return False
        x = Value(read[0])
        if not x.dtype.is_floating_point:
            return False
        if op.operator is prim.scatter:
            start, _, _, updates, reduction = op.arguments
            is_table = start.ndim == 1 and is_short(start, self.shape, shape_env)
            return is_table and updates == x and reduction == "sum"
        if not self.is_matrix(x.ssa):
            return False
        if op.operator in (prim.sum, prim.amax, prim.amin):
            return op.literals[1][-1] >= x.ndim - 2
        if (product := product_of(op)) is None or x not in product[:2]:
            return False
        depth = product.b.shape[-1] if x == product.a else product.a.shape[-2]
        return 1 <= shape_env.hint(depth) <= MAX_DEPTH


def is_short(table: Value, shape: Shape, shape_env: ShapeEnv) -> bool:
    """Whether each matrix of scores can have its own copy of what a scatter adds to."""
    return 1 <= shape_env.hint(table.numel) <= MAX_DEPTH * shape_env.hint(shape[-2] + shape[-1])


def clusters(found: Origins) -> Iterator[Cluster]:
    seen: set[SSAValue] = set()
    for value, sources in found.items():
        if value not in seen and value.owner in sources:
            cluster = _connected(value, found)
            seen.update(cluster.is_transposed)
            yield _oriented(cluster)


def _connected(first: SSAValue, found: Origins) -> Cluster:
    cluster, waiting = Cluster(Value(first).shape, {first: False}), [first]
    while waiting:
        x = waiting.pop()
        for op in (producer(x), *functions.users(x)):
            if not isinstance(op, Op) or not op.results or op.results[0] not in found:
                continue
            for y in (*op.operands, *op.results):
                if y in found and y not in cluster.is_transposed:
                    cluster.is_transposed[y] = cluster.is_transposed[x] != bool(swaps(op))
                    waiting.append(y)
    return cluster


def _oriented(cluster: Cluster) -> Cluster:
    """With the finest batch that any of its values has, and its maximum along the columns."""
    flags = cluster.is_transposed
    leading = (Value(x).shape[:-2] for x in flags if cluster.is_matrix(x))
    batch = max((tuple(size for size in shape if size != 1) for shape in leading), key=len)
    cluster.shape = (*batch, *cluster.shape[-2:])
    for op in cluster.users():
        if isinstance(op, Op) and op.operator is prim.amax:
            x, dims = op.arguments
            if dims == (x.ndim - 2 + flags[x.ssa],):
                shape = (*batch, *cluster.shape[:-3:-1])
                return Cluster(shape, {y: not flag for y, flag in flags.items()})
            break
    return cluster


def obstacle(cluster: Cluster, forward: Block, shape_env: ShapeEnv) -> str | None:
    """Why the scores have to be in memory, if they do."""
    flags, users = cluster.is_transposed, list(cluster.users())
    ops = [op for x in flags if (op := producer(x))]
    if len(ops) > _MAX_OPS:
        return f"more than {_MAX_OPS} ops work on its scores"
    if not all(_agrees(op, cluster) for op in ops):
        return "a view mixes up its rows and columns"
    sinks = [user for user in users if cluster.reduces(user, shape_env)]
    # What backward has to store whole, such as a gradient of that shape, is still not saved.
    is_saved = any(op.parent is forward for op in ops)
    for user in (user for user in users if user not in sinks):
        if user.parent is forward or not is_saved:
            is_result = user.name in ("torch.result", "func.return", "torch.yield")
            return "its scores are a result" if is_result else f"{user.name} needs all scores"
    if any(_compares_with(op, sinks) for op in ops):
        return "its scores are compared with their own reduction"
    return None if sinks else "nothing reduces its scores"


def _agrees(op: Op, cluster: Cluster) -> bool:
    flags, (y,) = cluster.is_transposed, op.results
    given = [x for x in op.operands if x in flags]
    if any((flags[x] != flags[y]) != bool(swaps(op)) for x in given):
        return False
    if swaps(op):
        shape = [size for size in Value(y).shape if size != 1]
        return tuple(shape[-2:]) == cluster.sides(y)
    return Value(y).numel == sizes.product(cluster.shape) and bool(given or cluster.is_matrix(y))


def _compares_with(op: Op, sinks: Collection[Operation]) -> bool:
    """Two evaluations of a score may differ in the last bit, and then none equals the maximum."""
    is_comparison = op.values[0].dtype == torch.bool and Value(op.operands[0]).dtype != torch.bool
    if not is_comparison and op.operator not in _STEPS:
        return False
    reached = _sinks_before(op, sinks)
    if len(list(filter(is_tensor, op.arguments))) == 2:
        return bool(reached)
    # Beside a number, a tie is certain in `s - s.amax() == 0`, but no longer after a softmax's sum.
    extrema = {sink for sink in reached if sink.operator in (prim.amax, prim.amin)}
    summed = (_sinks_before(sink, extrema) for sink in reached if sink not in extrema)
    return bool(extrema.difference(*summed))


def _sinks_before(op: Op, sinks: Collection[Operation]) -> list[Op]:
    """Those that an op follows from, with no library call between them."""
    seen, waiting = {op: None}, [op]
    while waiting:
        for source in map(producer, waiting.pop().operands):
            if source and source not in seen and (prim.kind_of(source) or source in sinks):
                seen[source] = None
                waiting.append(source)
    return [source for source in seen if source in sinks]
