"""What `torch.attach` does: a node in PyTorch's autograd graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from fulgurite import torch_internals as internals
from fulgurite.runtime.functions import Function
from fulgurite.runtime.snapshots import Snapshots
from fulgurite.runtime.staged_backward import StagedBackward

# Without an input that requires grad, a node's outputs would not require it either.
_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    # From the values of the symbols to the shape.
    shape: Callable[[Mapping[str, Any]], Sequence[int]]

    def zeros(self, symbols: Mapping[str, Any]) -> torch.Tensor:
        """Zeros that take the memory of one element."""
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape(symbols))


@attrs.frozen
class Attach:
    """Called with the operands of a `torch.attach`: outputs, inputs, saved values, and a tape."""

    backward: Function | StagedBackward
    results: Sequence[TensorSpec]
    input_count: int
    # Where its values start among the results of the tape's function. None without a tape.
    tape_offset: int | None
    # Positions among the results.
    without_data: Sequence[int]
    # Positions among the operands.
    first_input: int
    first_saved: int
    tensors: Sequence[int]
    # Positions among the saved values.
    scalars: Sequence[int]
    # Positions among the saved tensors.
    snapshots: Sequence[int]
    # ATen may keep these on the host whatever their type says, as it does attention's seed.
    rank_zero: Sequence[int]
    saved_dtypes: Sequence[torch.dtype]
    saved_devices: list[torch.device]
    saved_shapes: Callable[[Mapping[str, Any]], Sequence[Sequence[int]]]

    def __call__(self, symbols: Mapping[str, Any], *operands: Any) -> Sequence[torch.Tensor]:
        inputs = operands[self.first_input : self.first_saved] or [_ANCHOR]
        if isinstance(self.backward, StagedBackward):
            inputs = self.backward.attach_later_stages(inputs)
        return _apply((self, symbols, operands), *inputs)

    def save(self, ctx: Any, operands: Sequence[Any]) -> None:
        ctx.tape = operands[-1] if self.tape_offset is not None else None
        if self.scalars:
            ctx.scalars = [operands[self.first_saved + index] for index in self.scalars]
        if self.tensors:
            tensors = [operands[index] for index in self.tensors]
            if self.snapshots:
                ctx.snapshots = Snapshots(tensors, self.snapshots)
            ctx.save_for_backward(*tensors)
        if self.rank_zero:
            ctx.devices = [operands[self.tensors[index]].device for index in self.rank_zero]

    def outputs(self, symbols: Mapping[str, Any], operands: Sequence[Any]) -> list[torch.Tensor]:
        outputs = list(operands[: self.first_input])
        for index in self.without_data:
            outputs.insert(index, self.results[index].zeros(symbols))
        return outputs

    def restore(self, ctx: Any) -> list[Any]:
        """What `save` kept. Kernels trust its types, which a hook or `.data = ...` can change."""
        saved: list[Any] = []
        if self.tensors:
            shapes, devices = self.saved_shapes(ctx.symbols), self.saved_devices.copy()
            for index, position in enumerate(self.rank_zero):
                devices[position] = ctx.devices[index]
            tensors, is_last_time = list(ctx.saved_tensors), not internals.backward_keeps_graph()
            if self.snapshots:
                ctx.snapshots.restore(tensors, is_last_time=is_last_time)
            saved += map(_as_saved, tensors, self.saved_dtypes, devices, shapes)
            if is_last_time:
                ctx.tape = None
        for index, position in enumerate(self.scalars):
            saved.insert(position, ctx.scalars[index])
        return saved


def _as_saved(
    x: torch.Tensor, dtype: torch.dtype, device: torch.device, shape: Sequence[int]
) -> torch.Tensor:
    if x.shape != shape:
        raise RuntimeError(f"a tensor saved with shape {list(shape)} now has {list(x.shape)}")
    return x if x.dtype is dtype and x.device == device else x.to(device, dtype)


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
            gradients = tape.gradients(node.tape_offset, grads, node.input_count)
            if isinstance(node.backward, StagedBackward):
                gradients = node.backward.deal_out(gradients)
            return None, *gradients
        pairs = zip(grads, node.results, strict=True)
        arguments += [spec.zeros(ctx.symbols) if grad is None else grad for grad, spec in pairs]
        del tape, pairs
        grads.clear()
        ctx.maybe_clear_saved_tensors()
        with internals.without_autocast():
            return None, *node.backward(ctx.symbols, arguments)


_apply = internals.plain_apply(Compiled)


def _resolved(grad: torch.Tensor) -> torch.Tensor:
    return grad.resolve_conj().resolve_neg() if grad.layout is torch.strided else grad.to_dense()
