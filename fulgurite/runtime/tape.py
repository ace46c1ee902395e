"""What `torch.tape` keeps of a call, so that its forward can run again."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fulgurite import torch_internals as internals
from fulgurite.runtime.generators import GeneratorStates
from fulgurite.runtime.links import linked_alias
from fulgurite.torch_internals.modes import caller_hooks_saved_tensors, outside_of_transforms

_NO_GENERATORS = GeneratorStates(())


class Tape:
    def __init__(
        self,
        read: Sequence[int],
        unread: Sequence[int],
        copied: Collection[int],
        devices: Sequence[torch.device],
        symbols: Mapping[str, Any],
        *arguments: Any,
    ) -> None:
        """`read` and `unread` are positions of tensors. No gradient depends on the latter."""
        self.symbols, self.arguments, self._read = symbols, list(arguments), read
        for index in unread:
            x = arguments[index]
            self.arguments[index] = x.clone() if index in copied else x.detach()
        for index in read:
            x = arguments[index]
            if index in copied:
                self.arguments[index] = x.clone()
            elif not x.requires_grad:
                self.arguments[index] = x.detach()
            elif not x.is_leaf:
                # The tensor itself would make a cycle once the caller wrote `x += program(x)`.
                self.arguments[index] = linked_alias(x)
        self.was_hooked = caller_hooks_saved_tensors()
        self._versions = self._current_versions()
        self._states = GeneratorStates(devices) if devices else _NO_GENERATORS

    def _current_versions(self) -> list[int]:
        return internals.versions_of([self.arguments[index] for index in self._read])

    def is_unchanged(self) -> bool:
        return self._current_versions() == self._versions

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Eager's backward runs no forward, so neither a dispatch mode nor `vmap` sees this one."""
        with (
            internals.without_dispatch_modes(),
            outside_of_transforms(),
            internals.autograd_available(),
            self._states.revisited(),
        ):
            yield
