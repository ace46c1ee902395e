"""Corrects what Dynamo traces differently from eager, or makes it a graph break.

The corrections hold only while Dynamo traces a frame of ours, during which it holds its lock.
"""

import contextlib
from collections.abc import Iterator

from fulgurite.torch_internals.faithful import (
    containers,
    custom_functions,
    floats,
    numpy_code,
    ops,
    python,
    regions,
)


@contextlib.contextmanager
def tracing_faithfully() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in (python, containers, floats, numpy_code, ops, custom_functions, regions):
            for correction in module.corrections():
                stack.enter_context(correction)
        yield
