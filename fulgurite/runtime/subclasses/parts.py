"""The share of one compiled node in the gradients of a graph that has run again in eager."""

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

# By the positions of inputs and results.
Gradients = dict[int, Tensor]


@attrs.frozen
class Part:
    """The autograd nodes that all of some results lead to, and none of the others."""

    results: Collection[int]
    others: Collection[int]
    # The first input or result on each path from those nodes.
    reaches: Sequence[int]

    def gradients(
        self, tensors: Mapping[int, Any], starts: Collection[Any], cotangents: Mapping[int, Tensor]
    ) -> Gradients:
        """Later nodes run too, to bring it its cotangents, but only what leaves the part counts."""
        targets = {(tensors[at].grad_fn, tensors[at].output_nr): at for at in self.reaches}
        found: Gradients = {}

        def collect(edges: Sequence[Any], gradients: Sequence[Any], _: Any) -> None:
            for at, gradient in zip(map(targets.get, edges), gradients, strict=True):
                if at is not None and gradient is not None:
                    found[at] = found[at] + gradient if at in found else gradient

        with contextlib.ExitStack() as stack:
            for node in self._nodes(tensors, starts):
                hook = functools.partial(collect, node.next_functions)
                stack.enter_context(node.register_hook(hook))
            # What later results give to an earlier one is in its cotangent already.
            for at, cotangent in cotangents.items():
                whole = functools.partial(_replaced, tensors[at].output_nr, cotangent)
                stack.enter_context(tensors[at].grad_fn.register_prehook(whole))
            if targets:
                torch.autograd.grad(
                    [tensors[at] for at in cotangents],
                    [tensors[at] for at in self.reaches],
                    [*cotangents.values()],
                    create_graph=torch.is_grad_enabled(),
                    allow_unused=True,
                )
        return found

    def _nodes(self, tensors: Mapping[int, Any], starts: Collection[Any]) -> set[Any]:
        """`starts` are the nodes of the inputs."""
        behind = {at: _nodes_behind(tensors[at], starts) for at in (*self.results, *self.others)}
        shared = set.intersection(*map(behind.__getitem__, self.results))
        return shared.difference(*map(behind.__getitem__, self.others))


def _nodes_behind(y: Tensor, ends: Collection[Any]) -> set[Any]:
    waiting, found = [y.grad_fn], set[Any]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in found and node not in ends:
            found.add(node)
            waiting += (after for after, _ in node.next_functions)
    return found


def _replaced(index: int, new: Tensor, grads: Sequence[Any]) -> tuple[Any, ...]:
    return (*grads[:index], new, *grads[index + 1 :])
