"""The ways in which compiling stops."""

import difflib
import linecache
from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple, Self


class Location(NamedTuple):
    file: str
    line: int
    # 0 where it is not known, as for a line of the model.
    column: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f":{self.column}" if self.column else "")

    @property
    def short(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}"

    @property
    def code(self) -> str:
        """The text of the line, or nothing if the file cannot be read."""
        return linecache.getline(self.file, self.line).strip()


class Diagnostic(Exception):
    """An error that always reaches the user, as `file:line:col: error: message`."""

    def __init__(self, message: str, place: Location | None = None) -> None:
        super().__init__(message)
        self.message, self.place = message, place

    def __str__(self) -> str:
        return f"{self.place}: error: {self.message}" if self.place else self.message

    def at(self, place: Location | None) -> Self:
        """Give it a place, unless it has a closer one."""
        self.place = self.place or place
        return self


class InvalidIR(Diagnostic):
    """A module breaks a rule of the IR."""


class PassFailed(Diagnostic):
    """A user's pass or rule gave up, or never settled."""


class CheckFailed(Diagnostic):
    """A pass changed what a module computes."""


class Unsupported(Exception):
    """Compiled code could not match eager here, so the graph has to run in eager."""


class Undecided(Unsupported):
    """The answer to a question about sizes depends on the data in a tensor."""


class UnsoundTrace(Unsupported):
    """Even the graph that Dynamo made could differ from eager, so the code has to run untraced."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidIR(message)


def suggest(name: str, choices: Iterable[str], otherwise: str | None = None) -> str:
    """The end of a message about a misspelt name."""
    choices = list(choices)
    if close := difflib.get_close_matches(name, choices, 1):
        return f"did you mean {close[0]}?"
    return otherwise or f"choose from {', '.join(choices)}"
