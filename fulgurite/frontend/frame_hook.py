"""Decides, for each frame that Dynamo meets, whether it is compiled, and keeps what came of it."""

import contextlib
import threading
import traceback
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch

from fulgurite import torch_internals as internals
from fulgurite.capture.locations import innermost
from fulgurite.frontend import decoding, progress
from fulgurite.frontend.fallbacks import Fallbacks, Kind
from fulgurite.frontend.graph import Graph, Restart
from fulgurite.ir.defined import NoNewRule
from fulgurite.ir.errors import Location
from fulgurite.runtime.c.pending import loading_late
from fulgurite.runtime.garbage import collecting_rarely
from fulgurite.runtime.stack import with_deep_stack
from fulgurite.runtime.timing import timed
from fulgurite.torch_internals import dynamo, varying
from fulgurite.torch_internals.guards import NoNewPatch, guarding
from fulgurite.torch_internals.modes import has_no_global_module_hooks

# How often one Program compiles one function, before further kinds of call run in eager.
RECOMPILE_LIMIT = 32
GLOBAL_HOOKS = "a global module hook is registered, which Dynamo does not guard"


class Captured(BaseException):
    """Ends a call once its first graph is compiled. No `except Exception` of the model sees it."""


class _Thread(threading.local):
    only_capturing = False
    # The id of the frame hook whose frame Dynamo is tracing.
    at_work: int | None = None


_any = _Thread()


@torch.compiler.assume_constant_result
def is_at_work(identity: int) -> bool:
    """Whether the frame hook with this id is the one that traces the caller."""
    return _any.at_work == identity


