"""What host code calls before and after a loop. A tape is a list of rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


def rows(xs: Sequence[Tensor | list[Tensor]], reverse: bool) -> Iterator[tuple[Tensor, ...]]:
    columns = (x if isinstance(x, list) else x.unbind() for x in xs)
    return zip(*(map(reversed, columns) if reverse else columns), strict=True)


def results(
    first: Sequence[Tensor],
    last: Sequence[Tensor],
    yielded: Sequence[list[Tensor]],
    reverse: bool,
    stacks: bool,
) -> list[Any]:
    """The `last` carries, and the rows that were `yielded`: in stacks, or else as tapes."""
    found: list[Any] = [y.clone() if y is x else y for x, y in zip(first, last, strict=True)]
    for column in yielded:
        if reverse:
            column.reverse()
        found.append(torch.stack(column) if stacks else column.copy())
        column.clear()  # The rows would otherwise stay until every stack is made.
    return found
