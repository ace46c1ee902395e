"""Keeps a changing position in `x[:, n]` symbolic. PyTorch's indexing would fix its value."""

import operator
from collections.abc import Sequence
from typing import Any

import torch


def with_positions_selected(target: Any, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments of an equal call. Eager too selects by integers before it uses tensors."""
    if target not in (operator.getitem, operator.setitem):
        return args
    x, index, *value = args
    if not isinstance(x, torch.Tensor) or type(index) is not tuple:
        return args
    counts = list(map(_dimensions_taken, index))
    if None in counts or sum(item is ... for item in index) > 1:
        return args
    if (unnamed := x.ndim - sum(filter(None, counts))) < 0:
        return args
    dim, rest = 0, []
    for item, count in zip(index, counts, strict=True):
        if isinstance(item, torch.SymInt):
            x = x.select(dim, item)
        else:
            rest.append(item)
            dim += unnamed if item is ... else count or 0
    return x, tuple(rest), *value


def _dimensions_taken(item: object) -> int | None:
    if item is None or item is ...:
        return 0
    if isinstance(item, torch.Tensor):
        return item.ndim if item.dtype in (torch.bool, torch.uint8) else 1
    if isinstance(item, list):
        return 1 if all(type(position) is int for position in item) else None
    return 1 if type(item) in (int, slice, torch.SymInt) else None
