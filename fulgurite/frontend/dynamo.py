"""Runs a callable under Dynamo, apart from every other Program."""

import copy
import functools
import importlib
import inspect
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import attrs
import torch
from torch import fx, nn
from torch.compiler import is_dynamo_compiling

from fulgurite import torch_internals as internals
from fulgurite.frontend import eager, pipeline
from fulgurite.frontend.binding import CALL
from fulgurite.frontend.calls import Call
from fulgurite.frontend.fallbacks import Fallbacks, Kind
from fulgurite.frontend.frame_hook import Captured, FrameHook, first_line, is_at_work
from fulgurite.frontend.graph import Restart
from fulgurite.frontend.reuse import Reuse
from fulgurite.frontend.warm.frames import WarmFrames
from fulgurite.ir.errors import Location
from fulgurite.runtime.garbage import importing
from fulgurite.torch_internals import dynamo, traces
from fulgurite.torch_internals.exporting import is_exporting, is_recording

_serial = itertools.count()


@attrs.frozen
class CompileOptions:
    passes: Sequence[Any]
    dynamic: bool | None
    fullgraph: bool
    example: tuple[Sequence[Any], Mapping[str, Any]] | None
    check: bool = False
    fallback: bool = True
    # Whether sizes that are equal in the first call share a symbol.
    duck_sizing: bool = True


