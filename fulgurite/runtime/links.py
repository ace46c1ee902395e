"""Tensors that stand for another tensor in the autograd graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads[0]


# The memory of a tensor and its present history, in a tensor that is neither a leaf nor a view.
linked_alias: Callable[[torch.Tensor], Any] = _Link.apply


def requiring_grad(x: torch.Tensor) -> torch.Tensor:
    """An alias of a tensor, through which its gradient goes. If it has none, a new leaf."""
    return linked_alias(x) if x.requires_grad else x.detach().requires_grad_()


class _History(_Link):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return x.new_empty_strided(x.shape, (0,) * x.ndim)


# The present history of a tensor, without its memory.
history_of: Callable[[torch.Tensor], Any] = _History.apply


def carrier(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.zeros((), dtype=dtype, device=device).expand(shape).detach()


class _WithData(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, history: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return data.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads[0], None


# The memory of the second tensor, with the history of the first.
with_data: Callable[[torch.Tensor, torch.Tensor], Any] = _WithData.apply
