"""Where an op came from, as an MLIR location.

    loc("layers.0.fc"(callsite("layers.py":12:0 at "model.py":40:0)))

The name is the path of an `nn.Module`. Of a fused location, the first part stands for all.
"""

import functools
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import (
    CallSiteLoc,
    FileLineColLoc,
    FusedLoc,
    IntAttr,
    LocationAttr,
    NameLoc,
    NoneAttr,
    StringAttr,
    UnknownLoc,
)

from fulgurite.ir.errors import Location

# A longer stack is split in halves, since the parser limits how deeply brackets nest.
_LONGEST_CHAIN = 16


@functools.lru_cache(maxsize=4096)
def origin(module: str, stack: tuple[Location, ...]) -> LocationAttr:
    """`stack` has the outermost call first."""
    calls = _calls(stack)
    return NameLoc(StringAttr(module), calls) if module else calls


@functools.lru_cache(maxsize=4096)
def _calls(stack: tuple[Location, ...]) -> LocationAttr:
    if len(stack) > 1:
        split = len(stack) // 2 if len(stack) > _LONGEST_CHAIN else -1
        return CallSiteLoc(_calls(stack[split:]), _calls(stack[:split]))
    if not stack:
        return UnknownLoc()
    file, line, column = stack[0]
    return FileLineColLoc(StringAttr(file), IntAttr(line), IntAttr(column))


def listing(places: Sequence[LocationAttr]) -> LocationAttr:
    """The first of `places`, with all of them attached."""
    return FusedLoc((FusedLoc(tuple(places), NoneAttr()),), NoneAttr())


def listed_in(place: Any) -> Sequence[LocationAttr]:
    inner: Any = next(iter(place.locations), None) if isinstance(place, FusedLoc) else None  # pyright: ignore
    return list(inner.locations) if isinstance(inner, FusedLoc) else ()  # pyright: ignore


def _first(place: Any) -> Any:
    while isinstance(place, FusedLoc):
        place = next(iter(place.locations), None)  # pyright: ignore
    return place


def module_in(place: object) -> str:
    return first.desc.data if isinstance(first := _first(place), NameLoc) else ""


def stack_in(place: object) -> Sequence[Location]:
    if isinstance(first := _first(place), NameLoc):
        return stack_in(first.location)
    if isinstance(first, CallSiteLoc):
        return (*stack_in(first.caller), *stack_in(first.callee))
    return (line,) if (line := location_in(first)) else ()


def location_in(place: object) -> Location | None:
    """The innermost line."""
    while isinstance(place := _first(place), NameLoc | CallSiteLoc):
        place = place.location if isinstance(place, NameLoc) else place.callee
    if isinstance(place, FileLineColLoc):
        return Location(place.filename.data, place.line.data, place.column.data)
    return None
