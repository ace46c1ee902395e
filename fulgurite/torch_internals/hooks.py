"""What a graph calls where its code registers a backward hook.

A site marks the place. Once the graph has run, `faithful/registering.py` puts the user's real hook
there, and so autograd's engine calls it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.modules._functions import BackwardHookFunction


def hook_site(tensors: Sequence[Tensor], on_node: bool = False) -> Tensor:
    """An empty tensor that holds where the history of `tensors` is now, whatever is written later.

    It is for the hooks of one tensor, or with `on_node` for those of the node that made them all.
    """
    site = torch.empty(0, dtype=torch.float32, device="cpu")
    tensors[0].register_hook(print).remove()  # The first hook gives it a table.
    vars(site)["table"] = tensors[0]._backward_hooks
    if on_node:
        vars(site)["edges"] = tensors[0].grad_fn, [x.output_nr for x in tensors]
    return site


def has_site(x: Tensor) -> bool:
    return x._backward_hooks is not None


def junction(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views whose gradients meet in one node, as on either side of a module with backward hooks."""
    return BackwardHookFunction.apply(*tensors)  # pyright: ignore[reportReturnType]


class _Recorded:
    """Counts the backward passes through compiled nodes that have recorded a graph of their own."""

    count = 0

    def add_one(self) -> None:
        self.count += 1


RECORDED_BACKWARDS = _Recorded()
