"""Holds the garbage collector back for a while."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS = 500_000


@contextmanager
def without_collection() -> Iterator[None]:
    """For work that a finalizer must not interrupt."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """For compiling, whose many lasting objects would set off sweeps of all that torch imports."""
    young, *older = gc.get_threshold()
    if not 0 < young < _YOUNG_OBJECTS:  # It is off, or an outer call or another thread has done so.
        yield
        return
    gc.set_threshold(_YOUNG_OBJECTS, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


@contextmanager
def importing() -> Iterator[None]:
    """For imports, whose objects last. They would set off a sweep of all of torch's too."""
    modules, is_on = len(sys.modules), gc.isenabled()
    with without_collection():
        yield
    if is_on and len(sys.modules) > modules:
        gc.collect(1)  # An import leaves cycles that hold the caller's frames, and their tensors.
