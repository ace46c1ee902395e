"""What runs the ops that host code commonly calls, apart from those on memory."""

import functools
from typing import Any

import torch

from fulgurite.runtime.aten import Overload, find_overload
from fulgurite.runtime.links import with_data
from fulgurite.torch_internals.hooks import has_site


def first(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x


def evaluate(x: torch.Tensor) -> tuple[()]:
    return ()


def write_back(target: torch.Tensor, new: torch.Tensor, tracked: bool, hidden: bool) -> Any:
    with torch.set_grad_enabled(tracked):
        (target.data if hidden else target).copy_(new)
    return target


@functools.cache
def _view(name: str) -> Overload:
    overload = find_overload(name)
    assert overload is not None, "the verifier has checked the name"
    return Overload(overload)


def alias(
    base: torch.Tensor, view: str, arguments: Any, item: int | None, tracked: bool, same: Any
) -> Any:
    if view == "aten.as_strided.default":
        arguments = (*arguments[:2], base.storage_offset() + (arguments[2] or 0))
    with torch.set_grad_enabled(tracked):
        aliases = _view(view).dispatch(base, *arguments)
    y = aliases if item is None else aliases[item]
    # Without `autodiff`, nothing else leads the caller's gradient past a hook on `same`.
    return with_data(same, y) if same is not None and has_site(same) else y
