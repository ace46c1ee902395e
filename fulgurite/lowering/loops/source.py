"""What the printers of the `loop` dialect share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from xdsl.ir import SSAValue

from fulgurite.dialects.loop import Affine
from fulgurite.ir.sizes import Size

# The only names that a value's own can lend to source code.
_STEMS = {"i", "row", "column", "mask", "tile", "total", "thread", "team", "program", "running"}


class Source(ABC):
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

    def index(self, index: Affine) -> str:
        terms = [
            self.atom(atom) if factor == 1 else f"{self.atom(atom)} * {self.size(factor)}"
            for atom, factor in index[1:]
        ]
        if index[0] != 0 or not terms:
            terms.append(self.size(index[0]))
        return " + ".join(terms).replace("+ -", "- ")

    @abstractmethod
    def atom(self, atom: Any) -> str: ...

    @abstractmethod
    def size(self, size: Size) -> str: ...
