"""A user's `autograd.Function`: its forward inline, and its backward attached as a function."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block

from fulgurite import torch_internals as internals
from fulgurite.capture.recorder import Recorder
from fulgurite.dialects.torch.autograd import attach, detach, fit_gradient
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import UnsoundTrace, Unsupported
from fulgurite.ir.literals import FunctionRef
from fulgurite.ir.types import without_grad
from fulgurite.ir.value import Value
from fulgurite.runtime.functions import flatten

if TYPE_CHECKING:
    from fulgurite.capture.interpreter import GraphRecorder


def record_custom_function(
    graphs: "GraphRecorder",
    forward: fx.GraphModule,
    backward: fx.GraphModule,
    args: Sequence[Any],
    options: Mapping[str, Any],
) -> Any:
    recorder = graphs.recorder
    # In torch 2.10 both bodies take a `ctx`, and only the leading arguments get gradients.
    mask = options.get("args_tensor_mask")
    context, given = ((), args) if mask is None else ((None,), args[: sum(mask)])
    inputs = [recorder.read(arg) if isinstance(arg, torch.Tensor) else None for arg in given]
    dirty, saved = options.get("dirty_idx", ()), []

    class Traced(torch.autograd.Function):
        """Lets autograd itself decide which outputs require grad."""

        @staticmethod
        def forward(ctx: Any, *_: Any) -> Any:
            outputs, kept = graphs.run(forward, *context, *args)
            torch.set_grad_enabled(False)  # The body ends by turning it on.
            saved.extend(kept)
            flat = flatten(outputs)
            ctx.mark_dirty(*(flat[index] for index in dirty))
            ctx.mark_non_differentiable(
                *(flat[index] for index in options["non_differentiable_idx"])
            )
            return outputs

    tensors = [arg for arg in given if isinstance(arg, torch.Tensor)]
    versions = list(map(internals.version_of, tensors))
    returned = Traced.apply(*given)
    if mask is not None and versions != list(map(internals.version_of, tensors)):
        raise UnsoundTrace(
            "a custom Function writes to an input, and torch 2.10 drops its mark_dirty"
        )
    outputs = flatten(returned)
    joined = [index for index, y in enumerate(outputs) if _is_joined(y, options, index)]
    if not joined:
        return returned
    if not recorder.tracks_grad:
        raise Unsupported("a custom Function is differentiated inside another one's backward")
    for tensor in saved:
        if isinstance(tensor, torch.Tensor):
            graphs.saved.note(tensor)

    values = [detach(recorder.read(outputs[index])) for index in joined]
    kept = [recorder.read(item) for item in saved]
    passed = [value for value in kept if isinstance(value, Value)]
    block = Block(arg_types=[without_grad(value.ssa.type) for value in (*passed, *values)])
    inner = Recorder(Builder(recorder.builder.module, block), tracks_grad=False)
    inner.builder.provenance = recorder.builder.provenance._replace(checkpoint=None)
    with internals.without_dispatch_modes(), internals.without_autocast(), torch.no_grad():
        with inner.recording():
            operands = _backward_operands(inner, recorder, saved, kept, outputs, joined)
            grads = flatten(
                type(graphs)(inner, graphs.module_of).run(backward, *context, *operands)
            )
            reached = [
                (primal, fit_gradient(inner.read(grad), primal.type))
                for primal, grad in zip(inputs, grads, strict=False)
                if primal is not None and primal.grad and grad is not None
            ]
        for tensor in operands[len(outputs) :]:
            if isinstance(tensor, torch.Tensor) and inner.slot(tensor).memory.writes:
                raise Unsupported("a custom Function's backward writes to a saved tensor")
    block.add_op(ReturnOp(*(grad.ssa for _, grad in reached)))
    functions.erase_dead_ops(block)
    func = functions.add_function(recorder.builder.module, "custom_backward", block)

    arguments = [FunctionRef(func.sym_name.data), values, [x for x, _ in reached], passed]
    node = attach.emit(
        attach.bind(arguments, {}), [value.type.replace(grad=True) for value in values]
    )
    for index, value in zip(joined, node.values, strict=True):
        slot = recorder.slot(outputs[index])
        if index in dirty:
            slot.write(value, tracked=True)
        else:
            slot.value, slot.pinned = value, slot.view is not None
    return returned


def _is_joined(output: Any, options: Mapping[str, Any], index: int) -> bool:
    tracked = isinstance(output, torch.Tensor) and output.requires_grad and torch.is_grad_enabled()
    return tracked and index not in options["non_differentiable_idx"]


def _backward_operands(
    inner: Recorder,
    outer: Recorder,
    saved: Sequence[Any],
    kept: Sequence[Any],
    outputs: Sequence[Any],
    joined: Sequence[int],
) -> list[Any]:
    """Fakes for the body of backward: a gradient for each output, then what was saved."""
    block = inner.builder.place
    assert isinstance(block, Block)
    parameters = map(Value, block.args)

    def fake_for(item: Any, value: Any) -> Any:
        if not isinstance(value, Value):
            return item
        if value.is_tensor:
            return inner.bind(next(parameters), outer.slot(item).strides)
        return inner.bind_scalar(next(parameters), outer.fakes.size(item))

    def cotangent(index: int, output: Any) -> Any:
        if index in joined:
            return inner.bind(next(parameters))
        if not isinstance(output, torch.Tensor):
            return None
        return torch.zeros(output.shape, dtype=output.dtype, device=output.device)

    restored = list(map(fake_for, saved, kept))
    return [cotangent(index, output) for index, output in enumerate(outputs)] + restored
