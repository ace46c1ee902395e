"""The private parts of Dynamo through which a Program supervises it."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.exc import BackendCompilerFailed, TorchRuntimeError
from torch._dynamo.exc import Unsupported as GraphBreak
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.utils import counters, run_node
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.misc import LoggingLoggerVariable
from torch._guards import TracingContext

from fulgurite.torch_internals.distributed import keep_graphs_whole_under_ddp
from fulgurite.torch_internals.indexing import with_positions_selected

__all__ = ["BackendCompilerFailed", "GraphBreak", "TorchRuntimeError"]

_GUARD_SETTINGS = {
    # Otherwise a hook added after the first call would be ignored,
    "skip_nnmodule_hook_guards": False,
    # and so would a parameter that is unfrozen, or given other data.
    "skip_tensor_guards_with_matching_dict_tags": False,
}
_SETTINGS = {
    **_GUARD_SETTINGS,
    # Dynamo counts all Programs of one model class together. Each Program counts for itself.
    "recompile_limit": 1 << 30,
    "accumulated_recompile_limit": 1 << 30,
}

# Called for each frame that has no compiled code yet, with a function that compiles it.
# Returns what that gave, or `in_eager()`.
Supervisor = Callable[[CodeType, Callable[[], Any]], Any]


def compile_supervised(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    supervisor: Supervisor,
    on_failed_guard: Callable[[str], object],
    *,
    dynamic: bool | None,
    fullgraph: bool,
) -> Callable[..., Any]:
    """Like `torch.compile`. A call that finds its compiled code pays nothing for the supervisor."""

    def report(failure: Any) -> None:
        if "BACKEND_MATCH" not in failure.reason:  # That entry is another Program's.
            on_failed_guard(failure.reason)

    context: Any = torch._dynamo.optimize(
        backend, nopython=fullgraph, dynamic=dynamic, guard_fail_fn=report
    )
    if not hasattr(context, "callback"):  # TORCHDYNAMO_DISABLE=1
        return function
    keep_graphs_whole_under_ddp(backend)
    convert_frame = context.callback._torchdynamo_orig_backend

    # A module's int that changes, such as a position, becomes a symbol. Not so all of them at once.
    ints_may_change = {"allow_unspec_int_on_nn_module": True} if dynamic is None else {}

    # Runs under Dynamo's lock, so no other thread sees the settings.
    def supervised(frame: Any, *args: Any, **kwargs: Any) -> Any:
        with (
            torch._dynamo.config.patch(_SETTINGS | ints_may_change),
            patch.object(torch.SymInt, "__round__", _round),
            patch.object(LoggingLoggerVariable, "call_method", _log),
            patch.object(torch._dynamo.utils, "run_node", _run_node),
        ):
            return supervisor(frame.f_code, lambda: convert_frame(frame, *args, **kwargs))

    supervised._torchdynamo_orig_backend = convert_frame  # pyright: ignore
    context.callback._torchdynamo_orig_backend = supervised
    return context(function)


def tighten_guards() -> None:
    """For every later compilation, since a plain backend is called too late to do it for one."""
    for name, value in _GUARD_SETTINGS.items():
        setattr(torch._dynamo.config, name, value)


def _round(number: Any, ndigits: int | None = None) -> Any:
    """Python's `round`, half to even. A SymInt's own ignores `ndigits`."""
    if ndigits is None or ndigits >= 0:
        return number
    unit = 10**-ndigits
    return (number + unit // 2 - 1 + number // unit % 2) // unit * unit


def _run_node(tracer: Any, node: torch.fx.Node, args: Any, *rest: Any) -> Any:
    with contextlib.suppress(IndexError):  # Dynamo raises it again, in its own way.
        args = with_positions_selected(node.target, args)
    return run_node(tracer, node, args, *rest)


_trace_logging = LoggingLoggerVariable.call_method


def _log(logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """A memoized method, such as `warning_once`, acts only once. So it acts now, with no break."""
    method = getattr(logger.value, name, None)
    if hasattr(method, "cache_info") and not kwargs and all(x.is_python_constant() for x in args):
        return ConstantVariable.create(method(*(x.as_python_constant() for x in args)))  # pyright: ignore
    return _trace_logging(logger, tx, name, args, kwargs)


def in_eager() -> Any:
    """Run this frame and all that it calls without Dynamo, this once."""
    strategy = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    return ConvertFrameReturn(strategy, apply_to_code=False)


def refusing_graph_breaks() -> Any:
    return torch._dynamo.error_on_graph_break(True)


@contextlib.contextmanager
def collecting_graph_breaks() -> Iterator[list[str]]:
    """The list gets Dynamo's message for each break, also where no graph came before it."""
    kinds, messages = ("graph_break", "unimplemented"), []
    before = [Counter(counters[kind]) for kind in kinds]
    yield messages
    for kind, earlier in zip(kinds, before, strict=True):
        messages += Counter(counters[kind]) - earlier


def graph_break(graph: torch.fx.GraphModule) -> tuple[str, str] | None:
    """The line at which Dynamo ended a graph early and its reason, if it did."""
    ending = getattr(graph, "compile_subgraph_reason", None)
    if ending is None or not ending.graph_break or not ending.user_stack:
        return None
    return f"{ending.user_stack[-1].filename}:{ending.user_stack[-1].lineno}", ending.reason


def follows_a_break() -> bool:
    """Whether the graph is the rest of a function. Call in a backend."""
    return InstructionTranslator.current_tx().f_code.co_name.startswith("torch_dynamo_resume_in")


def guard_signs_of_zeros() -> None:
    """Dynamo compares float constants with `==`, which takes -0.0 for 0.0. Call in a backend."""
    guards = TracingContext.get().guards_context.dynamo_guards
    comparisons = (GuardBuilder.CONSTANT_MATCH, GuardBuilder.EQUALS_MATCH)
    for guard in [guard for guard in guards if guard.create_fn in comparisons]:
        guards.add(guard.originating_source.make_guard(_same_sign_of_zero))


def _same_sign_of_zero(builder: Any, guard: Any) -> None:
    zero = builder.get(guard)
    if type(zero) is float and zero == 0:
        sign = math.copysign(1, zero)
        add_guard = builder.get_guard_manager(guard).add_lambda_guard
        # The last argument came amid the pre-releases of torch 2.11, so no version tells.
        user_stack = (None,) if "arg2" in add_guard.__doc__ else ()
        add_guard(
            lambda value: type(value) is float and math.copysign(1, value) == sign,
            [f"{guard.name} is {zero}"],
            *user_stack,
        )
