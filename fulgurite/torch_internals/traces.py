"""Gives a frame the bytecode and the guards that Dynamo has made for an equal one."""

import copy
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import attrs
import torch
from torch import fx
from torch._dynamo import convert_frame, eval_frame, pgo
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.guards import GuardManagerWrapper, _get_closure_vars
from torch._dynamo.types import GuardedCode, wrap_guarded_code
from torch._dynamo.utils import orig_code_map
from torch._guards import TracingContext

from fulgurite.torch_internals import guards, sources
from fulgurite.torch_internals.faithful.patching import add_guard

_GRAPH = "__compiled_fn"
_serial = itertools.count()


@attrs.frozen
class Reach:
    """Dynamo's sources for the inputs of a graph, and for the modules that its frame has used."""

    inputs: Sequence[Any]
    # The positions of the numbers that the graph takes as tensors.
    boxed: Sequence[int]
    modules: Sequence[Any]

    @staticmethod
    def of(graph: fx.GraphModule) -> "Reach":
        """Call in a backend."""
        nodes = enumerate(graph.graph.find_nodes(op="placeholder"))
        boxed = [index for index, node in nodes if node.meta["grapharg"].pass_arg_as_tensor]
        return Reach(sources.of_inputs(graph), boxed, [x for _, x in sources.used_modules()])


def is_one_graph(converted: Any) -> bool:
    guarded = converted.guarded_code
    return bool(guarded) and not any(x.startswith("__resume_at") for x in guarded.code.co_names)


@attrs.frozen(eq=False)
class Trace:
    """What Dynamo has made of a frame that is one graph, with the guards that were added since."""

    code: CodeType
    guarded: GuardedCode
    reach: Reach
    # The sizes that Dynamo has seen, by which it chooses the symbols of the next trace.
    history: dict[Any, Any]
    added: Sequence[guards.FrameGuard] = ()

    @staticmethod
    def of(code: CodeType, converted: Any, reach: Reach) -> "Trace | None":
        if not is_one_graph(converted):
            return None
        history = {key: x for key, x in pgo.get_code_state().items() if key.name == code.co_name}
        return Trace(code, converted.guarded_code, reach, copy.deepcopy(history))

    def fits(self, frame: Any) -> bool:
        variables = frame.f_locals
        is_equal = frame.f_code.co_code == self.code.co_code and TracingContext.try_get() is None
        return is_equal and all(holds(variables) for holds, _ in self._guards())

    def _guards(self) -> list[guards.FrameGuard]:
        code, manager = self.code, self.guarded.guard_manager
        check: Any = manager.root.check  # pyright: ignore

        def is_cached(_: object) -> bool:
            """Dynamo drops an entry once an object has died that its guards know by the id."""
            entries = eval_frame._debug_get_cache_entry_list(code)
            return bool(entries) and any(entry.guard_manager is manager for entry in entries)

        return [(is_cached, "what it was traced for exists"), (check, "its guards"), *self.added]

    def revisit(self, frame: Any) -> "guards.Revisit | None":
        """None if an input is something that only the bytecode makes, such as a random number."""
        scope = _get_closure_vars() | {"G": frame.f_globals}
        visit = guards.Revisit(frame.f_locals, scope, self.reach.inputs)
        try:
            visit.examples += map(visit.value_of, (x.name for x in self.reach.inputs))
            visit.modules += ((visit.value_of(x.name), x) for x in self.reach.modules)
        except (NameError, SyntaxError):
            return None
        for index in self.reach.boxed:
            visit.examples[index] = torch._as_tensor_fullprec(visit.examples[index])  # pyright: ignore
        return visit

    def calling(self, graph: Callable[..., Any], frame: Any, hooks: Any) -> Any:
        """What Dynamo would give for the frame, if its backend returned `graph`."""
        old, name, own = self.guarded.code, f"{_GRAPH}_again_{next(_serial)}", frame.f_code
        names = tuple(name if x.startswith(_GRAPH) else x for x in old.co_names)
        code = old.replace(co_name=own.co_name, co_names=names)
        frame.f_globals[name] = torch._dynamo.disable(graph)
        weakref.finalize(code, frame.f_globals.pop, name, None)
        orig_code_map[code] = own
        convert_frame.input_codes.add(own)
        convert_frame.output_codes.add(code)
        for key, seen in self.history.items():
            pgo.get_code_state()[dataclasses.replace(key, name=own.co_name)] = copy.deepcopy(seen)
        manager = _Borrowed(self.guarded, self._guards())
        manager.guard_fail_fn = hooks.guard_fail_fn
        return wrap_guarded_code(GuardedCode(code, manager, self.guarded.compile_id))  # pyright: ignore


class _Borrowed(GuardManagerWrapper):
    """A cache entry owns its guards, so this one asks those of another."""

    def __init__(self, lender: GuardedCode, checks: Sequence[guards.FrameGuard]) -> None:
        super().__init__()
        # Its bytecode keeps alive the globals that the borrower's reads too.
        self._lender: Any = lender
        for name in ("closure_vars", "global_scope", "no_tensor_aliasing_sources"):
            setattr(self, name, getattr(lender.guard_manager, name))
        for holds, text in checks:
            add_guard(self.root, holds, text)
        self.diff_guard_root = self.root

    def populate_diff_guard_manager(self) -> None:
        """It has no part that could be skipped."""

    def check_verbose(self, x: Any) -> Any:
        found = self._lender.guard_manager.check_verbose(x)
        return super().check_verbose(x) if found.result else found


def as_a_backend(compile: Callable[[], Any]) -> Any:
    """Call it as Dynamo would: the generators keep their states, and an error is wrapped."""

    @functools.wraps(compile)
    def guarded() -> Any:
        try:
            return compile()
        except Exception as error:
            raise BackendCompilerFailed(compile, error, None) from error

    return convert_frame.preserve_global_state(guarded)()
