"""The FLOPs and the memory traffic of each op, and the `nn.Module` that they are owed to."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fulgurite.analysis.aliasing import is_in_an_argument
from fulgurite.analysis.flops import matmul_flops, other_flops
from fulgurite.analysis.roles import Direction, Role, directions, flattened, role_of
from fulgurite.dialects import fusion, mem, prim
from fulgurite.dialects.torch import boundary, flow
from fulgurite.dialects.torch.library import Fact, facts_of
from fulgurite.ir import calls, functions, sizes
from fulgurite.ir.op import Op, module_of, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.ir.value import Value


@attrs.frozen
class Cost:
    """Each field is an integer, or a sympy expression of symbolic sizes. Costs can be added."""

    # All floating-point operations, and those of them in matmuls, convolutions and attention.
    flops: Size = 0
    matmul_flops: Size = 0
    # What is read from memory and written to it.
    bytes: Size = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.flops + other.flops,
            self.matmul_flops + other.matmul_flops,
            self.bytes + other.bytes,
        )

    def __mul__(self, times: Size) -> "Cost":
        fields = self.flops, self.matmul_flops, self.bytes
        return self if times == 1 else Cost(*(sizes.normalize(size * times) for size in fields))

    def at(self, symbols: Mapping[str, Any] | ShapeEnv) -> "Cost":
        """In numbers, for values of the symbols such as `{"s0": 128}`."""
        fields = self.flops, self.matmul_flops, self.bytes
        return Cost(*(sizes.evaluate(size, symbols) for size in fields))  # pyright: ignore[reportArgumentType]


class Work(NamedTuple):
    """An op that computes or copies a tensor. `kernel` is the region or launch that it is in."""

    op: Op
    direction: Direction
    cost: Cost
    kernel: Op | None


def cost_of(op: Op, *, symbolic: bool = False) -> Cost:
    """What an op, region, launch or call takes: at the example sizes, unless `symbolic`."""
    shape_env = ShapeEnv(module_of(op))
    total = _total(_runs([op], shape_env), shape_env)
    return total if symbolic else total.at(shape_env)


def work_in(module: ModuleOp, *, symbolic: bool = False) -> list[Work]:
    """All that a step computes, function by function, with each kernel taken apart.

    An op that several layers share, in a kernel or a function, comes as a copy for each.
    """
    module = flattened(module)
    shape_env, found = ShapeEnv(module), list[Work]()
    bodies = flow.calls_in_regions(module)
    for func, direction in directions(module).items():
        for op, times in _runs([] if func in bodies else functions.body(func), shape_env):
            kernel = op if fusion.is_fused(op) else None
            for part, once in costs_inside(op, shape_env).items():
                cost = once * times
                found.append(
                    Work(part, direction, cost if symbolic else cost.at(shape_env), kernel)
                )
    return found


def _runs(ops: Iterable[Op], shape_env: ShapeEnv) -> Iterator[tuple[Op, Size]]:
    """The ops in calls and regions too, each with how often it runs.

    A `torch.cond` counts as its costlier branch. A loop whose data ends it counts as one trip.
    """

    def weight(runs: Iterable[tuple[Op, Size]]) -> tuple[Size, Size]:
        cost = _total(runs, shape_env).at(shape_env)
        return cost.flops, cost.bytes

    for op in ops:
        if op.operator is calls.call:
            yield from _runs(functions.body(calls.callee(op)), shape_env)
        elif flow.is_flow(op):
            regions = [list(_runs(functions.ops_of(x.block), shape_env)) for x in op.regions]
            taken = [max(regions, key=weight)] if op.operator is flow.cond else regions
            trips = flow.trip_count(op) or 1
            yield from ((inner, times * trips) for runs in taken for inner, times in runs)
        else:
            yield op, 1


def _total(runs: Iterable[tuple[Op, Size]], shape_env: ShapeEnv) -> Cost:
    costs = (x * times for op, times in runs for x in costs_inside(op, shape_env).values())
    return sum(costs, Cost())


def cost_by_module(
    module: ModuleOp, direction: Direction | None = None, *, symbolic: bool = False
) -> dict[str, Cost]:
    """The cost of each `nn.Module`, with those inside of it, by its path. The model's is `""`."""
    if direction not in (None, "forward", "backward"):
        raise ValueError(f"the direction is 'forward', 'backward' or None, got {direction!r}")
    totals = defaultdict[str, Cost](Cost, {"": Cost()})
    for work in work_in(module, symbolic=symbolic):
        if direction in (None, work.direction):
            for path in paths_to(work.op.module):
                totals[path] += work.cost
    return dict(totals)


