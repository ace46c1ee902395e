"""Threads on which kernels are built side by side."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Workers(ThreadPoolExecutor):
    """Python gives a pool no work once the main thread has ended, though others may still train."""

    def __init__(self) -> None:
        super().__init__(os.cpu_count())

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        try:
            return super().submit(fn, *args, **kwargs)
        except RuntimeError:
            done = Future[Any]()
        try:
            done.set_result(fn(*args, **kwargs))
        except Exception as error:  # noqa: BLE001  Whoever asks for the result gets it.
            done.set_exception(error)
        return done
