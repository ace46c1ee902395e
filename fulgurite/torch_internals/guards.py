"""Guards on the state of the process, which Dynamo does not know that a graph depends on."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext, tracing

from fulgurite.torch_internals.faithful.patching import add_guard, around


def guard(holds: Callable[[], bool], text: str) -> None:
    """Dynamo, if it is tracing, compiles the frame again for a call at which this is false."""

    def install(builder: Any, _: Any) -> None:
        add_guard(builder.guard_manager.root, lambda _: holds(), text)

    if context := TracingContext.try_get():
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(install))


def guarding(holds: Callable[[], bool], text: str) -> contextlib.AbstractContextManager[Any]:
    """Meanwhile each frame gets the guard, also one that yields no graph for a backend."""

    def ambient(add_dynamos: Any, output: Any) -> None:
        add_dynamos(output)
        with tracing(output.tracing_context):
            guard(holds, text)

    return around(OutputGraph, "init_ambient_guards", ambient)
