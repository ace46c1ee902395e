"""Our dialects, for `xdsl-opt`. It loads this file at every start, so this imports nothing slow."""

import functools

from xdsl.ir import Dialect
from xdsl.universe import Universe


def _dialect(name: str) -> Dialect:
    from fulgurite.dialects.text.context import as_xdsl_dialect

    return as_xdsl_dialect(name)


UNIVERSE = Universe(
    all_dialects={
        name: functools.partial(_dialect, name)
        for name in ("torch", "prim", "fusion", "mem", "loop", "nvfuser")
    }
)
