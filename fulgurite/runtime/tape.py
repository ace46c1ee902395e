"""Gradients that are differentiated again: forward runs once more, under PyTorch's autograd."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from fulgurite import torch_internals as internals
from fulgurite.runtime.functions import Function
from fulgurite.runtime.generators import GeneratorStates
from fulgurite.runtime.links import linked_alias

_NO_GENERATORS = GeneratorStates(())


def _keep(argument: Any, is_overwritten: bool) -> Any:
    if not isinstance(argument, torch.Tensor):
        return argument
    if is_overwritten:
        return argument.clone()
    if not argument.requires_grad:
        return argument.detach()
    # Keeping the tensor itself would make a cycle as soon as the caller wrote `x += program(x)`.
    return argument if argument.is_leaf else linked_alias(argument)


class Tape:
    def __init__(
        self,
        reference: Callable[[], Function] | None,
        overwritten: Collection[int],
        devices: Sequence[torch.device],
        symbols: Mapping[str, Any],
        *arguments: Any,
    ) -> None:
        """There is no `reference` if it would repeat collectives."""
        self._reference, self._symbols = reference, symbols
        self._arguments = [_keep(x, index in overwritten) for index, x in enumerate(arguments)]
        self._versions = self._current_versions()
        self._states = GeneratorStates(devices) if devices else _NO_GENERATORS

    def _current_versions(self) -> list[int]:
        return [internals.version_of(x) for x in self._arguments if isinstance(x, torch.Tensor)]

    def can_run(self) -> bool:
        return self._reference is not None and self._current_versions() == self._versions

    def gradients(self, index: int, grads: Sequence[Any], count: int) -> Sequence[Any]:
        """The gradients of the `count` inputs of the node whose values start at `at`."""
        if self._reference is None:
            raise RuntimeError(
                "create_graph=True and batched gradients run a compiled forward again, which "
                "would repeat its collectives; exclude those with torch.compiler.disable"
            )
        if self._current_versions() != self._versions:
            raise RuntimeError(
                "a compiled graph needs its inputs to compute a gradient with create_graph=True, "
                "but one of them has been modified by an inplace operation"
            )
        create_graph = torch.is_grad_enabled()
        # Eager's backward runs no forward, so a dispatch mode is not shown this one.
        with (
            internals.without_dispatch_modes(),
            internals.autograd_available(),
            self._states.revisited(),
        ):
            values = self._reference()(self._symbols, list(self._arguments))[index:]
        pairs = [(y, grad) for y, grad in zip(values, grads, strict=False) if grad is not None]
        outputs, cotangents = zip(*pairs, strict=True)
        inputs = values[len(grads) : len(grads) + count]
        return torch.autograd.grad(
            outputs, inputs, cotangents, create_graph=create_graph, allow_unused=True
        )
