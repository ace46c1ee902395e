"""The bytecode and the guards of a frame that is one graph."""

import builtins
import importlib
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, ModuleType
from typing import Any
from unittest.mock import patch

import attrs
import torch
from torch._C._dynamo.guards import GlobalStateGuard
from torch._dynamo import convert_frame, eval_frame, pgo
from torch._dynamo import guards as dynamo_guards
from torch._dynamo.output_graph import OutputGraphGuardsState
from torch._dynamo.types import GuardedCode, wrap_guarded_code
from torch._dynamo.utils import orig_code_map
from torch._guards import Source

from fulgurite.torch_internals import dynamo, guards
from fulgurite.torch_internals.faithful.identity import guarding_distinctness
from fulgurite.torch_internals.fingerprints import LITERALS, Fingerprints, NotStorable
from fulgurite.torch_internals.frames.checks import Check, Values, answers, checks_of
from fulgurite.torch_internals.frames.watching import Query, Watched
from fulgurite.torch_internals.sparing import sparing_dynamo
from fulgurite.torch_internals.traces import Reach

_GRAPH = "__compiled_fn"
_LEAST_ADDRESS = 1 << 16
_serial = itertools.count()


class Changed(Exception):
    """A stored frame does not fit this process or this call."""


def history_of(frame: Any) -> dict[str, Any]:
    """The sizes that Dynamo has seen, by which it chooses the symbols of its next trace."""
    takes_closure = "closure" in inspect.signature(pgo.CodeId.make).parameters
    key = pgo.CodeId.make(frame.f_code, *[frame.closure] * takes_closure)
    return pgo.get_code_state()[key].automatic_dynamic


