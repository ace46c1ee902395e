"""Writes a part of an argument in place, such as one position of a cache of keys.

As a value, the result is a copy of the whole argument. In place, the write keeps what it replaced,
so that a graph which fails later has still changed nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

Undo = list[Callable[[], object]]
aten = torch.ops.aten
_VIEWS: dict[str, Any] = {
    "slice": aten.slice.Tensor,
    "select": torch.select,
    "diagonal": torch.diagonal,
}


def _index_copy(undo: Undo, x: torch.Tensor, dim: int, index: Any, source: Any) -> torch.Tensor:
    x = x.data  # The write-back counts the write.
    undo.append(functools.partial(x.index_copy_, dim, index, x.index_select(dim, index)))
    return x.index_copy_(dim, index, source)


def _index_put(undo: Undo, x: torch.Tensor, indices: Any, *rest: Any) -> torch.Tensor:
    x = x.data
    undo.append(functools.partial(aten.index_put_, x, indices, aten.index(x, indices)))
    return aten.index_put_(x, indices, *rest)


def _part(x: torch.Tensor, views: Sequence[Sequence[Any]]) -> torch.Tensor:
    for name, *place in views:
        x = _VIEWS[name](x, *place)
    return x


def updated_view(x: torch.Tensor, new: torch.Tensor, views: Any) -> torch.Tensor:
    """Implements `torch.update_view`."""
    _part(x := x.clone(), views).copy_(new)
    return x


def _update_view(undo: Undo, x: torch.Tensor, new: torch.Tensor, views: Any) -> torch.Tensor:
    part = _part(x := x.data, views)
    undo.append(functools.partial(part.copy_, part.clone()))
    part.copy_(new)
    return x


IN_PLACE = {
    "torch.update_view": _update_view,
    "torch.aten.index_copy.default": _index_copy,
    "torch.aten.index_put.default": _index_put,
}


def take_back(undo: Undo) -> None:
    while undo:
        undo.pop()()
