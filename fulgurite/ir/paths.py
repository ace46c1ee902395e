"""Matches the paths of `nn.Module`s, and keeps track of those that a pass asks for in vain."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_asked: ContextVar[dict[str, bool] | None] = ContextVar("paths", default=None)


@functools.lru_cache(maxsize=256)
def _expression(pattern: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, f"{pattern}.".split("*"))), re.DOTALL)


def is_inside(path: str, pattern: str) -> bool:
    """Whether `pattern` matches the path or one above it. In a pattern, `*` stands for any text."""
    if not isinstance(pattern, str):
        raise TypeError(f"a module's path is one string, such as 'layers.0', got {pattern!r}")
    is_found = _expression(pattern).match(f"{path}.") is not None
    if (asked := _asked.get()) is not None:
        asked[pattern] = is_found or asked.get(pattern, False)
    return is_found


@contextmanager
def patterns_asked() -> Iterator[dict[str, bool]]:
    """Each pattern that is tried meanwhile, and whether it has ever matched."""
    token = _asked.set(asked := dict[str, bool]())
    try:
        yield asked
    finally:
        _asked.reset(token)
