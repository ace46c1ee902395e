"""Tensors that stand for another tensor in the autograd graph."""

from collections.abc import Callable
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
