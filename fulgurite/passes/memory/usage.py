"""Reads the memory of one step off the IR, at the example sizes. Arguments do not count."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from fulgurite.analysis.aliasing import memory_of
from fulgurite.dialects import fusion, mem
from fulgurite.dialects.torch import autograd, head_loss
from fulgurite.ir import functions
from fulgurite.ir.op import Op, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import TensorType


def _ops_of_main(module: ModuleOp, operator: object) -> list[Op]:
    main = functions.lookup(module, "main")
    return [op for op in functions.body(main) if op.operator is operator]


def saved_values(module: ModuleOp) -> list[SSAValue]:
    """The tensors that backward holds: one value for each storage, however many views it has."""
    nodes = _ops_of_main(module, autograd.attach)
    saved = dict.fromkeys(memory_of(x.ssa) for node in nodes for x in node.argument("saved"))
    return [memory for memory in saved if producer(memory) and isinstance(memory.type, TensorType)]


def saved_bytes(module: ModuleOp) -> int:
    return sum(ShapeEnv(module).bytes_of(value.type) for value in saved_values(module))


def peak_bytes(module: ModuleOp) -> int:
    """The most that is in use during a forward, and then a backward while the outputs are kept."""
    main, calls = functions.lookup(module, "main"), _ops_of_main(module, autograd.call)
    ops = list((autograd.callee(calls[0], module) if calls else main).body.block.ops)
    kept, given = list(functions.returned(main)), dict[SSAValue, SSAValue]()
    gradients: dict[SSAValue, SSAValue] = {}
    for node in reversed(_ops_of_main(module, autograd.attach) if calls else []):
        backward = autograd.callee(node, module)
        passed = [x.ssa for x in node.argument("saved")] + list(map(gradients.get, node.results))
        pairs = zip(backward.args, passed, strict=True)
        given.update((arg, given.get(memory_of(x), memory_of(x))) for arg, x in pairs if x)
        for x, gradient in zip(node.argument("inputs"), functions.returned(backward), strict=True):
            gradients.setdefault(x.ssa, gradient)
        ops += backward.body.block.ops
    kept += (gradient for x, gradient in gradients.items() if not producer(x))
    return peak_of(ops, given, kept, ShapeEnv(module))


def peak_of(
    ops: Sequence[Operation],
    given: Mapping[SSAValue, SSAValue],
    kept: Iterable[SSAValue],
    shape_env: ShapeEnv,
) -> int:
    """Memory is in use from its op to its last use. `given` names the memory of arguments."""

    def memory(value: SSAValue) -> SSAValue:
        return given.get(owner := memory_of(value), owner)

    first: dict[SSAValue, int] = {}
    last: dict[SSAValue, int] = {}
    changes = [0] * (len(ops) + 2)
    reused: set[SSAValue] = set()
    for time, op in enumerate(ops):
        operator = op.operator if isinstance(op, Op) else None
        if operator in mem.BUFFERS:  # The kernel's result counts in its place.
            reused.update(op.operands)
            continue
        results = list(op.results)
        if operator is fusion.launch:
            buffers = zip(op.results, map(producer, fusion.outs_of(op)), strict=False)
            updated = [y for y, buffer in buffers if buffer and buffer.operator is mem.reuse]
            results = [y for y in results if y not in updated]
        elif operator is head_loss.linear_cross_entropy:
            assert isinstance(op, Op)
            changes[time] += (scratch := head_loss.scratch_bytes(op, shape_env))
            changes[time + 1] -= scratch
        first.update((y, time) for y in results if mem.IN_PLACE not in op.attributes)
        used = (x for x in op.operands if x not in reused)
        last.update((memory(x), time) for x in (*op.results, *used))
        if operator is fusion.launch:
            last.update((memory(x), time - 1) for x in op.operands if x in reused)
    last.update((memory(x), len(ops)) for x in kept)
    for owner in {*first, *given.values()}:
        if producer(owner) and memory(owner) is owner and owner in last:
            changes[first.get(owner, 0)] += (size := shape_env.bytes_of(owner.type))
            changes[last[owner] + 1] -= size
    return max(itertools.accumulate(changes))
