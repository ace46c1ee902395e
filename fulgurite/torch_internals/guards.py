"""Guards on the state of the process, which Dynamo does not know that a graph depends on."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import attrs
from torch import Tensor, nn
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext, tracing

# A condition on the variables of a frame, and its text.
FrameGuard = tuple[Callable[[Mapping[str, Any]], bool], str]


@attrs.define
class Revisit:
    """A frame whose graph is compiled anew, but not traced. It answers and guards for Dynamo."""

    variables: Mapping[str, Any]
    # What the expressions of Dynamo's sources need besides.
    scope: dict[str, Any]
    sources: Sequence[Any]
    examples: list[Any] = attrs.Factory(list)
    modules: list[tuple[Any, Any]] = attrs.Factory(list)
    guards: list[FrameGuard] = attrs.Factory(list)

    def value_of(self, expression: str) -> Any:
        return eval(expression, self.scope, {"L": self.variables})

    def guard(self, sources: Sequence[Any], holds: Callable[..., bool], text: str) -> None:
        """`holds` gets the value of each source."""
        values = eval(f"lambda L: ({''.join(f'{x.name},' for x in sources)})", self.scope)
        self.guards.append((lambda variables: holds(*values(variables)), text))


_revisit: ContextVar[Revisit | None] = ContextVar("revisit", default=None)


def revisited() -> Revisit | None:
    return _revisit.get() if TracingContext.try_get() is None else None


@contextlib.contextmanager
def revisiting(visit: Revisit) -> Iterator[None]:
    token = _revisit.set(visit)
    try:
        yield
    finally:
        _revisit.reset(token)


def guard(holds: Callable[[], bool], text: str) -> None:
    """Dynamo, if it is tracing, compiles the frame again for a call at which this is false.

    A frame is stored for a warm start only if `holds` can be pickled, with what it expects.
    """
    if context := TracingContext.try_get():
        install = functools.partial(ambient, holds=holds, text=text)
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(install))
    elif visit := revisited():
        visit.guard((), holds, text)


def ambient(builder: Any, _: Any, holds: Callable[[], bool], text: str) -> None:
    from fulgurite.torch_internals.faithful.patching import add_guard  # Its package imports us.

    add_guard(builder.guard_manager.root, lambda _: holds(), text)


class NoNewPatch:
    """A guard on the methods and properties of tensors, which Dynamo takes for fixed."""

    def __init__(self) -> None:
        self._live = vars(Tensor), vars(nn.Parameter)
        self._known = [dict(members) for members in self._live]

    def __call__(self) -> bool:
        if self._known[0] == self._live[0] and self._known[1] == self._live[1]:
            return True
        # Python itself adds these to a class, at its first copy or inspection.
        for known, live in zip(self._known, self._live, strict=True):
            known |= {
                name: live[name] for name in ("__slotnames__", "__annotations__") & live.keys()
            }
        return self._known == list(self._live)

    def __reduce__(self) -> Any:
        """A warm start compares the members that were used by their fingerprints."""
        return NoNewPatch, ()


def guarding(holds: Callable[[], bool], text: str) -> contextlib.AbstractContextManager[Any]:
    """Meanwhile each frame gets the guard, also one that yields no graph for a backend."""
    from fulgurite.torch_internals.faithful.patching import around

    def extended(add_dynamos: Any, output: Any) -> None:
        add_dynamos(output)
        with tracing(output.tracing_context):
            guard(holds, text)

    return around(OutputGraph, "init_ambient_guards", extended)
