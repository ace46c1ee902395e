"""The queue of sources that wait for the C compiler, which works while the passes go on.

Starting the compiler and the linker is a third of a kernel's build, so sources that wait together
are compiled together.
"""

import math
import os
import sys
import threading
from collections.abc import Callable, Hashable, Sequence

import attrs

_CORES = os.cpu_count() or 1
_STEADY_THREADS = max(_CORES - 1, 1)
# Each source of a batch is stored with the whole library.
_LARGEST_BATCH = 8
# After each system call, a thread waits this long for Python's lock. The default is 5 ms.
_SWITCH_SECONDS = 2e-4


@attrs.define(eq=False)
class Job:
    source: str
    # From a source to a library's bytes, or None if that fails.
    compile: Callable[[str], bytes | None]
    # Jobs of one group can be one source, and have the same `compile`.
    group: Hashable | None
    built: bytes | None = None
    done: threading.Event = attrs.Factory(threading.Event)
    process: int = attrs.Factory(os.getpid)


class Queue:
    """Threads leave one core to the caller, until that too has only to wait."""

    def __init__(self) -> None:
        # The interpreter's own, while threads are at work.
        self._switch_seconds: float | None = None
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock, self._threads = threading.Lock(), 0
        self._waiting: list[Job] = []
        self._adjust_switching()

    def _adjust_switching(self) -> None:
        if self._threads and self._switch_seconds is None:
            self._switch_seconds = sys.getswitchinterval()
            sys.setswitchinterval(min(self._switch_seconds, _SWITCH_SECONDS))
        elif not self._threads and self._switch_seconds is not None:
            if sys.getswitchinterval() <= _SWITCH_SECONDS:  # Else someone has set it meanwhile.
                sys.setswitchinterval(self._switch_seconds)
            self._switch_seconds = None

    def add(self, job: Job) -> None:
        with self._lock:
            self._waiting.append(job)
            # Of a few kernels, the last would otherwise be left to run beside an idle core.
            is_next = job.group is not None and len(self._waiting) == 1
            if self._threads < (_CORES if is_next else _STEADY_THREADS):
                try:
                    threading.Thread(target=self._work, name="fulgurite-cc").start()
                except RuntimeError:  # Python starts none once the main thread has ended.
                    return
                self._threads += 1
                self._adjust_switching()

    def result(self, job: Job) -> bytes | None:
        """None if it was not built: its batch failed, or stayed behind in the parent process."""
        while not job.done.is_set() and job.process == os.getpid():
            with self._lock:
                batch = self._take()
            if batch:
                _run(batch)
            else:
                job.done.wait()
        return job.built

    def _work(self) -> None:
        batch: Sequence[Job] = ()
        while True:
            with self._lock:
                is_extra = batch and self._threads > _STEADY_THREADS
                if is_extra or not (batch := self._take()):
                    self._threads -= 1
                    self._adjust_switching()
                    return
            _run(batch)

    def _take(self) -> Sequence[Job]:
        """A core's share of what waits, so that batches shrink and the cores finish together."""
        count = min(math.ceil(len(self._waiting) / _CORES), _LARGEST_BATCH)
        batch, rest = self._waiting[:1], self._waiting[1:]
        if batch and batch[0].group is not None:
            batch += [job for job in rest if job.group == batch[0].group][: count - 1]
        self._waiting = [job for job in self._waiting if job not in batch]
        return batch


def _run(batch: Sequence[Job]) -> None:
    built = None
    try:
        built = batch[0].compile("\n".join(job.source for job in batch))
    finally:
        for job in batch:
            job.built = built
            job.done.set()


QUEUE = Queue()