class FrameHook:
    def __init__(
        self, name: str, place: Location | None, fallbacks: Fallbacks, *, fullgraph: bool
    ) -> None:
        self.name, self.place, self.fallbacks, self._fullgraph = name, place, fallbacks, fullgraph
        self.identity = id(self)
        self.graphs: list[Graph] = []
        # Dynamo's message for each graph break, to its place.
        self.graph_breaks: dict[str, str] = {}
        # Why capture had to be left to the first real call.
        self.deferred: str | None = None
        # For each function that was compiled again, Dynamo's account of the guard that failed.
        self.recompiles: list[tuple[CodeType, str]] = []
        self.failed_guards = dynamo.FailedGuards()
        # What Dynamo itself has taken, for tracing and for guards.
        self.dynamo_seconds = 0.0
        # The frames with which a call starts, so that their caller can start over.
        self.entries: set[CodeType] = set()
        self.thread = _Thread()
        self._attempts = Counter[CodeType]()
        self._given_up: dict[tuple[CodeType, bool], tuple[str, Location | None]] = {}

    def __call__(self, code: CodeType, convert: Callable[[], Any]) -> Any:
        name, place = self.name, self.place
        if code not in self.entries:
            name, place = code.co_qualname, Location(code.co_filename, code.co_firstlineno)
        if internals.has_global_module_hooks():
            return self._in_eager(code, GLOBAL_HOOKS, place)
        if _use_of(code) not in self._given_up and self._attempts[code] >= RECOMPILE_LIMIT:
            self._reach_limit(code, name, place)
        if _use_of(code) in self._given_up:
            return self._in_eager(code, *self._given_up[_use_of(code)])
        known = len(self.graphs)
        self.failed_guards.take()
        self.fallbacks.review()
        try:
            converted = self._convert(code, name, convert)
        except dynamo.BackendCompilerFailed:
            raise
        except dynamo.TRACING_ERRORS as error:
            del self.graphs[known:]
            if _is_our_bug(error):
                raise
            return self._after_failure(
                code, name, innermost(dynamo.stack_of(error)) or place, error
            )
        for graph in self.graphs[known:]:
            graph.may_restart, graph.code = code in self.entries, code
            self.fallbacks.detours.watch(code, graph.groups_unlike_eager())
        if any(graph.is_unsound for graph in self.graphs[known:]):
            graph = self.graphs.pop()
            self._given_up[_use_of(code)] = str(graph.eager_reason), graph.place
            return self._in_eager(code, *self._given_up[_use_of(code)])
        return converted

    @contextlib.contextmanager
    def compiling(self, code: CodeType, name: str, seconds_so_far: float = 0.0) -> Iterator[None]:
        """Around Dynamo's work on one frame. It keeps the time, the breaks and the failed guard."""
        self._attempts[code] += 1
        known = len(self.graphs)
        with (
            timed("Dynamo") as phase,
            collecting_rarely(),
            progress.shown(name.rpartition(">.")[2], phase),
            self._tracing(),
            dynamo.collecting_graph_breaks() as breaks,
            loading_late() as kernels,
        ):
            yield
            with timed("kernels") as waiting:
                for kernel in kernels:
                    kernel.load()
        self.dynamo_seconds += (seconds := seconds_so_far + phase.own_seconds)
        for graph in self.graphs[known:][-1:]:
            graph.dynamo_seconds = seconds
            graph.timing.parts += [waiting] if kernels else []
        # Under `torch.compile`, the first compilation may have been for an equal model.
        if (failed := self.failed_guards.take()) and (self._attempts[code] > 1 or not self.entries):
            self.recompiles.append((code, failed))
        endings = (graph.graph_break for graph in self.graphs[known:])
        where, reason = next(filter(None, endings), (f"in {name}", None))
        for message in breaks or filter(None, [reason]):
            self.note_break(message, where)

    def runner_for(self, graph: Graph) -> Callable[..., Any]:
        """What Dynamo's bytecode calls. Dynamo keeps that for good, so it does not keep `graph`."""
        thread, weak = self.thread, weakref.ref(graph)

        def run(*inputs: Any) -> Any:
            if thread.only_capturing:
                raise Captured
            return Graph.__call__(weak(), *inputs)  # pyright: ignore[reportArgumentType]

        return run

    def note_break(self, message: str, where: str) -> None:
        """A place with a line replaces one that only names a function."""
        if self.graph_breaks.get(message, "in ").startswith("in "):
            self.graph_breaks[message] = where

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        # At a graph break an op, a layer or a whole loop may run in eager, and nothing says so.
        refuses = self.fallbacks.are_refused
        with (
            dynamo.refusing_graph_breaks() if refuses else contextlib.nullcontext(),
            guarding(has_no_global_module_hooks, "no global module hook"),
            guarding(NoNewRule(), "no new rule has been defined"),
            guarding(NoNewPatch(), "no member of Tensor has been replaced"),
            varying.expecting(decoding.what_varies),
        ):
            yield

    def _convert(self, code: CodeType, name: str, convert: Callable[[], Any]) -> Any:
        outer, _any.at_work = _any.at_work, self.identity
        try:
            with self.compiling(code, name):
                return with_deep_stack(convert)
        finally:
            _any.at_work = outer

    def _reach_limit(self, code: CodeType, name: str, place: Location | None) -> None:
        reason = f"{name} has been compiled {RECOMPILE_LIMIT} times, which is the limit"
        if self._fullgraph:
            raise RuntimeError(f"{reason}; with fullgraph=True it cannot run in eager")
        self._given_up[_use_of(code)] = reason, place
        if not self.fallbacks.are_refused:
            warnings.warn(
                f"{reason}: calls that need another compilation run in eager", stacklevel=2
            )

    def _after_failure(
        self, code: CodeType, name: str, place: Location | None, error: Exception
    ) -> Any:
        # Dynamo has classes of its own for the model's errors. Eager will raise the real one.
        is_models = dynamo.is_error_of_the_model(error)
        reason = f"Dynamo could not trace {name}: {first_line(error)}"
        if is_models and not self.thread.only_capturing:
            if self.fallbacks.are_refused and code in self.entries:
                raise Restart(reason) from None
            return self._in_eager(code, reason, place)
        if isinstance(error, dynamo.GraphBreak):
            if self.fallbacks.are_refused and not is_models:
                self.fallbacks.note(Kind.CALL, f"a graph break: {dynamo.gist(str(error))}", place)
            raise error  # It was asked to be an error.
        if self.thread.only_capturing or self._fullgraph:
            raise error
        self._given_up[_use_of(code)] = reason, place
        return self._in_eager(code, reason, place)

    def _in_eager(self, code: CodeType, reason: str, place: Location | None) -> Any:
        if self.thread.only_capturing:
            self.deferred = reason
            raise Captured
        self.fallbacks.note(Kind.CALL, reason, place)
        if self.entries:  # Under `torch.compile`, nothing of ours runs when the call ends.
            self.fallbacks.detours.take(reason, None if code in self.entries else code)
        return dynamo.in_eager()


def _use_of(code: CodeType) -> tuple[CodeType, bool]:
    """What cannot be compiled under a transform may well be without."""
    return code, internals.in_transform()


def _is_our_bug(error: Exception) -> bool:
    """Dynamo wraps what our corrections raise as it does its own failures."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").startswith("fulgurite.")


def first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0]
