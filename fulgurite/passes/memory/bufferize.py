from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from fulgurite import targets
from fulgurite.analysis.aliasing import memory_of
from fulgurite.analysis.liveness import last_uses
from fulgurite.dialects import fusion, mem
from fulgurite.dialects.torch import autograd, boundary, constants, flow, outlining
from fulgurite.ir import calls, functions, layouts
from fulgurite.ir.contracts import Property
from fulgurite.ir.op import Op
from fulgurite.ir.types import ScalarType
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.partition import Partitioned
from fulgurite.passes.autodiff.saved_by_eager import snapshot_unshared
from fulgurite.passes.autodiff.steps import merge_step
from fulgurite.passes.cuda_graphs import RECORDINGS
from fulgurite.passes.expansion import expand_associative_scans
from fulgurite.passes.memory import copies, in_place
from fulgurite.passes.memory.calls import hoist_views
from fulgurite.passes.memory.partial_writes import write_parts_in_place
from fulgurite.passes.memory.stages import stages_of


@dataclass(frozen=True)
class Bufferize(ModulePass):
    """State each allocation, copy, free and result written in place, as an op of `mem`.

    It inlines all calls but those of repeated functions, and cuts a large backward function into
    stages. A module on which it has not run is bufferized when it is loaded. Any later pass first
    undoes it, unless that pass requires `bufferize`, and it runs again at the end of the pipeline.
    """

    name = "bufferize"
    establishes = Property(
        "memory is stated", lambda module: None if mem.is_bufferized(module) else module
    )

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        unbufferize(op)
        bufferize(op)


def bufferize(module: ModuleOp) -> None:
    merge_step(module)
    outlining.inline(module, keep=calls.is_repeated)
    expand_associative_scans(module)
    hoist_views(module)
    if partitioned := Partitioned.of(module):
        snapshot_unshared(partitioned)
    callers: defaultdict[FuncOp, list[Op]] = defaultdict(list)
    for op in functions.bodies(module):
        if op.operator in (autograd.call, autograd.attach):
            callers[autograd.callee(op, module)].append(op)
        elif op.regions and flow.is_flow(op):
            _bufferize_regions(op)
    # @main has to know which of forward's results are copies.
    for func in sorted(functions.functions(module), key=lambda f: f.sym_name.data == "main"):
        block, updates = func.body.block, set[SSAValue]()
        if func.sym_name.data == "main":
            copies.copy_overwritten_arguments(func)
            updates = _update_in_place(func)
        for op in in_place.accumulations(func):
            op.attributes[mem.ACCUMULATES] = UnitAttr()
        copies.copy_shared_results(block)
        if any(caller.operator is autograd.call for caller in callers[func]):
            copies.copy_unsaved_arguments(func)
        elif callers[func]:
            _hand_over_gradients(func, callers[func], module)
        elif calls.REPEATED in func.attributes:
            copies.copy_returned(block, copies.shared_returns(block), functions.terminator(block))
        _give_buffers(func, updates)
        insert_frees(block)
    module.attributes[mem.BUFFERIZED] = UnitAttr()


def unbufferize(module: ModuleOp) -> None:
    """Leave only values, which a pass can rewrite without a thought for memory."""
    if module.attributes.pop(mem.BUFFERIZED, None) is None:
        return
    for op in reversed(functions.bodies(module)):
        op.attributes.pop(mem.IN_PLACE, None)
        op.attributes.pop(mem.ACCUMULATES, None)
        if op.operator is fusion.launch:
            fusion.set_outs(op, ())
        elif op.operator is mem.copy:
            functions.replace_op(op, op.operands)
        elif op.operator is mem.store:
            functions.replace_op(op, op.operands[len(op.results) :])
        elif mem.is_memory_op(op):
            op.detach()
            op.erase()


def _bufferize_regions(op: Op) -> None:
    """What a region yields becomes a result as it is, unless it is stacked."""
    for block in flow.bodies_of(op):
        shared = copies.shared_returns(block)
        if flow.trip_count(op) is not None:
            shared.intersection_update(range(len(op.argument("carries"))))
        copies.copy_returned(block, shared, functions.terminator(block))
    for region in op.regions:
        insert_frees(region.block)


