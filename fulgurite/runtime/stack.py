"""Gives deep Python code its stack in one piece."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def with_deep_stack(function: Callable[[], T]) -> T:
    """CPython maps 16 KiB of stack at a time, and unmaps it as soon as its first frame returns.

    So a loop whose calls happen to cross such a border makes two system calls for each.
    """
    return function()


# For a frame of over 512 KiB it maps 1 MiB, whose rest then holds some thousand more.
with_deep_stack.__code__ = with_deep_stack.__code__.replace(co_stacksize=1 << 16)
