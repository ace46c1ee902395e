"""The meaning of `torch.attach`: a node in PyTorch's autograd graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fulgurite import torch_internals as internals
from fulgurite.dialects.torch import autograd
from fulgurite.dialects.torch.saving import is_snapshot
from fulgurite.ir import functions, sizes
from fulgurite.ir.op import Op, producer
from fulgurite.ir.types import TensorType
from fulgurite.runtime.codegen import Function
from fulgurite.runtime.relay import Relay
from fulgurite.runtime.snapshots import Snapshots

# Without an input that requires grad, a node's outputs would not require it either.
_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class Attach:
    """Called with the operands of one `torch.attach` op."""

    def __init__(self, op: Op, backward: Function | Relay, module: ModuleOp) -> None:
        _, outputs, inputs, saved, tape, self.at = op.arguments
        self.backward, self.types = backward, [value.type for value in op.values]
        self.input_count, self._has_tape = len(inputs), tape is not None
        self._without_data = [at for at, output in enumerate(outputs) if output is None]
        self._first_input = len(outputs) - len(self._without_data)
        self._first_saved = self._first_input + len(inputs)
        self._tensors = [at for at, x in enumerate(saved, self._first_saved) if x.is_tensor]
        self._scalars = [at for at, x in enumerate(saved) if not x.is_tensor]
        types = [value.type for value in saved if value.is_tensor]
        tensors = (_in_forward(value.ssa, module) for value in saved if value.is_tensor)
        self._snapshots = [at for at, x in enumerate(tensors) if is_snapshot(x)]
        self._saved_dtypes = [type.dtype for type in types]
        self._saved_devices = [type.device for type in types]
        # ATen may keep these on the host whatever their type says, as it does attention's seed.
        self._rank_zero = [at for at, type in enumerate(types) if not type.shape]
        self._saved_shapes = sizes.evaluator([type.shape for type in types])

    def __call__(self, symbols: Mapping[str, Any], *operands: Any) -> Sequence[torch.Tensor]:
        inputs = operands[self._first_input : self._first_saved] or [_ANCHOR]
        if isinstance(self.backward, Relay):
            inputs = self.backward.attach_later_stages(inputs)
        return _apply((self, symbols, operands), *inputs)

    def save(self, ctx: Any, operands: Sequence[Any]) -> None:
        ctx.tape = operands[-1] if self._has_tape else None
        if self._scalars:
            ctx.scalars = [operands[self._first_saved + at] for at in self._scalars]
        if self._tensors:
            tensors = [operands[at] for at in self._tensors]
            if self._snapshots:
                ctx.snapshots = Snapshots(tensors, self._snapshots)
            ctx.save_for_backward(*tensors)
        if self._rank_zero:
            ctx.devices = [operands[self._tensors[at]].device for at in self._rank_zero]

    def outputs(self, symbols: Mapping[str, Any], operands: Sequence[Any]) -> list[torch.Tensor]:
        outputs = list(operands[: self._first_input])
        for at in self._without_data:
            outputs.insert(at, _zeros(self.types[at], symbols))
        return outputs

    def restore(self, ctx: Any) -> list[Any]:
        """What `save` kept. Kernels trust its types, which a hook or `.data = ...` can change."""
        saved: list[Any] = []
        if self._tensors:
            shapes, devices = self._saved_shapes(ctx.symbols), self._saved_devices.copy()
            for index, at in enumerate(self._rank_zero):
                devices[at] = ctx.devices[index]
            tensors, is_last_time = list(ctx.saved_tensors), not internals.backward_keeps_graph()
            if self._snapshots:
                ctx.snapshots.restore(tensors, is_last_time=is_last_time)
            saved += map(_as_saved, tensors, self._saved_dtypes, devices, shapes)
            if is_last_time:
                ctx.tape = None
        for index, at in enumerate(self._scalars):
            saved.insert(at, ctx.scalars[index])
        return saved


def _in_forward(value: SSAValue, module: ModuleOp) -> SSAValue:
    if (call := producer(value)) is None or call.operator is not autograd.call:
        return value
    return functions.returned(autograd.callee(call, module))[call.results.index(value)]  # pyright: ignore


def _as_saved(
    x: torch.Tensor, dtype: torch.dtype, device: torch.device, shape: Sequence[int]
) -> torch.Tensor:
    if x.shape != shape:
        raise RuntimeError(f"a tensor saved with shape {list(shape)} now has {list(x.shape)}")
    return x if x.dtype is dtype and x.device == device else x.to(device, dtype)


def _zeros(type: TensorType, symbols: Mapping[str, Any]) -> torch.Tensor:
    """Zeros that take the memory of one element."""
    shape = [sizes.evaluate(size, symbols) for size in type.shape]
    return torch.zeros((), dtype=type.dtype, device=type.device).expand(shape)


class Compiled(torch.autograd.Function):
    # In one list, so that backward can free each gradient. Older releases ignore this.
    boxed_grads_call = True

    @staticmethod
    def forward(ctx: Any, state: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        node, symbols, operands = state
        ctx.node, ctx.symbols = node, symbols
        node.save(ctx, operands)
        ctx.set_materialize_grads(False)
        # New tensors on the same memory: a saved output then has no path back to this node.
        return tuple(map(torch.Tensor.detach, node.outputs(symbols, operands)))

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *given: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        node: Attach = ctx.node
        grads = given[0] if isinstance(given[0], list) else list(given)
        tape = ctx.tape
        arguments = node.restore(ctx)
        if not node.input_count or all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        grads[:] = [grad if grad is None else _resolved(grad) for grad in grads]
        is_plain = all(grad is None or internals.has_plain_storage(grad) for grad in grads)
        # A dispatch mode, such as a counter of flops, sees nothing of a kernel.
        is_watched = internals.dispatch_modes_active() and tape is not None and tape.can_run()
        if torch.is_grad_enabled() or not is_plain or is_watched:
            if tape is None:
                raise RuntimeError(
                    "a compiled custom autograd.Function supports neither create_graph=True nor "
                    "batched gradients; exclude it with torch.compiler.disable"
                )
            gradients = tape.gradients(node.at, grads, node.input_count)
            if isinstance(node.backward, Relay):
                gradients = node.backward.deal_out(gradients)
            return None, *gradients
        pairs = zip(grads, node.types, strict=True)
        arguments += [_zeros(type, ctx.symbols) if grad is None else grad for grad, type in pairs]
        del tape, pairs
        grads.clear()
        ctx.maybe_clear_saved_tensors()
        with internals.without_autocast():
            return None, *node.backward(ctx.symbols, arguments)


_apply = internals.plain_apply(Compiled)


def _resolved(grad: torch.Tensor) -> torch.Tensor:
    return grad.resolve_conj().resolve_neg() if grad.layout is torch.strided else grad.to_dense()