def _update_in_place(main: FuncOp) -> set[SSAValue]:
    """Returns the results of kernels that go into an argument."""
    write_parts_in_place(main)
    (updates, stored), block = in_place.kernel_updates(main), main.body.block
    for op, results in stored.items():
        _store_after(op, results)
    writing = (op for op in functions.body(main) if op.operator is mem.store)
    first = {*writing, *(y.owner for y in updates)}
    visible = (op for op in block.ops if boundary.is_epilogue(op) or op in first)
    block.insert_op_before(mem.commit.create([], ()), next(visible, functions.terminator(block)))
    return updates


def _store_after(op: Op, results: Sequence[SSAValue]) -> None:
    handed = [boundary.result_written(y) for y in results]
    targets = [Value(target) for target in map(boundary.destination_of, results) if target]
    store = mem.store.create([targets, list(map(Value, results))], [y.type for y in results])
    store.location = op.location
    assert op.parent is not None
    op.parent.insert_op_after(store, op)
    for result, y in zip(filter(None, handed), store.results, strict=True):
        result.operands[0] = y


def _hand_over_gradients(backward: FuncOp, nodes: Sequence[Op], module: ModuleOp) -> None:
    block, end = backward.body.block, functions.terminator(backward.body.block)
    shared = copies.shared_returns(block, len(nodes[0].results))
    # Stages depend on which weights a node has, and a CUDA graph is replayed whole.
    is_whole = len(nodes) > 1 or RECORDINGS in backward.attributes
    stages = [] if is_whole else stages_of(nodes[0], module)
    if len(stages) < 2:
        return copies.copy_returned(block, shared, end)
    for ops, positions in stages:
        for op in ops:
            op.detach()
            block.insert_op_before(op, end)
        copies.copy_returned(block, shared.intersection(positions), end)
        gradients = [Value(end.operands[position]) for position in positions]
        block.insert_op_before(mem.hand_over.create([gradients, positions], ()), end)


def _give_buffers(func: FuncOp, updates: Collection[SSAValue]) -> None:
    block = func.body.block
    last_use = last_uses(block.ops)
    # A replay would overwrite the same memory whoever holds it by then.
    may_reuse = RECORDINGS not in func.attributes
    for op in functions.body(func):
        name = fusion.target_of(op) if op.operator is fusion.launch else None
        if name is None or not targets.target(name).takes_outs:
            continue
        outs: list[Op] = []
        allowed = fusion.overwrites(op) or [None] * len(op.results)
        for y, strides, index in zip(op.results, layouts.result_strides(op), allowed, strict=True):
            x = None if index is None else op.operands[index]
            if constants.is_constant(x and memory_of(x)):
                x = None
            if x is not None and y in updates:
                outs.append(mem.reuse.create([Value(memory_of(x)), strides], [y.type]))
            elif (
                x is not None
                and may_reuse
                and last_use[x] is op
                and list(op.operands).count(x) == 1
            ):
                outs.append(mem.reuse_if_unique.create([Value(x), strides], [y.type]))
            else:
                outs.append(mem.alloc.create([strides], [y.type]))
            outs[-1].location = op.location
        block.insert_ops_before(outs, op)
        fusion.set_outs(op, [buffer.values[0] for buffer in outs])


def insert_frees(block: Block) -> None:
    """Let go of each value after its last use. The epilogue of @main needs nothing more."""
    last_use = dict.fromkeys(block.args) | last_uses(block.ops)
    dying: dict[Operation | None, list[Value]] = {}
    for value, op in last_use.items():
        if not isinstance(value.type, ScalarType):
            dying.setdefault(op, []).append(Value(value))
    previous: Operation | None = None
    for op in list(block.ops):
        if previous in dying:
            block.insert_op_before(mem.free.create([dying[previous]], ()), op)
        if boundary.is_epilogue(previous := op):
            break


def standalone(block: Block, *, owns_results: bool = False) -> Block:
    """Bufferize a block that no pass has, such as a region that runs op by op."""
    if owns_results:
        copies.copy_returned(block, copies.shared_returns(block), functions.terminator(block))
    insert_frees(block)
    return block
