"""How long each phase of compiling takes."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import attrs


@attrs.define(eq=False)
class Phase:
    name: str
    # With its parts. It is 0 until the phase has ended.
    seconds: float = 0.0
    parts: list["Phase"] = attrs.Factory(list)
    is_running: bool = True

    @property
    def own_seconds(self) -> float:
        return self.seconds - sum(part.seconds for part in self.parts)


_current: ContextVar[Phase | None] = ContextVar("phase", default=None)


@contextmanager
def timed(name: str) -> Iterator[Phase]:
    """The phase becomes a part of the one that is running in this thread, if any is."""
    phase = Phase(name)
    if (whole := _current.get()) is not None:
        whole.parts.append(phase)
    token, start = _current.set(phase), time.perf_counter()
    try:
        yield phase
    finally:
        phase.seconds += time.perf_counter() - start
        phase.is_running = False
        _current.reset(token)


def add_up(times: Iterable[tuple[str, float]]) -> dict[str, float]:
    """The seconds for each name, in the order in which the names first come."""
    totals = defaultdict[str, float](float)
    for name, seconds in times:
        totals[name] += seconds
    return dict(totals)
