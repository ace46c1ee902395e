"""How host code is called, and how its arguments nest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

# Takes the symbols' values and a list of arguments, which it empties so that they can be freed.
Function = Callable[[Mapping[str, Any], list[Any]], Sequence[Any]]
# Yields a list of results after each stage. Its caller empties that too.
StagedFunction = Callable[[Mapping[str, Any], list[Any]], Iterator[list[Any]]]


class FailedWithoutEffect(Exception):
    """Wraps an error that came before anything that the caller could have seen."""


def flatten(arguments: Any) -> list[Any]:
    if isinstance(arguments, tuple | list):
        return [leaf for item in arguments for leaf in flatten(item)]
    return [arguments]
