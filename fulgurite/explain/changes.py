"""What a pass changed in the text of a function, apart from the numbering of its values."""

import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, NamedTuple

from xdsl.ir import Operation

from fulgurite.dialects.text import format_module
from fulgurite.explain.locations import locations_of
from fulgurite.ir.errors import Location

_STRING_OR_VALUE = re.compile(r'"(?:[^"\\]|\\.)*"|(%[\w$.-]+)')
# The line that defines a value, and which of that line's values it is.
_Definition = tuple[int, int]


class Line(NamedTuple):
    text: str
    place: Location | None
    # The text with no indentation and no names of values.
    shape: str
    operands: tuple[_Definition, ...]


class Change(NamedTuple):
    kind: Literal["same", "removed", "added"]
    line: Line


def text_of(func: Operation) -> list[Line]:
    ops, lines = func.walk(), []
    # A region numbers its values on its own.
    scopes: list[dict[str, _Definition]] = [{}]
    for index, text in enumerate(format_module(func).rstrip("\n").split("\n")):
        bare = text.strip()
        is_op = not bare.startswith(("}", "^"))
        place = next(iter(locations_of([next(ops)])), None) if is_op else None
        if bare.startswith("}"):
            scopes.pop()
        # The part of the line that names new values. A function's or a block's head is all that.
        if index == 0 or not is_op:
            defining = bare
        else:
            defining = bare.partition(" = ")[0] if bare.startswith("%") else ""
        operands = tuple(scopes[-1][name] for name in _values_in(bare[len(defining) :]))
        scopes[-1].update((name, (index, n)) for n, name in enumerate(_values_in(defining)))
        if bare.endswith("{"):
            scopes.append(dict(scopes[-1]))
        shape = _STRING_OR_VALUE.sub(lambda match: "%" if match[1] else match[0], bare)
        lines.append(Line(text, place, shape, operands))
    return lines


def _values_in(text: str) -> list[str]:
    return [name for name in _STRING_OR_VALUE.findall(text) if name]


def changes(old: Sequence[Line], new: Sequence[Line]) -> list[Change]:
    """Both versions in one list. Lines that only moved into a region count as the same."""
    keys = ([(line.shape, line.place) for line in lines] for lines in (old, new))
    was = {after: before for before, after in _common_subsequence(*keys)}

    def is_rewired(before: Line, after: Line) -> bool:
        # An operand that a new line defines is not news: that line shows the change.
        pairs = zip(before.operands, after.operands, strict=True)
        return any(index in was and (was[index], n) != earlier for earlier, (index, n) in pairs)

    kept = [(i, j) for j, i in sorted(was.items()) if not is_rewired(old[i], new[j])]
    found: list[Change] = []
    for (i, j), (next_i, next_j) in itertools.pairwise([(-1, -1), *kept, (len(old), len(new))]):
        found += (Change("removed", line) for line in old[i + 1 : next_i])
        found += (Change("added", line) for line in new[j + 1 : next_j])
        found += (Change("same", line) for line in new[next_j : next_j + 1])
    return found


def _common_subsequence(a: Sequence[Hashable], b: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """The positions of a longest common subsequence, by Hyyrö's bit-parallel method.

    On the repeated layers of a deep model, `difflib` is slow and pairs one layer with another.
    """
    # Filling the table from the end lets the walk below pair each line as early as it can.
    positions: dict[Hashable, int] = {}
    for bit, key in enumerate(reversed(a)):
        positions[key] = positions.get(key, 0) | (1 << bit)
    # A set bit says that a line of `a` adds nothing to the subsequence with that tail of `b`.
    rows = [everything := (1 << len(a)) - 1]
    for key in reversed(b):
        matches = rows[-1] & positions.get(key, 0)
        rows.append(((rows[-1] + matches) | (rows[-1] - matches)) & everything)
    i = j = 0
    while i < len(a) and j < len(b):
        if a[i] == b[j]:
            yield i, j
            i, j = i + 1, j + 1
        elif (rows[len(b) - j] >> (len(a) - 1 - i)) & 1:
            i += 1
        else:
            j += 1
