"""Runs a user's step, with a stopwatch around each kernel and library call."""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch

from fulgurite.analysis.costs import cost_of, does_work
from fulgurite.explain.calls import Lap
from fulgurite.frontend.programs import graphs_of, parts_of
from fulgurite.ir import functions
from fulgurite.ir.op import Op
from fulgurite.ir.types import TensorType
from fulgurite.pipelines.executable import Executable
from fulgurite.runtime.stopwatch import Stopwatch, wait_for


def measure_step(
    program: object, step: Callable[[], object], repeats: int
) -> tuple[float, dict[Op, Lap]]:
    """The median time of the step as it is, and the median lap of each op that ran in it."""
    if not callable(step):
        raise TypeError(f"measure takes a function that runs one step, got {type(step).__name__}")
    if type(repeats) is not int or repeats < 1:
        raise ValueError(f"repeats must be an integer of at least 1, got {repeats!r}")
    parts_of(program)  # A wrong argument raises before any step has changed a weight.
    step()  # It may compile.
    devices = {device for executable in _executables(program) for device in _devices(executable)}
    seconds = statistics.median(_seconds_of(step, devices) for _ in range(repeats))

    watches, laps = _Watches(), defaultdict[Op, list[Lap]](list)
    with contextlib.ExitStack() as stack:
        for executable in _executables(program):
            stack.enter_context(executable.measured(watches.add))
        for _ in range(repeats):
            step()
            for op, lap in watches.take():
                laps[op].append(lap)
    if not laps:
        raise ValueError("the step that was to be measured ran no compiled code of this program")
    ranked = {op: sorted(own, key=lambda lap: lap.seconds) for op, own in laps.items()}
    return seconds, {op: own[(len(own) - 1) // 2] for op, own in ranked.items()}


class _Watches:
    def __init__(self) -> None:
        self._watches: list[tuple[Sequence[Op], Stopwatch]] = []

    def add(self, ops: Sequence[Op]) -> Stopwatch | None:
        """For the ops of one line of host code, which has several if it is a batch of writes."""
        if not (working := list(filter(does_work, ops))):
            return None
        devices = _devices_of(working)
        device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        self._watches.append((working, watch := Stopwatch(device)))
        return watch

    def take(self) -> Iterator[tuple[Op, Lap]]:
        for ops, watch in self._watches:
            if runs := watch.take():
                symbols, seconds = zip(*runs, strict=True)
                weights = [cost_of(op).bytes + 1 for op in ops] if ops[1:] else [1]
                for op, weight in zip(ops, weights, strict=True):
                    yield op, Lap(symbols, sum(seconds) * weight / sum(weights))


def _executables(program: object) -> list[Executable]:
    return [graph.executable for graph in graphs_of(parts_of(program)[1]) if graph.executable]


def _devices_of(ops: Sequence[Op]) -> set[torch.device]:
    types = (type for op in ops for type in (*op.operand_types, *op.result_types))
    return {type.device for type in types if isinstance(type, TensorType)}


def _devices(executable: Executable) -> set[torch.device]:
    return _devices_of(functions.bodies(executable.loaded))


def _seconds_of(step: Callable[[], object], devices: set[torch.device]) -> float:
    def now() -> float:
        for device in devices:
            wait_for(device)
        return time.perf_counter()

    start = now()
    step()
    return now() - start
