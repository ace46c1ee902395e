"""Describes `torch.attach` and `torch.tape` ops to the runtime."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import OpResult, SSAValue

from fulgurite.analysis.aliasing import in_callee, memory_of
from fulgurite.dialects import mem
from fulgurite.dialects.torch import autograd, boundary, collectives
from fulgurite.dialects.torch.aten import Aten
from fulgurite.dialects.torch.library import Fact, facts_of, is_custom
from fulgurite.dialects.torch.random import generator_devices
from fulgurite.dialects.torch.saving import is_snapshot
from fulgurite.ir import calls, functions, sizes
from fulgurite.ir.op import Op, producer
from fulgurite.ir.types import can_have_grad
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.reference import position_on_tape
from fulgurite.runtime.artifact import Listener
from fulgurite.runtime.functions import Function, listed
from fulgurite.runtime.later import Later
from fulgurite.runtime.nodes import Attach, TensorSpec
from fulgurite.runtime.replay import Replay
from fulgurite.runtime.snapshots import Source
from fulgurite.runtime.staged_backward import Stage, StagedBackward
from fulgurite.runtime.tape import Rerun, Tape, no_tape

Write = Callable[[FuncOp], Function]
# It runs pipelines, so it stands above this module.
_DERIVING = "fulgurite.pipelines.node_functions"


def link_attach(op: Op, backward: Function | StagedBackward, replay: Replay | None) -> Attach:
    _, outputs, inputs, saved, *_ = op.arguments
    first_input = sum(output is not None for output in outputs)
    first_saved = first_input + len(inputs)
    tensors = [x for x in saved if x.is_tensor]
    sources = list(map(in_callee, (x.ssa for x in tensors)))
    return Attach(
        backward=backward,
        results=[TensorSpec(y.dtype, y.device, sizes.evaluator(y.shape)) for y in op.values],
        input_count=len(inputs),
        replay=replay,
        without_data=[index for index, output in enumerate(outputs) if output is None],
        own_results=replay.own_results if replay else (),
        first_input=first_input,
        first_saved=first_saved,
        tensors=[index for index, x in enumerate(saved, first_saved) if x.is_tensor],
        scalars=[index for index, x in enumerate(saved) if not x.is_tensor],
        snapshots={index: _source_of(x) for index, x in enumerate(sources) if is_snapshot(x)},
        rank_zero=[index for index, x in enumerate(tensors) if not x.shape],
        saved_dtypes=[x.dtype for x in tensors],
        saved_devices=[x.device for x in tensors],
        saved_shapes=sizes.evaluator([x.shape for x in tensors]),
    )


def _source_of(snapshot: SSAValue) -> Source:
    if producer(functions.storage_root(snapshot)):
        return Source.RESULT
    op = producer(snapshot)
    return Source.MOVABLE_ARGUMENT if op and op.argument("movable") else Source.ARGUMENT


def link_stages(op: Op, backward: FuncOp, function: Any) -> Function | StagedBackward:
    """`function` is what the backward of a `torch.attach` was printed as."""
    saved = [x for x in backward.args[: len(op.argument("saved"))] if Value(x).is_tensor]
    stages, read = list[Stage](), set[SSAValue]()
    for inner in functions.body(backward):
        if inner.operator is mem.hand_over:
            stages.append(Stage(inner.literals[1], [x.index for x in saved if x in read]))
            read.clear()
        elif inner.operator is not mem.free:
            read.update(map(memory_of, inner.operands))
    return StagedBackward(function, stages, op.values[0].device) if stages else function


def link_tape(op: Op, written: Collection[SSAValue], module: ModuleOp) -> Callable[..., list[Any]]:
    """`written` are the arguments that @main overwrites."""
    if not any(map(_needs_tape, functions.users(op.results[0]))):
        return no_tape
    reference = autograd.callee(op, module)
    tensors = [x for x in reference.args if Value(x).is_tensor]
    read = [x.index for x in tensors if x.first_use is not None]
    unread = [x.index for x in tensors if x.first_use is None]
    copied = {index for index in read if op.operands[index] in written}
    # Forward runs again whole, and could fail on indices that the caller has refilled.
    kept = (index for index in unread if op.operands[index] not in written)
    copied |= {index for index in kept if not can_have_grad(Value(op.operands[index]).dtype)}
    devices = generator_devices([*calls.ops_run_by(reference), *functions.bodies(module)])
    return functools.partial(listed, Tape, read, unread, copied, devices)


def link_replay(op: Op, module: ModuleOp, write: Write, listener: Listener) -> Replay | None:
    if (tape := producer(op.argument("tape"))) is None:
        return None
    vjp = (name := op.argument("vjp")) and functions.lookup(module, name.name)
    return Replay(
        node=Later(f"{_DERIVING}:NodeFunction", op, module, listener),
        vjp=vjp and Later(f"{_DERIVING}:joint_function", vjp, module, listener),
        is_outdated=tape.argument("outdated"),
        rerun=_link_rerun(op, tape, module, write) if _needs_tape(op) else None,
        argument_count=len(tape.operands),
        arguments=[position_on_tape(x.ssa, tape) for x in op.argument("inputs")],
        own_results=op.argument("own_results"),
    )


def _needs_tape(node: Any) -> bool:
    return node.operator is not autograd.attach or node.argument("residuals") is None


def _link_rerun(node: Op, tape: Op, module: ModuleOp, write: Write) -> Rerun:
    ops = calls.ops_run_by(autograd.callee(tape, module))
    return Rerun(
        saved_again=Later(_saved_again, node, tape, module, write),
        is_deterministic=all(map(_is_deterministic, ops)),
        has_custom_op=any(map(is_custom, ops)),
        has_collectives=any(map(collectives.communicates, ops)),
    )


def _is_deterministic(op: Op) -> bool:
    on_cpu = all(y.device.type == "cpu" for y in op.values if y.is_tensor)
    return on_cpu and not is_custom(op) and Fact.ATOMIC not in facts_of(op.operator)


def _saved_again(node: Op, tape: Op, module: ModuleOp, write: Write) -> Function:
    saved = [x.ssa for x in node.argument("saved")]
    call = next(filter(None, map(producer, saved)), None)
    if call is None or call.operator is not autograd.call or call.operands != tape.operands:
        return lambda symbols, arguments: [None] * len(saved)
    forward = write(autograd.callee(call, module))
    # The tape keeps no copy of an argument that no gradient depends on, such as a running mean.
    unread = [x.index for x in autograd.callee(tape, module).args if x.first_use is None]
    readers = (op for index in unread for op in functions.users(tape.operands[index]))
    stale = {_source(op.operands[1]) for op in readers if op.name == boundary.write_back.name}
    stale |= {autograd.callee(call, module).args[index] for index in unread}
    compared = {
        x for x in saved if x.owner is call and _is_repeatable(x) and _source(x) not in stale
    }
    positions = [call.results.index(x) if x in compared else None for x in saved]

    def run(symbols: Any, arguments: list[Any]) -> Sequence[Any]:
        results = forward(symbols, arguments)
        return [None if position is None else results[position] for position in positions]

    return run


def _source(value: SSAValue) -> SSAValue:
    op = producer(memory := memory_of(in_callee(value)))
    return _source(op.operands[0]) if op is not None and op.operator is mem.copy else memory


def _is_repeatable(value: SSAValue) -> bool:
    """The further results of a library call may be its scratch memory, unless they are indices."""
    root = functions.storage_root(in_callee(value))
    if calls.is_repeated(root.owner):
        return _is_repeatable(calls.returned_for(root))
    if not Value(root).is_tensor:
        return False
    is_further = isinstance(root, OpResult) and root.index > 0
    if is_further and isinstance(root.owner, Op) and isinstance(root.owner.operator, Aten):
        return Value(root).dtype is torch.int64 and Value(root).ndim > 0
    return True
