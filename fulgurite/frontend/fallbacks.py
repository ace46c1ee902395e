"""What ran in eager in place of compiled code, and whether that is allowed."""

import enum
from collections import Counter
from collections.abc import Sequence
from typing import Any

import attrs

from fulgurite.frontend import pipeline
from fulgurite.frontend.detours import Detours
from fulgurite.ir.errors import Diagnostic, Location


class FellBack(Diagnostic):
    """Code would have to run in eager, and the Program does not allow that."""


class Kind(enum.Enum):
    CALL = "a call"
    GRAPH = "a graph"
    # It runs op by op, after the passes and with the rules that change values.
    DERIVED = "a transform or a derivative of the graph"


@attrs.frozen
class Fallback:
    kind: Kind
    reason: str
    place: Location | None

    def __str__(self) -> str:
        what = f"{self.kind.value} at {self.place}" if self.place else self.kind.value
        return f"{what} in eager: {self.reason}"


class Fallbacks:
    """Eager runs no pass, so it can stand in only for a pipeline that keeps values."""

    def __init__(self, passes: Sequence[Any], *, allowed: bool = True) -> None:
        self._passes, self._allowed = passes, allowed
        self.counts = Counter[Fallback]()
        self.detours = Detours()
        self.review()

    def review(self) -> None:
        """A gradient rule may have been defined meanwhile."""
        self.are_refused = self._why_refused(Kind.CALL) is not None

    def note(self, kind: Kind, reason: str, place: Location | None) -> None:
        """Call before eager runs. Raises `FellBack` if it must not."""
        if why := self._why_refused(kind):
            raise FellBack(f"{Fallback(kind, reason, None)}\n  {why}", place)
        self.counts[Fallback(kind, reason, place)] += 1

    def _why_refused(self, kind: Kind) -> str | None:
        if not self._allowed:
            return "that is an error with fallback=False"
        if kind is Kind.DERIVED:
            return None
        dropped = pipeline.dropped_by_eager(self._passes)
        if not dropped:
            return None
        return (
            f"eager would drop {dropped[0]}; if it changes nothing but rounding, "
            "declare it with keeps_values=True"
        )
