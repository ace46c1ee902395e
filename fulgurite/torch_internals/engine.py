"""Runs PyTorch's autograd graph one node at a time."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

# The number that the next node of this thread gets. The engine runs later nodes first.
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr  # pyright: ignore

# It tells one backward pass from all others.
running_pass: Callable[[], int] = torch._C._current_graph_task_id


def after_this_pass(call: Callable[[], Any]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(call)


def number_of(node: Any) -> int:
    return node._sequence_nr()


def has_several_results(node: Any) -> bool:
    return len(node._input_metadata) > 1


class _Done(Exception):
    """Stops the engine."""


def run_node(node: Any, cotangents: Mapping[int, Tensor]) -> Sequence[Tensor | None]:
    """A gradient for each of `node.next_functions`, in the shape and dtype that is expected there.

    Calling the node directly would skip that conversion, and the zeros that a Function is owed.
    """
    found: list[Tensor | None] = []

    def stop(gradients: Sequence[Tensor | None], _: Any) -> None:
        found.extend(gradients)
        raise _Done

    edges = [GradientEdge(node, index) for index in cotangents]
    with node.register_hook(stop), contextlib.suppress(_Done):
        torch.autograd.backward(edges, [*cotangents.values()], retain_graph=True)
    return found
