"""The backend that `torch.compile(model, backend="fulgurite")` finds by its entry point."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch import fx
from xdsl.passes import ModulePass

from fulgurite import torch_internals as internals
from fulgurite.frontend import programs
from fulgurite.frontend.compiling import TracedGraph
from fulgurite.frontend.fallbacks import Fallbacks, Kind
from fulgurite.frontend.frame_hook import GLOBAL_HOOKS, FrameHook
from fulgurite.frontend.graph import Graph
from fulgurite.ir.errors import Location
from fulgurite.pipelines import parse_pipeline
from fulgurite.torch_internals import dynamo
from fulgurite.torch_internals.compiled import (
    earlier_break,
    running_compilation,
    seconds_traced,
    traced_code,
)

# What each mode of `torch.compile` adds to the pipeline. There is nothing to tune.
_MODES = {
    "default": (),
    "lite": (),
    "max-autotune-no-cudagraphs": (),
    "max-autotune": ("cuda-graphs",),
    "reduce-overhead": ("cuda-graphs",),
}


def compile_graph(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str = "default",
) -> Callable[..., Any]:
    """`options` may hold `pipeline` and `check`, as for `Program.run_passes`."""
    passes, check = _parse(options, mode)
    fallbacks = Fallbacks(passes)
    callback = dynamo.running_callback()
    if callback is None:
        return TracedGraph(graph, examples, passes, fallbacks, check=check).__call__
    if (caller := dynamo.eager_caller()) and fallbacks.are_refused:
        fallbacks.note(Kind.CALL, "a graph break before the first graph", Location(*caller))
    if not isinstance(callback, dynamo.HookedCallback):
        _start_over(callback, fallbacks)
    frame_hook = callback.frame_hook
    fallbacks = frame_hook.fallbacks
    if caller and not frame_hook.graphs and (reason := earlier_break(*caller)):
        frame_hook.note_break(reason, str(Location(*caller)))
    if internals.has_global_module_hooks():
        fallbacks.note(Kind.CALL, GLOBAL_HOOKS, None)
        raise dynamo.SkipFrame(GLOBAL_HOOKS)
    compiled = TracedGraph(graph, examples, passes, fallbacks, check=check)
    if compiled.is_unsound and callback.is_starting_over:
        raise dynamo.SkipFrame(compiled.eager_reason)
    frame_hook.graphs.append(compiled)
    return functools.partial(_run, frame_hook, compiled)


def _parse(
    options: Mapping[str, Any] | None = None, mode: str = "default"
) -> tuple[Sequence[ModulePass], bool]:
    options = dict(options or {})
    pipeline, check = options.pop("pipeline", "default"), options.pop("check", False)
    if options:
        raise ValueError(
            "the fulgurite backend takes the options 'pipeline' and 'check', "
            f"got the option {next(iter(options))!r}"
        )
    if mode not in _MODES:
        raise ValueError(f"there is no mode {mode!r}; choose from {', '.join(_MODES)}")
    return parse_pipeline([pipeline, _MODES[mode]]), check


def _run(frame_hook: FrameHook, graph: Graph, *inputs: Any) -> Sequence[Any]:
    """Dynamo may give the graph to an equal model later, whose report then needs `frame_hook`."""
    return graph(*inputs)


def _frame_hook(
    callback: Any, fallbacks: Fallbacks | None = None
) -> tuple[FrameHook, dynamo.FailedGuards]:
    made = running_compilation(callback)
    fallbacks = fallbacks or Fallbacks(_parse(**made.options)[0])
    frame_hook = FrameHook("", None, fallbacks, fullgraph=dynamo.is_fullgraph(callback))
    for equal in programs.hooks_for(made)[:1]:
        frame_hook.failed_guards = equal.failed_guards
    programs.remember(frame_hook, made)
    return frame_hook, frame_hook.failed_guards


def _start_over(callback: Any, fallbacks: Fallbacks) -> NoReturn:
    """For a stance, or a backend that calls ours. It takes over what Dynamo has found so far."""
    (frame_hook, failed_guards), code = _frame_hook(callback, fallbacks), traced_code()
    meanwhile = frame_hook.compiling(code, code.co_qualname, seconds_traced())
    dynamo.start_over_with_hook(callback, frame_hook, failed_guards, meanwhile)


dynamo.hook_from_the_start(compile_graph, _frame_hook)