class Frontend:
    def __init__(
        self, function: Callable[..., Any], options: CompileOptions, earlier: Self | None = None
    ) -> None:
        """`earlier` is for the same function, and has the first of the passes."""
        self.function, self.options = function, options
        self.fallbacks = Fallbacks(options.passes, allowed=options.fallback)
        self._changes_export = pipeline.changes_export(options.passes)
        name = getattr(function, "__qualname__", type(function).__name__)
        self.frame_hook = FrameHook(
            name, _definition(function), self.fallbacks, fullgraph=options.fullgraph
        )
        before = earlier and earlier._reuse
        self._reuse = Reuse(self.frame_hook, options.passes, before, check=options.check)
        others = attrs.evolve(options, passes=(), example=None)
        self._warm = WarmFrames(self.frame_hook, options.passes, others)
        if options.passes != () and not self._warm.may_restore():
            with importing():  # Not in the first step.
                importlib.import_module("fulgurite.frontend.compiling")
        # Dynamo keeps a backend and what it returns for good, so neither may keep a Program.
        backend = weakref.WeakMethod(self._backend)
        self._weak_backend = lambda graph, examples: backend()(graph, examples)  # pyright: ignore[reportOptionalCall]
        untraced = functools.partial(_note_untraced, self.fallbacks, self.frame_hook.place)

        def entry(*args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling():
                untraced()
            return function(*args, **kwargs)

        def open_entry(callee: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling():
                untraced()
            return callee(*args, **kwargs)

        self._entry, self._open_entry = self._hooked(entry), self._hooked(open_entry)
        # A replica's frontend is a copy, which has to keep the backend alive.
        self._original: Frontend | None = None
        # The call that gave the first graph, for saving.
        self.first_call: Call | None = None
        if options.example is not None:
            self._capture(*options.example)

    def _hooked(self, entry: Callable[..., Any]) -> Callable[..., Any]:
        # Dynamo keeps its cache and its history of shapes by code object and name.
        entry.__code__ = entry.__code__.replace(co_name=f"program_{next(_serial)}")
        self.frame_hook.entries.add(entry.__code__)
        return dynamo.compile_with_hook(
            entry,
            self._weak_backend,
            self.frame_hook,
            self.frame_hook.failed_guards,
            dynamic=self.options.dynamic,
            fullgraph=self.options.fullgraph,
            duck_sizing=self.options.duck_sizing,
            reuse=functools.partial(_convert, self._reuse, self._warm),
        )

    def for_replica(self, replica: Callable[..., Any]) -> Self:
        """A frontend that calls a copy of the model through the same compiled code."""
        frontend = copy.copy(self)
        frontend.function, frontend._entry = replica, functools.partial(self._open_entry, replica)
        frontend._original = self
        return frontend

    def is_inlined(self) -> bool:
        """Whether the caller is being traced, and that trace may take in the model as it is."""
        if self._changes_export and is_exporting():
            return False
        if not self.fallbacks.are_refused:
            return torch.compiler.is_compiling()
        return is_dynamo_compiling() and is_at_work(self.frame_hook.identity)

    def is_hidden_from_trace(self) -> bool:
        """The opposite, for code that another's Dynamo runs instead of tracing it."""
        is_refused = self.fallbacks.are_refused
        return is_refused and dynamo.is_tracing() and not is_at_work(self.frame_hook.identity)

    def steers_export(self) -> bool:
        """Whether `torch.export` is recording, and must not trace the model as it is."""
        return (self._changes_export or self.fallbacks.are_refused) and is_recording()

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not is_dynamo_compiling():
            return self._enter(self._entry, self.function, args, kwargs)
        if self.is_inlined():
            return self.function(*args, **kwargs)
        return apart(self.call, args, kwargs)

    def call_forward(self, forward: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call a module's `forward`, which unlike the module runs no hooks."""
        if self.is_inlined():
            return forward(*args, **kwargs)
        if is_dynamo_compiling():
            return apart(self.call_forward, forward, args, kwargs)
        return self._enter(functools.partial(self._open_entry, forward), forward, args, kwargs)

    def note_eager_call(self, reason: str) -> None:
        self.fallbacks.note(Kind.CALL, reason, self.frame_hook.place)

    def _enter(
        self, compiled: Any, plain: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if is_recording():
            if not self.steers_export():
                return plain(*args, **kwargs)
            from fulgurite.frontend import to_export

            return to_export.record_call(self.function, plain, self.options.passes, args, kwargs)
        if dynamo.is_backend_overridden():
            if self.frame_hook.thread.only_capturing:
                return None
            self.note_eager_call("torch.compiler.set_stance forces eager or another backend")
        if not self.frame_hook.graphs:
            self.first_call = Call.of(args, kwargs)
        outer = CALL.model, CALL.is_ahead
        CALL.model, CALL.is_ahead = self.function, self.frame_hook.thread.only_capturing
        try:
            result = dynamo.call_without_delay(compiled, args, kwargs)
            self.fallbacks.detours.confirm()
            return result
        except dynamo.BackendCompilerFailed as failure:
            # The error of a pass or of the verifier says more than Dynamo's wrapper around it.
            raise failure.inner_exception from failure.inner_exception.__cause__
        except Restart as failure:
            reason, unconfirmed = str(failure), failure.unconfirmed
        finally:
            CALL.model, CALL.is_ahead = outer
        # Only the model's own code can catch the error, or show where it is.
        if not self.fallbacks.are_refused:
            self.note_eager_call(reason)
            self.fallbacks.detours.take(reason)
            with eager.confirming(unconfirmed):
                result = plain(*args, **kwargs)
            self.fallbacks.detours.confirm()
            return result
        plain(*args, **kwargs)
        return self.note_eager_call(f"{reason}, and the model went on")

    def _capture(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Compile for these inputs, but run nothing."""
        self.frame_hook.thread.only_capturing = True
        try:
            # Past a graph break, Dynamo would have to run the code before it.
            with torch.set_grad_enabled(torch.is_grad_enabled()), dynamo.refusing_graph_breaks():
                self.call(args, kwargs)
        except Captured:
            pass
        except dynamo.GraphBreak as error:
            if self.options.fullgraph:
                raise
            self.frame_hook.deferred = f"a graph break: {first_line(error)}"
        finally:
            self.frame_hook.thread.only_capturing = False

    def _backend(self, graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        from fulgurite.frontend.compiling import TracedGraph  # A warm start needs none of it.

        options = self.options
        compiled = TracedGraph(
            graph, examples, options.passes, self.fallbacks, check=options.check, is_lowered=True
        )
        self.frame_hook.graphs.append(compiled)
        self._reuse.reach = self._warm.reach = traces.Reach.of(graph)
        return self.frame_hook.runner_for(compiled)


def _convert(reuse: Reuse, warm: WarmFrames, frame: Any, hooks: Any, trace: Any) -> Any:
    """Dynamo traces only what neither an earlier Program nor an earlier process has."""
    return reuse(frame, hooks, functools.partial(warm, frame, hooks, trace))


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


apart: Any = torch.compiler.disable(
    _call, reason="this Program has to run its own passes, so no other graph can include it"
)


@torch.compiler.disable
def _note_untraced(fallbacks: Fallbacks, place: Location | None) -> None:
    """Dynamo declines some calls without asking the frame hook."""
    if torch.compiler.is_exporting():
        fallbacks.note(Kind.CALL, "torch.export traces the model itself", place)
    elif internals.dispatch_modes_active():
        reason = "Dynamo traces nothing under a TorchDispatchMode"
        fallbacks.note(Kind.CALL, reason, place)
        fallbacks.detours.take(reason)
    elif fallbacks.are_refused:
        fallbacks.note(Kind.CALL, "Dynamo is switched off, or another tracer is at work", place)


def _definition(function: Any) -> Location | None:
    if isinstance(function, nn.Module):
        function = inspect.getattr_static(type(function), "forward")
    code = getattr(function, "__code__", None)
    return None if code is None else Location(code.co_filename, code.co_firstlineno)
