"""Times a line of host code, by the clock of the device that does its work."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fulgurite.torch_internals.cuda_graphs import keep_busy

# About half a millisecond, which is longer than the host takes to launch a kernel.
_HEAD_START_CYCLES = 1 << 20


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # For each run, the values of the symbols and a function that gives its seconds.
        self._runs: list[tuple[Mapping[str, Any], Callable[[], float]]] = []

    def start(self, symbols: Mapping[str, Any]) -> Callable[[], None]:
        """Returns the function that stops it."""
        if self._device.type == "cuda":
            return self._start_on_cuda(symbols)

        def stop() -> None:
            wait_for(self._device)
            seconds = time.perf_counter() - start
            self._runs.append((symbols, lambda: seconds))

        wait_for(self._device)
        start = time.perf_counter()
        return stop

    def _start_on_cuda(self, symbols: Mapping[str, Any]) -> Callable[[], None]:
        """A launch returns before its kernel has run, so events in the stream take the time."""
        stream = torch.cuda.current_stream(self._device)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

        def stop() -> None:
            end.record(stream)
            self._runs.append((symbols, functools.partial(_seconds_between, start, end)))

        # An idle device would reach the first event at once, and then wait for the launch.
        keep_busy(self._device, _HEAD_START_CYCLES)
        start.record(stream)
        return stop

    def take(self) -> list[tuple[Mapping[str, Any], float]]:
        """The symbols and the seconds of each run since the last call. It waits for the device."""
        runs, self._runs = self._runs, []
        return [(symbols, seconds()) for symbols, seconds in runs]


def wait_for(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        torch.get_device_module(device).synchronize(device)


def _seconds_between(start: torch.cuda.Event, end: torch.cuda.Event) -> float:
    end.synchronize()
    return start.elapsed_time(end) / 1000
