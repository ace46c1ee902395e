"""What a `torch.attach` without a tape does: it stands for a user's `autograd.Function`."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fulgurite import torch_internals as internals
from fulgurite.runtime.functions import Function, flatten


@attrs.frozen
class CustomFunction:
    """Called with the op's operands: outputs, inputs and saved values."""

    backward: Function
    # Backward with grad mode on, if that could be recorded. It takes `own_results` too.
    vjp: Function | None
    own_results: Sequence[int]
    is_once_differentiable: bool
    first_input: int
    first_saved: int

    def __call__(self, symbols: Mapping[str, Any], *operands: Any) -> Sequence[Tensor]:
        inputs = operands[self.first_input : self.first_saved]
        # Without an input that requires grad, the outputs would not require it either.
        anchor = None if inputs else torch.empty(0, device="cpu", requires_grad=True)
        return _apply((self, symbols, operands), anchor, *inputs)


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: Any, *_: Any) -> tuple[Tensor, ...]:
        ctx.node, ctx.symbols, operands = node, _, _ = state
        results = tuple(map(Tensor.detach, operands[: node.first_input]))
        saved = [*operands[node.first_saved :], *(results[index] for index in node.own_results)]
        ctx.scalars = [None if isinstance(x, Tensor) else x for x in saved]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in saved))
        ctx.types = [_type_of(x) for x in saved]
        return results

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        run = once_differentiable(_gradients) if ctx.node.is_once_differentiable else _gradients
        with internals.without_autocast():
            return None, None, *flatten(run(ctx, *grads))


def _gradients(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
    node: CustomFunction = ctx.node
    pairs = zip(ctx.saved_tensors, ctx.scalars, strict=True)
    saved = [scalar if tensor is None else tensor for tensor, scalar in pairs]
    if list(map(_type_of, saved)) != ctx.types:  # A kernel trusts them.
        raise RuntimeError("a tensor that a custom Function saved has another type by now")
    cotangents = [grad.resolve_conj().resolve_neg() for grad in grads]
    if not torch.is_grad_enabled():
        return tuple(
            node.backward(ctx.symbols, saved[: -len(node.own_results) or None] + cotangents)
        )
    if node.vjp is None:
        raise RuntimeError(
            "create_graph=True needs the backward of a custom autograd.Function with grad mode on, "
            "which could not be compiled; exclude the Function with torch.compiler.disable"
        )
    return tuple(node.vjp(ctx.symbols, saved + cotangents))


def _type_of(x: Any) -> Any:
    return (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else None


_apply = internals.plain_apply(_Custom)
