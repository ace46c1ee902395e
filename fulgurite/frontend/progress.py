"""A line on the terminal that tells what a long compilation is doing."""

import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fulgurite.runtime.timing import Phase

SECONDS_BEFORE_SHOWING = 2.0
_SECONDS_BETWEEN_UPDATES = 0.2
_CLEAR_LINE = "\r\x1b[K"


@contextmanager
def shown(name: str, phase: Phase) -> Iterator[None]:
    done = threading.Event()
    thread = threading.Thread(target=_show, args=(name, phase, done), daemon=True)
    if is_terminal := sys.stderr is not None and sys.stderr.isatty():
        thread.start()
    try:
        yield
    finally:
        done.set()
        if is_terminal:
            thread.join()


def _show(name: str, phase: Phase, done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(SECONDS_BEFORE_SHOWING):
        return
    while not done.is_set():
        line = f"Fulgurite is compiling {name}: {_stage(phase)}, {time.monotonic() - start:.0f} s"
        _replace_line(line[: shutil.get_terminal_size().columns - 1])
        done.wait(_SECONDS_BETWEEN_UPDATES)
    _replace_line("")


def _stage(phase: Phase) -> str:
    """Such as `passes, fuse`. The outer two phases are Dynamo's frame and its graph."""
    running = [phase]
    while (parts := running[-1].parts) and parts[-1].is_running:
        running.append(parts[-1])
    return ", ".join(each.name for each in running[2:4] or running[:1])


def _replace_line(text: str) -> None:
    print(_CLEAR_LINE + text, end="", file=sys.stderr, flush=True)
