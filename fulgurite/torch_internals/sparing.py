"""Spares Dynamo the work that changes nothing in what it traces or guards."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import _guards
from torch._C._dynamo.guards import DictGuardManager
from torch._dynamo import (
    config,
    convert_frame,
    eval_frame,
    graph_region_tracker,
    guards,
    output_graph,
    symbolic_convert,
)
from torch._dynamo.backends import registry
from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
from torch._dynamo.variables.higher_order_ops import LocalMapWrappedHigherOrderVariable
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fulgurite.torch_internals.deferring import FilesOfTorch
from fulgurite.torch_internals.faithful.patching import Correction, around

# Switches that it reads for each instruction, node or guard, and that no trace sets. A lookup
# takes microseconds.
_SWITCHES = """verbose issue_3_13_0_warning dynamo_profiler log_compilation_metrics
    skip_tensor_guards_with_matching_dict_tags max_saved_pointers_for_recursive_dict_tags_check
    skip_nnmodule_hook_guards _unsafe_skip_fsdp_module_guards use_graph_deduplication
    track_nodes_for_deduplication"""
# A Program is made outside of Dynamo's lock, and two patches that overlap would stay for good.
_WRAPPING = threading.RLock()


@contextlib.contextmanager
def sparing_dynamo() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for saving in (*_in_tracing(), *_in_guards()):
            stack.enter_context(saving)
        at_hand: Any = vars(config)
        for name in _SWITCHES.split():
            if name not in at_hand and hasattr(config, name):
                at_hand[name] = getattr(config, name)
                stack.callback(at_hand.pop, name, None)
        yield


@contextlib.contextmanager
def without_minifier(backend: Any) -> Iterator[None]:
    """Dynamo wraps a backend in its minifier, which imports AOTAutograd and much of Inductor."""

    def wrap(in_minifier: Any, given: Any) -> Any:
        return given if given is backend and not config.repro_after else in_minifier(given)

    with _WRAPPING, around(eval_frame, "get_compiler_fn", wrap):
        yield


def _in_tracing() -> Iterator[Correction]:
    # For a line of a log that may be off, it tokenizes each file that it traces into.
    yield patch.object(symbolic_convert, "get_funcname", lambda *_: None)
    # It imports all of context parallelism, and only then looks at its switch.
    kind = LocalMapWrappedHigherOrderVariable
    yield around(kind, "should_wrap_in_hop", lambda asks, value: kind._enabled and asks(value))
    if hasattr(convert_frame, "_is_registered_backend"):
        yield around(convert_frame, "_is_registered_backend", _is_registered)
    # It imports Inductor's cache for a search that is off.
    if not (config.use_graph_deduplication or config.track_nodes_for_deduplication):
        yield patch.object(graph_region_tracker, "InputPickler", lambda: None)
    # To leave some of PyTorch's files out of a node's stack, it imports AOTAutograd. We drop all.
    left_out = {"<string>", *guards.uninteresting_files()}
    yield patch.object(output_graph, "uninteresting_files", lambda: left_out)
    yield patch.object(symbolic_shapes, "uninteresting_files", FilesOfTorch)
    # So it does to list the side effects, which only a hook or a policy against them asks for.
    name = "get_replayed_side_effect_source_refs"
    is_asked = convert_frame._bytecode_hooks or config.side_effect_replay_policy in (
        "warn",
        "error",
    )
    if hasattr(OutputGraph, name) and not is_asked:
        yield patch.object(OutputGraph, name, lambda *_, **__: [])
    # For `torch.export`, it makes a source for each weight below each module that it meets.
    yield patch.object(OutputGraph, "add_fqn_info_for_inlined_modules", lambda *_: None)
    yield around(OutputGraph, "compile_and_call_fx_graph", _end_graph)
    yield around(SubgraphTracer, "create_node", _create_node)
    yield around(ShapeEnv, "_create_symbolic_sizes_strides_storage_offset", _extents)


def _is_registered(asks: Any, backend: Any) -> bool:
    """It imports every backend, none of which can be a function that is in use already."""
    is_possible = hasattr(backend, "compiler_name") or backend in registry._COMPILER_FNS.values()
    return is_possible and asks(backend)


def _end_graph(end: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    """It prints and compiles the graph's Python for a module that it throws away."""

    def recompile(write: Any, module: Any) -> Any:
        is_kept = module.graph is not output.graph or isinstance(module, _LazyGraphModule)
        return write(module) if is_kept or not config.use_lazy_graph_module else None

    with around(torch.fx.GraphModule, "recompile", recompile):
        return end(output, *args, **kwargs)


def _create_node(create: Any, *args: Any, **kwargs: Any) -> Any:
    """For each input, it formats the stack at the first read of that."""
    if (node := create(*args, **kwargs)).op == "placeholder":
        node.stack_trace = ""
    return node


def _extents(make: Any, env: Any, shape: Any, strides: Any, offset: Any, *a: Any, **k: Any) -> Any:
    """It takes each static size through sympy and back."""
    context = k.get("symbolic_context")
    is_static = (
        context is not None
        and all(x is DimDynamic.STATIC for x in context.dynamic_sizes)
        and all(x in (DimDynamic.STATIC, DimDynamic.INFER_STRIDE) for x in context.dynamic_strides)
        and all(type(x) is int for x in (*shape, *strides, offset))
    )
    if is_static:
        return tuple(shape), tuple(strides), offset
    return make(env, shape, strides, offset, *a, **k)


def _in_guards() -> Iterator[Correction]:
    # For a statistic, it flushes the processor's caches and times the guards.
    yield patch.object(guards, "profile_guard_manager", lambda *_: 0.0)
    # For the text of each guard, it formats the same few lines of the model anew.
    yield around(guards, "format_frame", functools.partial(_line_of, {}))
    # For a debugger, it lists those texts.
    wrapper = guards.GuardManagerWrapper
    yield patch.object(wrapper, "populate_code_parts_for_debugging", lambda _: None)
    # It compiles each step on the way to each object, such as `tmp._modules`.
    yield patch.object(_guards, "eval", _evaluate, create=True)
    yield around(guards.GuardBuilder, "getattr_on_nn_module", _attribute_of_module)


def _line_of(known: dict[Any, str], write: Any, frame: Any, **options: Any) -> str:
    if (key := (frame.filename, frame.lineno, frame.name, *options.items())) not in known:
        known[key] = write(frame, **options)
    return known[key]


@functools.lru_cache(maxsize=1 << 12)
def compiled(expression: str) -> Any:
    return compile(expression, "<source>", "eval")


def _evaluate(expression: str, *scopes: Any) -> Any:
    return eval(compiled(expression), *scopes)


def _attribute_of_module(general: Any, builder: Any, *args: Any) -> Any:
    """It lists all members of a module's classes, also for an attribute of the module itself."""
    source, parent, module, value, parents_name, name, kind = args
    if source.member in vars(module):
        members = parent.get_generic_dict_manager(
            source=f"{parents_name}.__dict__",
            example_value=vars(module),
            guard_manager_enum=guards.GuardManagerType.GUARD_MANAGER,
        )
        if not isinstance(members, DictGuardManager):
            return members.dict_getitem_manager(source.member, name, value, kind)
    return general(builder, *args)
