"""Indented lines of C, and the sizes and indices in them."""

from collections.abc import Iterator
from contextlib import contextmanager

from fulgurite.analysis.indexing import Atom, Index, Quotient, Remainder
from fulgurite.ir import sizes
from fulgurite.ir.sizes import Size


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        # The parameter for each symbolic size so far, by the size and whether it is a float.
        self.size_names: dict[tuple[Size, bool], str] = {}
        self._depth = 0

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def size(self, size: Size, is_float: bool = False) -> str:
        """A symbolic size becomes a parameter, which the caller computes."""
        if not sizes.is_symbolic(size):
            return str(size)
        return self.size_names.setdefault((size, is_float), f"size{len(self.size_names)}")

    def index(self, index: Index) -> str:
        terms = [
            self._atom(atom) if factor == 1 else f"{self._atom(atom)} * {self.size(factor)}"
            for atom, factor in index.terms.items()
        ]
        if index.constant != 0 or not terms:
            terms.append(self.size(index.constant))
        return " + ".join(terms)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Quotient | Remainder):
            symbol = "/" if isinstance(atom, Quotient) else "%"
            return f"(({self.index(atom.of)}) {symbol} {self.size(atom.by)})"
        return atom.key