def paths_to(path: str) -> list[str]:
    """The root's path, and each further one down to `path`."""
    names = path.split(".") if path else []
    return [".".join(names[:count]) for count in range(len(names) + 1)]


def does_work(op: Op) -> bool:
    if op.operator is boundary.write_back:
        return not _is_written_in_place(op.operands[1])
    copies = op.operator in (mem.copy, mem.store)
    return copies or role_of(op) in (Role.KERNEL, Role.LIBRARY, Role.UNFUSED)


def costs_inside(op: Op, shape_env: ShapeEnv) -> dict[Op, Cost]:
    """The symbolic cost of each op that works in a kernel, or else that of the op itself."""
    if not does_work(op):
        return {}
    if fusion.is_fused(op):
        return _costs_in_kernel(op, shape_env)
    moved = sum(size for _, size in _reads(op, shape_env))
    # In place, an op writes no more than it is given.
    moved += moved if mem.IN_PLACE in op.attributes else sum(map(_bytes, op.results))
    return {op: _cost(op, moved, shape_env)}


def _cost(op: Op, moved: Size, shape_env: ShapeEnv) -> Cost:
    in_matmuls = matmul_flops(op)
    return Cost(in_matmuls or other_flops(op, shape_env), in_matmuls, moved)


def _costs_in_kernel(op: Op, shape_env: ShapeEnv) -> dict[Op, Cost]:
    """An operand is charged to the first op that reads it, and a result to its maker."""
    block = fusion.own_body(op)
    ops = functions.ops_of(block)
    moved: dict[Op, Size] = dict.fromkeys(filter(does_work, ops), 0)
    given = (_distinct_bytes(x, shape_env) for x in fusion.inputs_of(op))
    unread: dict[SSAValue, Size] = dict(zip(block.args, given, strict=True))
    seen: set[SSAValue] = set()
    for inner in moved:
        for x, size in _reads(inner, shape_env):
            if (root := functions.storage_root(x)) in unread and x not in seen:
                seen.add(x)
                moved[inner] += (size := _least((size, unread[root]), shape_env))
                unread[root] -= size
    for y in functions.terminator(block).operands:
        root = functions.storage_root(y)
        maker = producer(root) or producer(y) or op
        moved[maker] = moved.get(maker, 0) + _bytes(y) + unread.pop(root, 0)
    return {inner: _cost(inner, size, shape_env) for inner, size in moved.items()}


def _reads(op: Op, shape_env: ShapeEnv) -> Iterator[tuple[SSAValue, Size]]:
    facts = facts_of(op.operator)
    only_overwrites = op.operator is boundary.write_back or mem.IN_PLACE in op.attributes
    unread = only_overwrites or Fact.ONLY_SHAPES in facts
    for x in dict.fromkeys(op.operands[len(op.results) if op.operator is mem.store else unread :]):
        size = _distinct_bytes(x, shape_env)
        if x is op.operands[0] and (op.operator is prim.gather or Fact.LOOKS_UP in facts):
            size = _least((size, _bytes(op.results[0])), shape_env)
        yield x, size


def _distinct_bytes(x: SSAValue, shape_env: ShapeEnv) -> Size:
    """A broadcast has no more bytes than what it views."""
    chain = [x]
    while (view := producer(chain[-1])) is not None and view.operator.is_view:
        chain.append(view.operands[0])
    return _least(map(_bytes, chain), shape_env)


def _least(choices: Iterable[Size], shape_env: ShapeEnv) -> Size:
    return min(choices, key=shape_env.hint)


def _bytes(value: SSAValue) -> Size:
    x = Value(value)
    return sizes.normalize(x.numel * x.dtype.itemsize) if x.is_tensor else 0


def _is_written_in_place(value: SSAValue) -> bool:
    if (op := producer(value)) is not None and op.operator is boundary.result:
        return _is_written_in_place(op.operands[0])
    return is_in_an_argument(value)
