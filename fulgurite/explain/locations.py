"""Lines of the user's code, and short ways to write them, sizes and types."""

import functools
import itertools
from collections.abc import Iterable
from pathlib import PurePath

from xdsl.ir import Attribute, Operation

from fulgurite.ir import sizes
from fulgurite.ir.errors import Location
from fulgurite.ir.literals import ENUM_NAMES
from fulgurite.ir.op import location_of
from fulgurite.ir.types import TensorType

_PACKAGE = PurePath(__file__).parent.parent


@functools.cache
def is_ours(file: str) -> bool:
    return PurePath(file).is_relative_to(_PACKAGE)


def locations_of(ops: Iterable[Operation]) -> tuple[Location, ...]:
    """The distinct lines of the user's that ops came from, in order."""
    known = filter(None, map(location_of, ops))
    places = dict.fromkeys(Location(place.file, place.line) for place in known)
    return tuple(place for place in places if not is_ours(place.file))


def format_locations(places: Iterable[Location], most: int = 4) -> str:
    """Such as `model.py:12-14,20 norm.py:7 (+3 lines)`, with at most `most` runs of lines."""
    by_file: dict[str, list[int]] = {}
    for file, line, _ in dict.fromkeys(places):
        by_file.setdefault(file, []).append(line)
    parts, hidden = [], 0
    for file, lines in by_file.items():
        runs = _runs(sorted(lines))
        hidden += sum(map(len, runs[most:]))
        if shown := runs[:most]:
            spans = (f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in shown)
            parts.append(f"{PurePath(file).name}:{','.join(spans)}")
            most -= len(shown)
    if hidden:
        parts.append(f"(+{counted(hidden, 'line')})")
    return " ".join(parts) or "<no source line>"


def _runs(lines: list[int]) -> list[list[int]]:
    groups = itertools.groupby(enumerate(lines), lambda pair: pair[1] - pair[0])
    return [[line for _, line in group] for _, group in groups]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def format_bytes(number: int) -> str:
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if number >= unit:
            return f"{number / unit:.1f} {name}"
    return f"{number} B"


def format_type(type: Attribute) -> str:
    """Such as `f32[s0, 768]`."""
    if isinstance(type, TensorType):
        return f"{ENUM_NAMES[type.dtype]}{sizes.format_shape(type.shape)}"
    return type.name.removeprefix("torch.")
