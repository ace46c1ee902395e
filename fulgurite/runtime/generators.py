"""The states of the random generators, kept so that random ops can run again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch


def state_of(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


class GeneratorStates:
    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._states = {device: state_of(device) for device in devices}

    def restore(self) -> None:
        for device, state in self._states.items():
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)

    def swap_in(self) -> "GeneratorStates":
        """Restore these states, and return those that they replace."""
        present = GeneratorStates(list(self._states))
        self.restore()
        return present

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Repeat the random ops that followed these states, without rewinding the generators."""
        present = self.swap_in()
        try:
            yield
        finally:
            present.restore()
