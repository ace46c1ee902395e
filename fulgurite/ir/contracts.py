"""What a pass promises about the module that it leaves.

A pass states `establishes = Property(...)`, and a later one `requires = ("its-name",)`. Both are
checked on the module itself, so they also hold for a module that was read from text.
"""

from collections.abc import Callable
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation


class Property(NamedTuple):
    """Something that is true of a module or not, whichever passes have made it."""

    # A clause, such as "no op is left to differentiate".
    claim: str
    # An op for which the claim is false, or None if there is none.
    counterexample: Callable[[ModuleOp], Operation | None]
