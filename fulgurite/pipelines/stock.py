"""xDSL's own passes. Each is named `xdsl.` and its name, since some of ours have the same."""

import functools
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.transforms import get_all_passes

from fulgurite.ir.errors import Diagnostic, PassFailed
from fulgurite.ir.verifier import verify

PREFIX = "xdsl."
# These know no dialect, and do only what the traits of our ops allow.
_GENERIC = (
    "canonicalize",
    "cse",
    "dce",
    "licm",
    "control-flow-hoist",
    "reconcile-unrealized-casts",
)


def names() -> list[str]:
    return [PREFIX + name for name in get_all_passes()]


def find(name: str) -> type[ModulePass] | None:
    """By its name, with or without the prefix."""
    if (load := get_all_passes().get(name.removeprefix(PREFIX))) is None:
        return None
    try:
        return _guarded(load())
    except ImportError as error:
        raise ValueError(f"xDSL's pass {name!r} needs a package that is missing: {error}") from None


def guarded(step: ModulePass) -> ModulePass:
    """One of xDSL's passes as if it had been named. Any other stays as it is."""
    kind = type(step)
    return _guarded(kind)(**vars(step)) if str(kind.__module__).startswith("xdsl.") else step


@functools.cache
def _guarded(kind: type[ModulePass]) -> type[ModulePass]:
    def apply(self: Any, ctx: Context, op: ModuleOp) -> None:
        try:
            kind.apply(self, ctx, op)
            verify(op)  # At once, since it may not even leave functions of one block.
        except Diagnostic:
            raise
        except Exception as error:  # They assert what they expect of a module, in every way.
            summary = ": ".join(filter(None, (type(error).__name__, str(error).partition("\n")[0])))
            raise PassFailed(f"xDSL's {kind.name} cannot take this module: {summary}") from error

    members = {
        "name": PREFIX + kind.name,
        "keeps_values": kind.name in _GENERIC,
        "apply": apply,
        "__reduce__": lambda self: (guarded, (kind(**vars(self)),)),
        "__module__": __name__,
    }
    return type(kind.__name__, (kind,), members)
