"""Lets targets start on kernels while the passes go on, where the module is known to run next."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from fulgurite.dialects.fusion import Kernel
from fulgurite.ir.nodes import state_of

T = TypeVar("T")

_results: ContextVar[dict[Any, Any] | None] = ContextVar("results", default=None)


@contextlib.contextmanager
def building_ahead() -> Iterator[None]:
    """Around running a pipeline and loading what it leaves."""
    token = _results.set({})
    try:
        yield
    finally:
        _results.reset(token)


def is_building_ahead() -> bool:
    return _results.get() is not None


def once_while_unchanged(function: Callable[[Kernel], T]) -> Callable[[Kernel], T]:
    """While building ahead, it is called again only for a kernel that a pass has changed."""

    @functools.wraps(function)
    def remembering(kernel: Kernel) -> T:
        if (results := _results.get()) is None:
            return function(kernel)
        key, state = (function, kernel), state_of(kernel.op)
        if key not in results or results[key][0] != state:
            results[key] = state, function(kernel)
        return results[key][1]

    return remembering
