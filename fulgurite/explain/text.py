"""An explanation as it prints."""

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fulgurite.explain.locations import format_locations
from fulgurite.explain.tables import Cell, Table, headline, tables

if TYPE_CHECKING:
    from fulgurite.explain.explanation import Explanation

_MAX_ROWS = 6
# A last column of prose wraps at this width, unless that would leave it too narrow.
_WIDTH, _NARROWEST = 120, 60


def format_report(report: "Explanation") -> str:
    rows = ("   ".join(f"{what}: {value}" for what, value in row) for row in headline(report))
    lines = [report.name, *(f"  {row}" for row in rows)]
    for table in tables(report, is_short=True):
        lines += ["", table.title, *_rows(table)]
    return "\n".join(lines)


def _rows(table: Table) -> Iterator[str]:
    rows = [list(map(_cell, row)) for row in table.rows[:_MAX_ROWS]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ends_in_prose = isinstance(table.rows[0][-1], str)
    for row in rows:
        *aligned, last = (
            (str.rjust if index < table.numbers else str.ljust)(cell, width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        start = "  ".join(("", *aligned, ""))
        width = max(_WIDTH - len(start), _NARROWEST) if ends_in_prose else len(last)
        lines = textwrap.wrap(last, width or 1, break_long_words=False, break_on_hyphens=False)
        for line in lines or [""]:
            yield (start + line).rstrip()
            start = " " * len(start)
    if hidden := len(table.rows) - len(rows):
        yield f"  ... and {hidden} more in .{table.attribute}"


def _cell(cell: Cell) -> str:
    text = cell if isinstance(cell, str) else format_locations(cell, 3)
    # A compiler's message may have several lines, and a file name may hold terminal escapes.
    return "".join(c if c.isprintable() else " " for c in text.strip().partition("\n")[0])