@attrs.frozen
class StoredFrame:
    code: CodeType
    # The globals that Dynamo has made up: each is a module, or with True that module's `__dict__`.
    made_up: dict[str, tuple[str, bool]]
    # All that the traced code looks up.
    names: frozenset[str]
    checks: Sequence[Check]
    # The sources of the dicts whose order matters.
    ordered: Sequence[Any]
    queries: Sequence[Query]
    reach: Reach
    history: dict[str, Any]
    expected: list[str] = attrs.Factory(list)

    @staticmethod
    def of(frame: Any, converted: Any, watched: Watched, reach: Reach) -> "StoredFrame":
        """Call before the frame runs. Raises `NotStorable`."""
        code = converted.guarded_code.code
        if watched.obstacle:
            raise NotStorable(watched.obstacle)
        checks = checks_of(watched, Values(frame.f_locals, frame.f_globals))
        constants = list(_leaves((code, *(x.options.get("key") for x in checks))))
        if not all(map(_is_plain, constants)):
            raise NotStorable("its bytecode or a guard holds an object")
        stored = StoredFrame(
            *(code, {}, frozenset(name for x in watched.codes for name in _names_in(x))),
            *(checks, watched.ordered, watched.queries, reach),
            dict(history_of(frame)),
        )
        values, prints = Values(frame.f_locals, frame.f_globals), Fingerprints(stored.names)
        stored.expected.extend(stored._answers(values, prints))
        watched.require_covered(prints)
        # Addresses do no harm while they stay inside of the trace, as those of `deepcopy` do.
        is_large = (type(x) is int and abs(x) >= _LEAST_ADDRESS for x in constants)
        if any(map(prints.has_described, (id, hash))) and any(is_large):
            raise NotStorable("it keeps a result of id() or hash()")
        used = {*code.co_names, *(getattr(x, "global_name", "") for x in values.read)}
        for name in used & watched.made_up:
            if not name.startswith(_GRAPH):
                stored.made_up[name] = _origin(name, frame.f_globals[name])
        return stored

    def _answers(self, values: Values, prints: Fingerprints) -> Iterator[str]:
        """First about the guards' objects, and then about the queries, which may have effects."""
        more = [Check(x, "DICT_KEYS_MATCH", {}) for x in self.ordered]
        functions = (x for x, _, _ in self.queries if isinstance(x, Source))
        reached = (*self.reach.inputs, *self.reach.modules, *functions)
        more += [Check(x, "TYPE_MATCH", {}) for x in reached]
        try:
            yield from answers([*self.checks, *more], values, prints)
            yield prints.builtins()
            for function, args, kwargs in self.queries:
                function = values.of(function) if isinstance(function, Source) else function
                yield prints.constant((args, kwargs, function(*args, **kwargs)))
        except Exception as error:  # The model's objects may have changed in any way.
            reason = error if isinstance(error, NotStorable) else f"a guard raises {error!r}"
            raise NotStorable(str(reason)) from error

    def checked(self, frame: Any, hooks: Any) -> tuple[Values, Any]:
        """The frame's objects, and Dynamo's guards on them.

        Raises `Changed` unless all is as when it was traced, so far as the trace has looked.
        """
        count = len(self.expected) - len(self.queries)
        try:
            found = {name: _imported(*origin) for name, origin in self.made_up.items()}
            values = Values(frame.f_locals, frame.f_globals | found)
            given = self._answers(values, Fingerprints(self.names))
            for index in range(count):
                if next(given) != self.expected[index]:
                    name = self.checks[index].source.name if index < len(self.checks) else "a value"
                    raise Changed(f"{name} has changed, or something on the way to it")
            built = self._guards_for(frame, hooks, values)
            for (function, _, _), expected in zip(self.queries, self.expected[count:], strict=True):
                if next(given) != expected:
                    raise Changed(f"{getattr(function, 'name', function)} gives another result")
        except (ImportError, NotStorable) as error:
            raise Changed(str(error)) from error
        return values, built

    def _guards_for(self, frame: Any, hooks: Any, values: Values) -> Any:
        extents = {x.source: x.options for x in self.checks if x.kind == "TENSOR_MATCH"}
        state: Any = OutputGraphGuardsState(
            local_scope=frame.f_locals,
            global_scope=values.scope["G"],
            torch_function_mode_stack=[],
            guard_on_key_order=set(self.ordered),
            input_source_to_sizes_strides=extents,  # pyright: ignore
            dual_level=-1,
            functorch_layers=[],
            current_device=None,
            global_state_guard=GlobalStateGuard(),
            _guards=[check.guard() for check in self.checks],  # pyright: ignore
            _aotautograd_guards=[],
            skip_guards_check=True,
        )
        if hasattr(state, "fx_annotation"):
            state.fx_annotation = torch.fx.traceback._get_current_annotation()  # pyright: ignore
        entries: Any = eval_frame._debug_get_cache_entry_list(frame.f_code)
        manager, builder = dynamo_guards.CheckFunctionManager, dynamo_guards.GuardBuilder
        if "cache_entries" not in inspect.signature(manager).parameters:
            entries = next(iter(entries), None)
        with (
            dynamo.our_config(),
            sparing_dynamo(),
            guarding_distinctness(),
            # Reading the objects anew, and describing each guard for the logs, would take longer.
            patch.object(builder, "get", lambda _, x, *a, **k: values.of(_source_of(x))),
            patch.object(builder, "_set_guard_export_info", lambda *a, **k: None),
            patch.object(torch._logging, "trace_structured", lambda *a, **k: None),
        ):
            built = manager(frame.f_code, state, entries, hooks.guard_fail_fn).guard_manager
        if not built.check(frame.f_locals):
            raise Changed(str(built.check_verbose(frame.f_locals).verbose_code_parts))
        return built

    def revisit(self, frame: Any, values: Values) -> guards.Revisit:
        inputs, modules = self.reach.inputs, [(values.of(x), x) for x in self.reach.modules]
        return guards.Revisit(
            frame.f_locals, values.scope, inputs, [*map(values.of, inputs)], modules
        )

    def calling(self, graph: Callable[..., Any], frame: Any, values: Values, built: Any) -> Any:
        """What Dynamo would give for the frame, if its backend returned `graph`."""
        own, suffix = frame.f_code, f"_stored_{next(_serial)}"
        added = {
            x: torch._dynamo.disable(graph) for x in self.code.co_names if x.startswith(_GRAPH)
        }
        added |= {x: values.scope["G"][x] for x in self.made_up if x in self.code.co_names}
        names = tuple(x + suffix if x in added else x for x in self.code.co_names)
        code = self.code.replace(co_name=own.co_name, co_names=names)
        for name, x in added.items():
            frame.f_globals[name + suffix] = x
            weakref.finalize(code, frame.f_globals.pop, name + suffix, None)
        orig_code_map[code] = own
        convert_frame.output_codes.add(code)
        history_of(frame).update(self.history)
        # As for any recompile, the frame hook hears why the earlier entries do not fit.
        for x in eval_frame._debug_get_cache_entry_list(own):
            reason = x.guard_manager, x.code, frame.f_locals, x.compile_id, x.backend
            dynamo_guards.get_guard_fail_reason(*reason)  # pyright: ignore
        return wrap_guarded_code(GuardedCode(code, built, convert_frame.get_compile_id({})))


def _source_of(x: Any) -> Any:
    return getattr(x, "originating_source", x)


def _names_in(code: CodeType) -> list[str]:
    """With those that it may give to `getattr`."""
    return [*code.co_names, *(x for x in code.co_consts if type(x) is str and x.isidentifier())]


def _leaves(x: Any) -> Iterator[Any]:
    if type(x) is CodeType:
        yield from _leaves(x.co_consts)
    elif type(x) is slice:
        yield from _leaves((x.start, x.stop, x.step))
    elif type(x) in (tuple, frozenset):
        yield from itertools.chain.from_iterable(map(_leaves, x))
    else:
        yield x


def _is_plain(x: Any) -> bool:
    """Whether a copy of it in another process means the same."""
    return type(x) in LITERALS or vars(builtins).get(getattr(x, "__name__", "")) is x


def _origin(name: str, x: Any) -> tuple[str, bool]:
    is_module = isinstance(x, ModuleType)
    home = (vars(x) if is_module else x if type(x) is dict else {}).get("__name__")
    if home not in sys.modules or _imported(home, not is_module) is not x:
        raise NotStorable(f"Dynamo has made up the global {name}")
    return home, not is_module


def _imported(name: str, as_dict: bool) -> Any:
    module = sys.modules.get(name) or importlib.import_module(name)
    return vars(module) if as_dict else module
