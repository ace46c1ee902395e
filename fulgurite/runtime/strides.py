"""Arithmetic on strides, for numbers and for symbolic sizes alike."""

from collections.abc import Sequence
from typing import Any


def dense_strides(shape: Sequence[Any], order: Sequence[int] | None = None) -> tuple[Any, ...]:
    """`order` has the dimensions from the outermost in memory to the innermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def same_layout(shape: Sequence[Any], a: Sequence[Any], b: Sequence[Any]) -> bool:
    return all(size == 1 or x == y for size, x, y in zip(shape, a, b, strict=True))


def last_offset(shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    """How many elements lie between the start of a tensor that is not empty and its last one."""
    return sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
