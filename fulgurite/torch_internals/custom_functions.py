"""The calls of `autograd.Function.apply`."""

import inspect
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

# On the node of a Function that Dynamo has traced, and on one that calls `apply` itself.
ONCE_DIFFERENTIABLE, APPLIES = "fulgurite_once_differentiable", "fulgurite_applies"
ONCE_WRAPPER = once_differentiable(lambda _: None).__code__
_APPLY = inspect.getattr_static(Function, "apply")


def is_once_differentiable(backward: Any) -> bool:
    def is_wrapper(function: Any) -> bool:
        return getattr(function, "__code__", None) is ONCE_WRAPPER

    return is_wrapper(inspect.unwrap(backward, stop=is_wrapper))


def unwrap_dead(args: Sequence[Any]) -> Sequence[Any]:
    """Without the wrappers of transforms that have ended."""
    return torch._functorch.utils.unwrap_dead_wrappers(tuple(args))  # pyright: ignore


def intercepting(record: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Meanwhile `record(kind, *args)` stands for this thread's `kind.apply(*args)`.

    A transform handles its own level, and then applies a Function to what lies below that.
    """
    thread = threading.get_ident()

    def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        is_of_an_op = kind.__name__.startswith("GeneratedBackwardFor")
        is_ours = threading.get_ident() == thread and not is_of_an_op
        if is_ours and not torch._C._are_functorch_transforms_active():
            return record(kind, *args, **kwargs)
        return _APPLY.__get__(None, kind)(*args, **kwargs)

    return patch.object(Function, "apply", classmethod(apply))
