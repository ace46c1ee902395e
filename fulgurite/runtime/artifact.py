"""A compiled module: host code, kernels, assumptions and a calling convention."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch

from fulgurite import torch_internals as internals
from fulgurite.runtime.functions import Function
from fulgurite.runtime.later import Later
from fulgurite.runtime.pool import POOL


class Listener:
    """Learns of the functions that are derived from a module in this process. It is not stored."""

    def __init__(self) -> None:
        self.hear: Callable[[str], None] | None = None
        # An `Executable` for each that has been compiled.
        self.derived: list[Any] = []

    def __call__(self, reason: str) -> None:
        if self.hear is not None:
            self.hear(reason)

    def __reduce__(self) -> tuple[Any, ...]:
        return Listener, ()


@attrs.frozen
class Convention:
    """How @main is called."""

    # For each symbol: an argument's position, "value" or the method that reads it, and a dimension.
    symbol_sources: Mapping[str, tuple[int, str, Any]]
    # The positions of the arguments that it writes to, and whether autograd sees the write.
    writes: Mapping[int, bool]
    grad_mode: bool
    # The mode in which it leaves the caller, if it changes that.
    final_grad_mode: bool | None

    def symbols(self, arguments: Sequence[Any]) -> dict[str, Any]:
        if not self.symbol_sources:
            return {}
        return {
            name: arguments[index] if read == "value" else getattr(arguments[index], read)(dim)
            for name, (index, read, dim) in self.symbol_sources.items()
        }


@attrs.define(eq=False)
class Artifact:
    # Its globals are the kernels, the autograd nodes and the other functions.
    main: Function
    convention: Convention
    # Conditions on the symbols, as Python expressions in `scalars.NAMESPACE`.
    assumptions: Sequence[str]
    # Is called with the reason when a derived function runs op by op.
    on_replay: Listener
    # Gives the IR, and what runs each of its ops: a `lowering.host.linking.Linker`.
    linker: Later[Any]
    # What all ranks have agreed on for it, by the keys in the job's store.
    agreements: Mapping[str, str] = attrs.Factory(dict)

    def __attrs_post_init__(self) -> None:
        weakref.finalize(self, POOL.release)

    def __reduce__(self) -> tuple[Any, ...]:
        return Artifact, attrs.astuple(self, recurse=False)

    def run(self, arguments: list[Any]) -> Sequence[Any]:
        """Run on arguments that are known to fit. Raises `FailedWithoutEffect` where it can."""
        convention = self.convention
        symbols, grad_mode = convention.symbols(arguments), torch.is_grad_enabled()
        internals.SET_GRAD_ENABLED(convention.grad_mode)
        try:
            if internals.any_autocast_enabled():
                with internals.without_autocast():  # The casts are ops of the module.
                    results = self.main(symbols, arguments)
            else:
                results = self.main(symbols, arguments)
        finally:
            internals.SET_GRAD_ENABLED(grad_mode)
        if convention.final_grad_mode is not None:
            internals.SET_GRAD_ENABLED(convention.final_grad_mode)
        return results
