"""`--verify-diagnostics`: comments that state the error which a line must cause.

// expected-error {{part of the message}}
// expected-error@+1 {{...}}     also @-1, @below and @above
// expected-error-re {{text and {{a regular expression}}}}
"""

import re
from typing import NamedTuple

from fulgurite.ir.errors import Diagnostic, Location

_MARK = re.compile(r"//\s*expected-(error|warning|note|remark)")
_COMMENT = re.compile(
    r"//\s*expected-error(?P<re>-re)?\s*(?:@(?P<at>[+-][0-9]{1,9}|above|below))?\s*\{\{(?P<text>.*)\}\}\s*$"
)


class _Expected(NamedTuple):
    comment: Location
    line: int
    text: str
    pattern: re.Pattern[str]


def compare(text: str, start: Location, error: Diagnostic | None) -> list[Diagnostic]:
    """What is wrong with the comments in `text`, given the error that it caused."""
    problems: list[Diagnostic] = []
    expected, matched = _read_comments(text.split("\n"), start), False
    for expectation in expected:
        place = error and error.place
        # An error that points nowhere in this file, but into the model, fits any line.
        on_line = not place or place.file != start.file or place.line == expectation.line
        if error and on_line and expectation.pattern.search(error.message):
            matched = True
        else:
            message = (
                f'expected error "{expectation.text}" was not produced on line {expectation.line}'
            )
            problems.append(Diagnostic(message, expectation.comment))
    if error and not matched:
        problems.insert(0, Diagnostic(f"unexpected error: {error.message}", error.place))
    return problems


def _read_comments(lines: list[str], start: Location) -> list[_Expected]:
    found = []
    for index, line in enumerate(lines):
        if not (mark := _MARK.search(line)):
            continue
        place = Location(start.file, start.line + index, mark.start() + 1)
        if not (comment := _COMMENT.match(line, mark.start())):
            raise Diagnostic("write this as `// expected-error@+1 {{part of the message}}`", place)
        parts = re.split(r"\{\{(.*?)\}\}", comment["text"]) if comment["re"] else [comment["text"]]
        source = "".join(f"(?:{p})" if n % 2 else re.escape(p) for n, p in enumerate(parts))
        try:
            pattern = re.compile(source)
        except re.error as error:
            raise Diagnostic(f"this is not a regular expression: {error.msg}", place) from None
        found.append(
            _Expected(
                place, start.line + _target(lines, index, comment["at"]), comment["text"], pattern
            )
        )
    return found


def _target(lines: list[str], index: int, offset: str | None) -> int:
    if offset not in ("above", "below"):
        return index + int(offset or 0)
    others = range(index + 1, len(lines)) if offset == "below" else range(index - 1, -1, -1)
    return next((n for n in others if lines[n].partition("//")[0].strip()), index)
