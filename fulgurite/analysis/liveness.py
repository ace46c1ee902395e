"""When each tensor's memory is in use during one step, at the example sizes."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from fulgurite.analysis.aliasing import is_in_an_argument, memory_of
from fulgurite.analysis.roles import flattened
from fulgurite.dialects import fusion, mem
from fulgurite.dialects.torch import autograd, flow, saving
from fulgurite.ir import calls, functions
from fulgurite.ir.op import Op, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value


class LiveRange(NamedTuple):
    """The memory of `value` is in use from the op at position `first` through that at `last`."""

    value: Value
    first: int
    last: int
    bytes: int


@attrs.frozen(eq=False)
class Liveness:
    """`ops` are in the order in which they run. Arguments and views have no range."""

    ops: Sequence[Operation]
    ranges: Sequence[LiveRange]

    @property
    def bytes_in_use(self) -> list[int]:
        """While each op runs."""
        changes = [0] * (len(self.ops) + 1)
        for _, first, last, size in self.ranges:
            changes[first] += size
            changes[last + 1] -= size
        return list(itertools.accumulate(changes[:-1]))

    @property
    def peak_bytes(self) -> int:
        """The most that is in use at once."""
        return max(self.bytes_in_use, default=0)

    def live_at(self, position: int) -> list[LiveRange]:
        """What is in use while the op at this position runs, the largest first."""
        live = (each for each in self.ranges if each.first <= position <= each.last)
        return sorted(live, key=lambda each: -each.bytes)


def last_uses(
    ops: Iterable[Operation], key: Callable[[SSAValue], SSAValue] = lambda x: x
) -> dict[SSAValue, Operation]:
    """The last op that reads or makes each value. With `memory_of` as the key, each memory."""
    return {key(x): op for op in ops for x in (*op.results, *op.operands)}


def _ops_of_main(module: ModuleOp, operator: object) -> list[Op]:
    main = functions.lookup(module, "main")
    return [op for op in functions.body(main) if op.operator is operator]


def saved_values(module: ModuleOp) -> list[Value]:
    """What backward holds besides arguments: a value for each memory, however many views it has."""
    nodes = _ops_of_main(module, autograd.attach)
    saved = dict.fromkeys(memory_of(x) for node in nodes for x in node.argument("saved"))
    tensors = (x for x in saved if producer(x) and isinstance(x.type, TensorType))
    return [x for x in tensors if not saving.is_offloaded(x.ssa)]


def liveness_of(module: ModuleOp) -> Liveness:
    """Of a forward, and then a backward from every output while the caller keeps the outputs.

    Before `autodiff` there is only forward. Calls and checkpoints are inlined, in a copy.
    """
    module = flattened(module)
    main, forwards = functions.lookup(module, "main"), _ops_of_main(module, autograd.call)
    ops = list((autograd.callee(forwards[0], module) if forwards else main).body.block.ops)
    kept, given = list(functions.returned(main)), dict[SSAValue, SSAValue]()
    gradients: dict[SSAValue, SSAValue] = {}
    for node in reversed(_ops_of_main(module, autograd.attach) if forwards else []):
        backward = autograd.callee(node, module)
        passed = [x.ssa for x in node.argument("saved")] + list(map(gradients.get, node.results))
        pairs = zip(backward.args, passed, strict=True)
        owners: dict[SSAValue, SSAValue] = {arg: memory_of(x) for arg, x in pairs if x}
        given |= {arg: given.get(owner, owner) for arg, owner in owners.items()}
        for x, gradient in zip(node.argument("inputs"), functions.returned(backward), strict=True):
            gradients.setdefault(x.ssa, gradient)
        ops += backward.body.block.ops
    kept += (gradient for x, gradient in gradients.items() if not producer(x))
    return liveness_along(ops, given, kept, ShapeEnv(module))


def liveness_along(
    ops: Sequence[Operation],
    given: Mapping[SSAValue, SSAValue],
    kept: Iterable[SSAValue],
    shape_env: ShapeEnv,
) -> Liveness:
    """Memory is in use from its op to its last use. `given` names the memory of arguments."""

    def memory(value: SSAValue) -> SSAValue:
        return given.get(owner := memory_of(value), owner)

    first: dict[SSAValue, int] = {}
    last: dict[SSAValue, int] = {}
    reused: set[SSAValue] = set()
    for time, op in enumerate(ops):
        operator = op.operator if isinstance(op, Op) else None
        if operator in mem.BUFFERS:  # The kernel's result counts in its place.
            reused.update(op.operands)
            continue
        first.update((y, time) for y in op.results if not is_in_an_argument(y))
        used = (x for x in op.operands if x not in reused)
        last.update((memory(x), time) for x in (*op.results, *used))
        if operator is fusion.launch:
            last.update((memory(x), time - 1) for x in op.operands if x in reused)
    last.update((memory(x), len(ops) - 1) for x in kept)
    ranges = [
        LiveRange(Value(x), first.get(x, 0), last[x], size)
        for x in dict.fromkeys((*given.values(), *first))
        if producer(x)
        and memory(x) is x
        and x in last
        and (size := shape_env.bytes_of(flow.counted_type(x)))
        if not saving.is_offloaded(x)
    ]
    for time, op in enumerate(ops):
        if op.regions and isinstance(op, Op) and flow.is_flow(op) and op.results:
            ranges.append(LiveRange(Value(op.results[0]), time, time, _scratch_of(op, shape_env)))
    return Liveness(ops, ranges)


def _scratch_of(op: Op, shape_env: ShapeEnv) -> int:
    """What a branch or a loop holds beside its results: one trip's peak, or the rows of a stack."""
    count, peaks = len(flow.operands_of(op).carries), [0]
    for block in (region.block for region in op.regions):
        callees = calls.by_callee(calls.calls_in(block))
        inner = next((func.body.block for func in callees), block)
        kept = functions.terminator(inner).operands
        peaks.append(liveness_along(list(inner.ops), {}, kept, shape_env).peak_bytes)
    sizes = [shape_env.bytes_of(type) for type in op.result_types]
    if op.operator is flow.cond:
        return max(max(peaks) - sum(sizes), 0)
    return max(peaks + sizes[count:])
