"""Keeps a changing position in `x[:, n]` symbolic. PyTorch's indexing would fix its value."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import _get_current_function_mode_stack

from fulgurite.torch_internals.modes import in_transform
from fulgurite.torch_internals.unbacked import forget_number


def with_positions_selected(target: Any, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments of an equal call. Eager too selects by integers before it uses tensors."""
    if target not in (operator.getitem, operator.setitem):
        return args
    x, index, *value = args
    index = (index,) if _holds_a_position(index) else index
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
        elif _holds_a_position(item):
            forget_number(item)
            x = x.select(dim, item.item())
        else:
            rest.append(item)
            dim += unnamed if item is ... else count or 0
    return x, tuple(rest), *value


def _holds_a_position(item: Any) -> bool:
    """Eager reads the number in such a tensor, and gives a view."""
    is_number = type(item) is FakeTensor and not item.ndim and not in_transform()
    integers = torch.int8, torch.int16, torch.int32, torch.int64
    return is_number and item.dtype in integers and not _is_in_flex()


def _is_in_flex() -> bool:
    """Dynamo traces a `score_mod` or a `mask_mod` on one position, which stands for all."""
    modes = _get_current_function_mode_stack()
    return any(type(mode).__name__ == "TransformGetItemToIndex" for mode in modes)


def _dimensions_taken(item: object) -> int | None:
    if item is None or item is ...:
        return 0
    if isinstance(item, torch.Tensor):
        return item.ndim if item.dtype in (torch.bool, torch.uint8) else 1
    if isinstance(item, list):
        return 1 if all(type(position) is int for position in item) else None
    return 1 if type(item) in (int, slice, torch.SymInt) else None
