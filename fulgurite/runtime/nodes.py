"""What `torch.attach` does: a node in PyTorch's autograd graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch.autograd import forward_ad

from fulgurite import torch_internals as internals
from fulgurite.runtime.functions import Function
from fulgurite.runtime.replay import Kept, Replay
from fulgurite.runtime.snapshots import Snapshots, Source
from fulgurite.runtime.staged_backward import StagedBackward
from fulgurite.torch_internals import engine, hooks, levels
from fulgurite.torch_internals.modes import caller_hooks_saved_tensors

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
    # None without a tape.
    replay: Replay | None
    # Positions among the results.
    without_data: Sequence[int]
    own_results: Sequence[int]
    # Positions among the operands.
    first_input: int
    first_saved: int
    tensors: Sequence[int]
    # Positions among the saved values.
    scalars: Sequence[int]
    # Positions among the saved tensors.
    snapshots: Mapping[int, Source]
    # ATen may keep these on the host whatever their type says, as it does attention's seed.
    rank_zero: Sequence[int]
    saved_dtypes: Sequence[torch.dtype]
    saved_devices: list[torch.device]
    saved_shapes: Callable[[Mapping[str, Any]], Sequence[Sequence[int]]]

    def __call__(self, symbols: Mapping[str, Any], *operands: Any) -> Sequence[torch.Tensor]:
        inputs = operands[self.first_input : self.first_saved] or [_ANCHOR]
        histories = self.replay.histories(inputs) if self.replay else ()
        if isinstance(self.backward, StagedBackward):
            inputs = self.backward.attach_later_stages(inputs)
        results = _apply((self, symbols, operands, histories), *inputs)
        if self.own_results and not caller_hooks_saved_tensors():
            for position, index in enumerate(self.own_results, len(self.tensors)):
                zeros = self.results[index].zeros(symbols)
                internals.replace_saved_tensor(results[index].grad_fn, position, zeros)
        return results

    def save(self, ctx: Any, operands: Sequence[Any], results: Sequence[torch.Tensor]) -> None:
        ctx.tape = operands[-1] if self.replay and self.replay.rerun else None
        if self.scalars:
            ctx.scalars = [operands[self.first_saved + index] for index in self.scalars]
        tensors = [operands[index] for index in self.tensors]
        if self.snapshots:
            ours = (*operands, *(ctx.tape.arguments if ctx.tape else ()))
            ctx.snapshots = Snapshots(tensors, self.snapshots, ours)
        if tensors or self.own_results:
            # Saving a result is the only way to get a tensor with its history in backward.
            ctx.save_for_backward(*tensors, *(results[index] for index in self.own_results))
        if self.rank_zero:
            ctx.devices = [operands[self.tensors[index]].device for index in self.rank_zero]

    def outputs(self, symbols: Mapping[str, Any], operands: Sequence[Any]) -> list[torch.Tensor]:
        outputs = list(operands[: self.first_input])
        for index in self.without_data:
            outputs.insert(index, self.results[index].zeros(symbols))
        return outputs

    def restore(self, ctx: Any) -> tuple[list[Any], Sequence[torch.Tensor]]:
        """The saved values and results. Kernels trust types, which a hook or `.data =` changes."""
        saved: list[Any] = []
        # Asking would raise in a second backward, even if nothing was saved.
        tensors = list(ctx.saved_tensors) if self.tensors or self.own_results else []
        if tensors:
            shapes, devices = self.saved_shapes(ctx.symbols), self.saved_devices.copy()
            for index, position in enumerate(self.rank_zero):
                devices[position] = ctx.devices[index]
            is_last_time = not internals.backward_keeps_graph()
            if self.snapshots:
                ctx.snapshots.restore(tensors, is_last_time=is_last_time)
            saved += map(_as_saved, tensors, self.saved_dtypes, devices, shapes)
            if is_last_time:
                ctx.tape = None
        for index, position in enumerate(self.scalars):
            saved.insert(position, ctx.scalars[index])
        return saved, tensors[len(self.tensors) :]

    def with_zeros(self, ctx: Any, grads: Sequence[Any]) -> list[torch.Tensor]:
        pairs = zip(grads, self.results, strict=True)
        return [spec.zeros(ctx.symbols) if grad is None else grad for grad, spec in pairs]

    def replayed(self, ctx: Any, kept: Kept, grads: Sequence[Any]) -> Sequence[Any] | str:
        """The gradients, from a derived function. Or why there are none."""
        if (replay := self.replay) is None or (replay.rerun and kept.tape is None):
            return "it has no tape, or is a custom Function whose backward needs grad mode off"
        if replay.rerun and kept.tape and (refusal := replay.rerun.refusal(kept.tape, kept.saved)):
            return f"its forward would have to run again, but {refusal}"
        reason = "a pass changed its code after autodiff; explain().remarks says why"
        if not replay.is_outdated:
            given = {index: grad for index, grad in enumerate(grads) if grad is not None}
            found = replay.gradients(kept, given, self._wanted(ctx))
            if not isinstance(found, str):
                return found
            reason = found
        if not (torch.is_grad_enabled() and _are_plain(grads)):
            return reason
        cotangents, backward = self.with_zeros(ctx, grads), self.backward
        run = backward.at_once if isinstance(backward, StagedBackward) else backward
        with torch.no_grad():
            values = run(ctx.symbols, [*kept.saved, *cotangents])
        return replay.with_history(kept, cotangents, values, reason)

    def may_show_its_ops(self) -> bool:
        return self.replay is not None and not (
            self.replay.rerun and self.replay.rerun.has_custom_op
        )

    def _wanted(self, ctx: Any) -> list[bool]:
        """For each input, whether the running backward needs its gradient."""
        nodes = [node for node, _ in ctx.next_functions]
        if isinstance(self.backward, StagedBackward):
            nodes = self.backward.nodes_of_inputs(nodes)
        return list(map(levels.is_waited_for, nodes))


def _are_plain(grads: Sequence[Any]) -> bool:
    for grad in grads:
        if grad is not None and not internals.has_plain_storage(grad):
            return False
    tensors = (grad for grad in grads if grad is not None) if levels.has_dual_level() else ()
    return all(forward_ad.unpack_dual(grad).tangent is None for grad in tensors)


def _as_saved(
    x: torch.Tensor, dtype: torch.dtype, device: torch.device, shape: Sequence[int]
) -> torch.Tensor:
    if x.shape != shape:
        raise RuntimeError(f"a tensor saved with shape {list(shape)} now has {list(x.shape)}")
    return x if x.dtype is dtype and x.device == device else x.to(device, dtype)


@internals.for_compiled_autograd
class Compiled(internals.FreeingFunction):
    @staticmethod
    def forward(ctx: Any, state: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        node, ctx.symbols, operands, ctx.histories = state
        ctx.node = node
        ctx.set_materialize_grads(False)
        # New tensors on the same memory: a saved output then has no path back to this node.
        results = tuple(map(torch.Tensor.detach, node.outputs(ctx.symbols, operands)))
        node.save(ctx, operands, results)
        return results

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *given: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        node: Attach = ctx.node
        grads = given[0] if isinstance(given[0], list) else list(given)
        tape = ctx.tape
        arguments, results = node.restore(ctx)
        if not node.input_count or all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        grads[:] = [grad if grad is None else _resolved(grad) for grad in grads]
        if torch.is_grad_enabled():
            engine.after_this_pass(hooks.RECORDED_BACKWARDS.add_one)
        needs_replay = torch.is_grad_enabled() or not _are_plain(grads)
        # A dispatch mode, such as a counter of flops, sees nothing of a kernel.
        if needs_replay or (internals.dispatch_modes_active() and node.may_show_its_ops()):
            kept = Kept(ctx.symbols, tape, ctx.histories, arguments, results)
            with internals.without_autocast():
                gradients = node.replayed(ctx, kept, grads)
            if not isinstance(gradients, str):
                if isinstance(node.backward, StagedBackward):
                    gradients = node.backward.deal_out(gradients)
                return None, *gradients
            if needs_replay:
                raise RuntimeError(
                    f"a compiled graph cannot take create_graph=True or this gradient: {gradients}"
                )
            del kept
        arguments += node.with_zeros(ctx, grads)
        del tape, results
        grads.clear()
        Compiled.free_saved(ctx)
        with internals.without_autocast():
            return None, *node.backward(ctx.symbols, arguments)


_apply = internals.plain_apply(Compiled)


def _resolved(grad: torch.Tensor) -> torch.Tensor:
    return grad.resolve_conj().resolve_neg() if grad.layout is torch.strided else grad.to_dense()
