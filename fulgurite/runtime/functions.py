"""How host code is called, and how its arguments nest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fulgurite import torch_internals as internals

# Takes the symbols' values and a list of arguments, which it empties so that they can be freed.
Function = Callable[[Mapping[str, Any], list[Any]], Sequence[Any]]
# Yields a list of results after each stage. Its caller empties that too.
StagedFunction = Callable[[Mapping[str, Any], list[Any]], Iterator[list[Any]]]
# Others steer the caller, such as the one by which `checkpoint` ends a recomputation early.
ERRORS_OF_OPS = (RuntimeError, LookupError, ValueError, TypeError, ArithmeticError)


class FailedWithoutEffect(Exception):
    """Wraps an error that came before anything that the caller could have seen."""


def flatten(arguments: Any) -> list[Any]:
    if isinstance(arguments, tuple | list):
        return [leaf for item in arguments for leaf in flatten(item)]
    return [arguments]


def call_without_grad(
    function: Function, symbols: Mapping[str, Any], *arguments: Any
) -> Sequence[Any]:
    """Implements `torch.call`."""
    internals.SET_GRAD_ENABLED(False)
    results = function(symbols, list(arguments))
    internals.SET_GRAD_ENABLED(True)
    return results


def listed(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    return [function(*arguments)]


def map_arguments(convert: Callable[[Any], Any], argument: Any) -> Any:
    """Convert each leaf of nested lists."""
    if isinstance(argument, tuple | list):
        return [map_arguments(convert, item) for item in argument]
    return convert(argument)
