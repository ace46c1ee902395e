"""A line on the terminal that tells what a long compilation is doing."""

import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

SECONDS_BEFORE_SHOWING = 2.0
_SECONDS_BETWEEN_UPDATES = 0.2
_CLEAR_LINE = "\r\x1b[K"
# Dynamo compiles one function at a time, so there is one stage.
_stage = ""


def enter_stage(name: str) -> None:
    global _stage
    _stage = name


@contextmanager
def shown(name: str) -> Iterator[None]:
    enter_stage("tracing")
    done = threading.Event()
    thread = threading.Thread(target=_show, args=(name, done), daemon=True)
    if is_terminal := sys.stderr is not None and sys.stderr.isatty():
        thread.start()
    try:
        yield
    finally:
        done.set()
        if is_terminal:
            thread.join()


def _show(name: str, done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(SECONDS_BEFORE_SHOWING):
        return
    while not done.is_set():
        line = f"Fulgurite is compiling {name}: {_stage}, {time.monotonic() - start:.0f} s"
        _replace_line(line[: shutil.get_terminal_size().columns - 1])
        done.wait(_SECONDS_BETWEEN_UPDATES)
    _replace_line("")


def _replace_line(text: str) -> None:
    print(_CLEAR_LINE + text, end="", file=sys.stderr, flush=True)
