"""Tells at each call whether random ops may be fused, or have to give eager's very numbers."""

import contextlib
import threading

import attrs
import torch

from fulgurite import torch_internals as internals
from fulgurite.runtime.generators import state_of
from fulgurite.torch_internals.modes import outside_of_transforms
from fulgurite.torch_internals.replays import in_backward, may_be_recomputed

# More than the pieces into which a batch is ever cut.
_MAX_STATES = 1 << 14
# For each recent state of a generator, the choice of the last compiled call that started from it.
CHOICES: dict[tuple[torch.device, int], "RngChoice"] = {}
_lock = threading.Lock()


@attrs.frozen
class RngChoice:
    """What was chosen for a module. `line` is that of its first random op that passes may fuse."""

    device: torch.device
    line: str
    is_eagers: bool
    has_own_gradient: bool

    def still_holds(self) -> bool:
        return needs_eagers(self.device, self.line, self.has_own_gradient) == self.is_eagers

    def note(self) -> None:
        """Call before the module runs. Only the generator's state tells a replay from a step."""
        key = _present_state(self.device)
        with _lock:
            CHOICES.pop(key, None)
            CHOICES[key] = self
            if len(CHOICES) > _MAX_STATES:
                del CHOICES[next(iter(CHOICES))]


def needs_eagers(device: torch.device, line: str, has_own_gradient: bool) -> bool:
    if may_be_recomputed():
        return True
    # Other code that starts from the same seed is no replay of a fused random op.
    last = CHOICES.get(_present_state(device))
    if last is not None and (last.is_eagers or last.line == line):
        return last.is_eagers
    return in_backward() or not has_own_gradient


def _present_state(device: torch.device) -> tuple[torch.device, int]:
    is_watched = internals.dispatch_modes_active()  # Setting modes aside is slow.
    with (
        internals.without_dispatch_modes() if is_watched else contextlib.nullcontext(),
        outside_of_transforms() if internals.in_transform() else contextlib.nullcontext(),
    ):
        return device, hash(state_of(device).numpy().tobytes())
