"""Spares Dynamo the work that changes nothing in what it traces or guards."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from torch._dynamo import config, convert_frame, guards, symbolic_convert
from torch._dynamo.backends import registry
from torch._dynamo.variables.higher_order_ops import LocalMapWrappedHigherOrderVariable
from torch.utils import _traceback

from fulgurite.torch_internals.faithful.patching import around

# Debugging switches that it reads for each instruction or guard. A lookup takes microseconds.
_SWITCHES = ("verbose", "issue_3_13_0_warning")


@contextlib.contextmanager
def sparing_dynamo() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # For a line of a log that may be off, it tokenizes each file that it traces into.
        stack.enter_context(patch.object(symbolic_convert, "get_funcname", lambda *_: None))
        # For a statistic, it flushes the processor's caches and times the guards.
        stack.enter_context(patch.object(guards, "profile_guard_manager", lambda *_: 0.0))
        # For the text of each guard, it works out anew how to shorten the name of a file.
        shorten = functools.cache(_traceback.shorten_filename)
        stack.enter_context(patch.object(_traceback, "shorten_filename", shorten))
        stack.enter_context(_wrapping_local_maps())
        if hasattr(convert_frame, "_is_registered_backend"):
            stack.enter_context(around(convert_frame, "_is_registered_backend", _is_registered))
        at_hand: Any = vars(config)
        for name in _SWITCHES:
            if name not in at_hand and hasattr(config, name):
                at_hand[name] = getattr(config, name)
                stack.callback(at_hand.pop, name, None)
        yield


def _wrapping_local_maps() -> Any:
    """It imports all of context parallelism, and only then looks at its switch."""
    kind = LocalMapWrappedHigherOrderVariable
    return around(kind, "should_wrap_in_hop", lambda asks, value: kind._enabled and asks(value))


def _is_registered(asks: Any, backend: Any) -> bool:
    """It imports every backend, none of which can be a function that is in use already."""
    is_possible = hasattr(backend, "compiler_name") or backend in registry._COMPILER_FNS.values()
    return is_possible and asks(backend)
