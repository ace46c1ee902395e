"""What the printers of the `loop` dialect share."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.ir import SSAValue

# The only names that a value's own can lend to source code.
_STEMS = {"i", "row", "column", "mask", "tile", "total", "thread", "team", "program", "running"}


class Source:
    """Indented lines, and a variable for each value."""

    def __init__(self, indent: str, beside: "Source | None" = None) -> None:
        """It takes none of the names that `beside` has."""
        self.lines: list[str] = []
        self.names: dict[SSAValue, str] = {}
        self._indent, self._depth = indent, 0
        self._counts: Counter[str] = beside._counts if beside else Counter()

    def line(self, text: str) -> None:
        self.lines.append(self._indent * self._depth + text)

    @contextmanager
    def block(self, head: str, end: str = "") -> Iterator[None]:
        self.line(head)
        self._depth += 1
        yield
        self._depth -= 1
        if end:
            self.line(end)

    def fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"

    def define(self, value: SSAValue) -> str:
        self.names[value] = self.fresh(value.name_hint if value.name_hint in _STEMS else "x")
        return self.names[value]
