"""The backend that `torch.compile(model, backend="fulgurite")` finds by its entry point."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fulgurite import torch_internals as internals
from fulgurite.frontend.fallbacks import Fallbacks, Kind
from fulgurite.frontend.frame_hook import GLOBAL_HOOKS, FrameHook
from fulgurite.frontend.graph import Graph
from fulgurite.ir.errors import Location
from fulgurite.pipelines import parse_pipeline
from fulgurite.torch_internals import dynamo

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
    options = dict(options or {})
    pipeline, check = options.pop("pipeline", "default"), options.pop("check", False)
    if options:
        raise ValueError(
            "the fulgurite backend takes the options 'pipeline' and 'check', "
            f"got the option {next(iter(options))!r}"
        )
    if mode not in _MODES:
        raise ValueError(f"there is no mode {mode!r}; choose from {', '.join(_MODES)}")
    passes = parse_pipeline([pipeline, _MODES[mode]])
    fallbacks = Fallbacks(passes)
    callback = dynamo.running_callback()
    if callback is None:
        return Graph(graph, examples, passes, fallbacks, check=check).__call__
    if fallbacks.are_refused and (caller := dynamo.eager_caller()):
        fallbacks.note(Kind.CALL, "a graph break before the first graph", Location(*caller))
    if not isinstance(callback, dynamo.HookedCallback):
        frame_hook = FrameHook("", None, fallbacks, fullgraph=dynamo.is_fullgraph(callback))
        dynamo.start_over_with_hook(callback, frame_hook, frame_hook.tracing())
    if internals.has_global_module_hooks():
        fallbacks.note(Kind.CALL, GLOBAL_HOOKS, None)
        raise dynamo.SkipFrame(GLOBAL_HOOKS)
    compiled = Graph(graph, examples, passes, fallbacks, check=check)
    if compiled.is_unsound and callback.is_starting_over:
        raise dynamo.SkipFrame(compiled.eager_reason)
    callback.frame_hook.graphs.append(compiled)
    return compiled.__call__
