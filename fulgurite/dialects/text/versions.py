"""The versions of the text, and the steps that bring an older module up to date."""

import re
from collections.abc import Callable

from xdsl.dialects.builtin import ModuleOp

from fulgurite.ir.errors import InvalidIR, Location

# It stands only in text: a module in memory is always of the current version.
ATTRIBUTE = "torch.version"
_STATED = re.compile(r'^builtin\.module attributes \{torch\.version = ([\w."]{1,20})', re.MULTILINE)

# Each version, with the steps that lead from it to the next. The first stated no version.
_STEPS: dict[str, tuple[Callable[[ModuleOp], None], ...]] = {
    "0.1": (),
    "0.2": (),
}
FIRST, *_, CURRENT = _STEPS


def version_of(text: str, start: Location) -> str:
    """Read before parsing, since a later release may print ops that this one does not know."""
    stated = _STATED.search(text)
    if (version := stated[1].strip('"') if stated else FIRST) not in _STEPS:
        raise InvalidIR(
            f"this release reads versions {FIRST} to {CURRENT} of the text, not {version}; "
            "if a later release wrote the file, upgrade Fulgurite",
            start,
        )
    return version


def upgrade(module: ModuleOp, version: str) -> None:
    """Text written by hand seldom states a version, so a step leaves current IR as it is."""
    module.attributes.pop(ATTRIBUTE, None)
    for steps in list(_STEPS.values())[list(_STEPS).index(version) :]:
        for step in steps:
            step(module)
