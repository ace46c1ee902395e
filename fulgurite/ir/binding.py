"""What a pass can ask of the model behind a module, while a Program runs its pipeline."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import torch

from fulgurite.ir.errors import PassFailed

# The attributes that give an argument of @main its name in the model.
PARAMETER, BUFFER = "torch.parameter", "torch.buffer"


class Binding(Protocol):
    """Asking installs a guard, so the graph is compiled again where the answer would differ."""

    def depend_on_names(self) -> None:
        """The graph is no longer right for an equal layer of another name."""

    def module_paths(self) -> Collection[str]:
        """The paths of the model's modules, also of those that have no op in this graph."""
        ...

    def read(self, position: int) -> torch.Tensor:
        """A copy of the argument of @main at this position."""
        ...

    def add_parameter(self, name: str, initial: torch.Tensor | None) -> tuple[torch.Tensor, bool]:
        """The model's parameter, which becomes the next argument of @main, and the grad mode."""
        ...

    def added(self) -> list[torch.Tensor]:
        """The parameters that passes have added so far."""
        ...


_current: ContextVar[Binding | None] = ContextVar("binding", default=None)


@contextmanager
def bound_to(binding: Binding) -> Iterator[None]:
    token = _current.set(binding)
    try:
        yield
    finally:
        _current.reset(token)


def depend_on_names() -> None:
    if (binding := _current.get()) is not None:
        binding.depend_on_names()


def module_paths() -> Collection[str]:
    return () if (binding := _current.get()) is None else binding.module_paths()


def added_parameters() -> list[torch.Tensor]:
    return [] if (binding := _current.get()) is None else binding.added()


def current_binding(purpose: str) -> Binding:
    if (binding := _current.get()) is None:
        raise PassFailed(
            f"a pass can {purpose} only while a Program runs it: IR alone holds no weights"
        )
    return binding
