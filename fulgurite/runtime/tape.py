"""What `torch.tape` keeps of a call, so that its forward can run again."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import attrs
import torch
from torch import Tensor

from fulgurite import torch_internals as internals
from fulgurite.runtime.functions import Function
from fulgurite.runtime.generators import GeneratorStates
from fulgurite.runtime.links import linked_alias
from fulgurite.torch_internals.modes import caller_hooks_saved_tensors, outside_of_transforms

_NO_GENERATORS = GeneratorStates(())
# Where two runs may differ, as by atomic sums or another algorithm of cuDNN: the fraction of a mask
# or of indices that may flip, and a float's error beside its own and the mean magnitude.
_MAX_FLIPS, _MAX_ERROR, _MAX_HALF_ERROR = 1e-3, 4e-3, 3e-2
# Hooks on saved tensors may compress them to eight bits.
_MAX_HOOKED_ERROR = 1 / 8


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
        self.generators = GeneratorStates(devices) if devices else _NO_GENERATORS

    def _current_versions(self) -> list[int]:
        return internals.versions_of([self.arguments[index] for index in self._read])

    def is_unchanged(self) -> bool:
        return self._current_versions() == self._versions


def no_tape(*operands: Any) -> list[None]:
    """For a call whose nodes all have what they need among their saved values."""
    return [None]


@attrs.frozen
class Rerun:
    """For a node that has to run forward again: whether that still gives what it gave."""

    # Compiled, from the tape's arguments. Returns the saved values, or None for one that may vary.
    saved_again: Callable[[], Function]
    # Whether that gives the same bits at every run.
    is_deterministic: bool
    # A dispatch mode is not reason enough to repeat a custom op, which may have effects.
    has_custom_op: bool
    has_collectives: bool

    def refusal(self, tape: Tape, saved: Sequence[Any]) -> str | None:
        if self.has_collectives:
            return "that would repeat its collectives; exclude those with torch.compiler.disable"
        if not tape.is_unchanged():
            return "one of its inputs has been modified by an inplace operation"
        with out_of_sight(tape), torch.no_grad():
            again = self.saved_again()(dict(tape.symbols), list(tape.arguments))
            pairs = ((old, new) for old, new in zip(saved, again, strict=True) if new is not None)
            if all(self._agree(old, new, tape.was_hooked) for old, new in pairs):
                return None
        return "one of its inputs has been modified since, as through .data or by a fused optimizer"

    def _agree(self, old: Tensor, new: Tensor, was_hooked: bool) -> bool:
        if old.is_meta or old.is_set_to(new) or torch.equal(old, new):
            return True
        is_exact = self.is_deterministic and not was_hooked
        if not (old.is_floating_point() or old.is_complex()):
            return not is_exact and bool((old != new).sum() <= _MAX_FLIPS * old.numel())
        error = _MAX_HALF_ERROR if old.itemsize < 4 else _MAX_ERROR
        error = 0 if is_exact else _MAX_HOOKED_ERROR if was_hooked else error
        old, new = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (old, new))
        typical = old.abs().nan_to_num(0, 0).mean().item()
        return torch.allclose(new, old, error, error * typical, equal_nan=True)


@contextmanager
def out_of_sight(tape: Tape | None) -> Iterator[None]:
    """Eager's backward runs no forward, so no dispatch mode, `vmap` or generator sees this one."""
    with (
        internals.without_dispatch_modes(),
        outside_of_transforms(),
        internals.autograd_available(),
        (tape.generators if tape else _NO_GENERATORS).revisited(),
    ):
        yield
