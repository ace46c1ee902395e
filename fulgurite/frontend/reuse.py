"""Lets the Program that `run_passes` gives go on from the graph of the one before it."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from fulgurite.frontend.frame_hook import FrameHook
from fulgurite.torch_internals import guards, traces

if TYPE_CHECKING:
    from fulgurite.frontend.compiling import TracedGraph


class Reuse:
    """Stands around each of Dynamo's conversions of a frame. Only a Program's first is shared.

    A later one may have symbols for sizes that the new Program will never see change.
    """

    def __init__(
        self,
        frame_hook: FrameHook,
        passes: Sequence[Any],
        earlier: "Reuse | None",
        *,
        check: bool,
    ) -> None:
        self._frame_hook, self._passes, self._check = frame_hook, passes, check
        # The latest comes first. A Program does not keep the kernels of another alive.
        self._earlier = [weakref.ref(earlier), *earlier._earlier] if earlier else []
        self._first: tuple[traces.Trace, TracedGraph] | None = None
        self._is_first = True
        # The backend sets it.
        self.reach: traces.Reach | None = None

    def __call__(self, frame: Any, hooks: Any, convert: Callable[[], Any]) -> Any:
        hook, is_first, self._is_first = self._frame_hook, self._is_first, False
        if not is_first or frame.f_code not in hook.entries:
            return convert()
        offers = (reuse._first for held in self._earlier if (reuse := held()) and reuse._first)
        offer = next((offer for offer in offers if offer[0].fits(frame)), None)
        graph: Any
        if offer and (continued := self._continued(offer[0], offer[1], frame)):
            trace, graph = continued
            hook.graphs.append(graph)
            converted = trace.calling(hook.runner_for(graph), frame, hooks)
        else:
            converted = convert()
            if len(hook.graphs) != 1 or self.reach is None:
                return converted
            trace, graph = traces.Trace.of(frame.f_code, converted, self.reach), hook.graphs[0]
        if trace and graph.artifact and graph.graph_break is None and not graph.around:
            self._first = trace, graph
        return converted

    def _continued(
        self, trace: traces.Trace, graph: "TracedGraph", frame: Any
    ) -> "tuple[traces.Trace, TracedGraph] | None":
        if (visit := trace.revisit(frame)) is None:
            return None
        fallbacks = self._frame_hook.fallbacks
        go_on = functools.partial(graph.continued, visit, self._passes, fallbacks, self._check)
        with guards.revisiting(visit):
            continued = traces.as_a_backend(go_on)
        trace = attrs.evolve(trace, added=(*trace.added, *visit.guards))
        # A pass may have changed what Dynamo has looked at, such as the list of parameters.
        return (trace, continued) if continued and trace.fits(frame) else None
