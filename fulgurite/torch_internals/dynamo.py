"""The private parts of Dynamo through which a Program hooks into its frames."""

import contextlib
import difflib
import functools
import inspect
import math
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch._dynamo import convert_frame, eval_frame, trace_rules
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.convert_frame import CatchErrorsWrapper, ConvertFrameAssert
from torch._dynamo.exc import (
    BackendCompilerFailed,
    SkipFrame,
    TensorifyScalarRestartAnalysis,
    TorchDynamoException,
    TorchRuntimeError,
)
from torch._dynamo.exc import Unsupported as GraphBreak
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.utils import counters
from torch._guards import CompileContext, TracingContext
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.parallel import DistributedDataParallel

from fulgurite.torch_internals.compiled import Compiled
from fulgurite.torch_internals.dtensor import is_one_step_of_dtensor
from fulgurite.torch_internals.faithful import appending, data_dependence, tracing_faithfully
from fulgurite.torch_internals.faithful.patching import add_guard, around
from fulgurite.torch_internals.guards import guard
from fulgurite.torch_internals.modes import choice_of_attention, dispatch_modes_active, in_transform
from fulgurite.torch_internals.siblings import copying_siblings
from fulgurite.torch_internals.sparing import sparing_dynamo, without_minifier
from fulgurite.torch_internals.tracing import is_of_flow
from fulgurite.torch_internals.varying import chooses_symbols, fixing_floats

__all__ = ["BackendCompilerFailed", "GraphBreak", "SkipFrame", "TorchRuntimeError"]

# What Dynamo raises if it cannot trace a frame. It wraps any other error in one of its own.
TRACING_ERRORS = (TorchDynamoException, AssertionError, IndexError, GuardOnDataDependentSymNode)

_SETTINGS = {
    # Otherwise a hook added after the first call would be ignored,
    "skip_nnmodule_hook_guards": False,
    # and so would a parameter that is unfrozen, or given other data.
    "skip_tensor_guards_with_matching_dict_tags": False,
    # and, in torch 2.10, two objects that have become one.
    "use_recursive_dict_tags_for_guards": False,
    # Without those tags, it needs no Python function to tell that two ways lead to one object.
    "use_lamba_guard_for_object_aliasing": False,
    # Dynamo counts all Programs of one model class together. Each Program counts for itself.
    "recompile_limit": 1 << 30,
    "accumulated_recompile_limit": 1 << 30,
}
# `Module.to` cannot swap a subclass that has a weak reference. Torch 2.10 always keeps those.
if hasattr(torch._dynamo.config, "invalidate_compile_context_weakrefs"):
    _SETTINGS["invalidate_compile_context_weakrefs"] = True

# The mark on the cache entries that were compiled under a frame hook.
_OURS = "<fulgurite>"

# Called for each frame that has no compiled code yet, with a function that compiles it.
# Returns what that gave, or `in_eager()`.
FrameHook = Callable[[CodeType, Callable[[], Any]], Any]


class HookedCallback(CatchErrorsWrapper):
    """Dynamo's callback for one Program or one `torch.compile`. No other callback is changed."""

    frame_hook: Any
    # Dynamo would note on the code itself that it skips it, and so for every backend.
    skipped: dict[tuple[CodeType, bool], Any]
    # The lines at which what depends on data has to break the graph.
    breaks: set[data_dependence.Place]
    is_starting_over = False

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if (use := (frame.f_code, in_transform())) in self.skipped:
            return self.skipped[use]
        if is_one_step_of_dtensor(frame):
            return in_eager()
        # DDP would cut graphs into buckets, for the sake of backends whose backward is one step.
        under_ddp = DistributedDataParallel._get_active_ddp_module() is not None
        with (
            torch._dynamo.config.patch({"optimize_ddp": False} if under_ddp else {}),
            _entering(frame.f_code) if _is_of_a_stack(frame.f_code) else contextlib.nullcontext(),
        ):
            converted = super().__call__(frame, *args, **kwargs)
        # Dynamo would go on skipping the function after the mode has ended.
        is_declined = converted.guarded_code is None and dispatch_modes_active()
        return in_eager() if is_declined else converted


def _is_of_a_stack(code: CodeType) -> bool:
    """`nn.Transformer` and its two stacks break the graph to see whether a mask is causal."""
    is_theirs = code.co_filename == torch.nn.modules.transformer.__file__
    return is_theirs and bool(re.match(r"Transformer(..coder)?\.\w*forward", code.co_qualname))


@contextlib.contextmanager
def _entering(code: CodeType) -> Iterator[None]:
    """Dynamo traces a function of `torch.nn` only as a whole, and inside of another."""

    def is_skipped(check: Any, other: Any, *args: Any, **kwargs: Any) -> bool:
        return other is not code and check(other, *args, **kwargs)

    with convert_frame.compile_lock, around(trace_rules, "check", is_skipped):
        yield


def _install_hook(
    callback: Any, frame_hook: FrameHook, *, duck_sizing: bool = True, reuse: Any = None
) -> None:
    convert = callback._torchdynamo_orig_backend
    # Dynamo counts a function's compilations in these, for all backends together.
    states: dict[CodeType, dict[str, Any]] = {}
    skipped: dict[tuple[CodeType, bool], Any] = {}
    shapes: Any = shapes_config
    callback.breaks = breaks = set[data_dependence.Place]()

    # Runs under Dynamo's lock, so no other compilation sees the settings.
    def hooked(frame: Any, entry: Any, hooks: Any, _: Any, **kwargs: Any) -> Any:
        def trace() -> Any:
            with (
                _our_settings(breaks),
                shapes.patch({} if duck_sizing else {"use_duck_shape": False}),
            ):
                return convert(frame, entry, hooks, states.setdefault(frame.f_code, {}), **kwargs)

        converted = frame_hook(
            frame.f_code, lambda: reuse(frame, hooks, trace) if reuse else trace()
        )
        if converted.guarded_code is not None:
            converted.guarded_code.guard_manager.id_matched_objs[_OURS] = _hidden_from_others
        elif converted.apply_to_code:
            converted.apply_to_code, skipped[frame.f_code, in_transform()] = False, converted
        return converted

    hooked._torchdynamo_orig_backend = convert._torchdynamo_orig_backend  # pyright: ignore
    callback.__class__, callback.frame_hook, callback.skipped = HookedCallback, frame_hook, skipped
    callback._torchdynamo_orig_backend = hooked


def _hidden_from_others() -> object:
    """Keeps our compilations of a function from using up another backend's recompile limit.

    Each cache entry has weak references to the modules that it was compiled for, and does not count
    toward the limit of a call that lacks one of them. This poses as such a reference: it is dead
    while we compile, and for anybody else it gives an object that no call has.
    """
    is_ours = torch._dynamo.config.recompile_limit == _SETTINGS["recompile_limit"]
    return None if is_ours else _OURS


def our_config() -> Any:
    # A module's int that changes, such as a position, becomes a symbol. Not so all of them at once.
    ints_may_change = {"allow_unspec_int_on_nn_module": True} if chooses_symbols() else {}
    return torch._dynamo.config.patch(_SETTINGS | ints_may_change)


@contextlib.contextmanager
def _our_settings(breaks: set[data_dependence.Place]) -> Iterator[None]:
    with (
        our_config(),
        tracing_faithfully(),
        data_dependence.keeping_in_the_graph(breaks),
        fixing_floats(),
        sparing_dynamo(),
        copying_siblings(),
    ):
        yield


class FailedGuards:
    """Dynamo calls it for each compilation of a frame that does not fit the present call."""

    def __init__(self) -> None:
        self._first: str | None = None
        self._compile_id: object = None

    def __call__(self, failure: Any) -> None:
        self.forget_other_frames()
        if "BACKEND_MATCH" not in failure.reason:  # That entry is another Program's.
            self._first = self._first or failure.reason

    def forget_other_frames(self) -> None:
        """It also hears of frames that another model of the same class compiles."""
        if (present := CompileContext.current_compile_id()) != self._compile_id:
            self._first, self._compile_id = None, present

    def take(self) -> str | None:
        """Dynamo's account of the first guard that failed."""
        first, self._first = self._first, None
        return first


def compile_with_hook(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    frame_hook: FrameHook,
    failed_guards: FailedGuards,
    *,
    dynamic: bool | None,
    fullgraph: bool,
    duck_sizing: bool = True,
    reuse: Callable[[Any, Any, Callable[[], Any]], Any] | None = None,
) -> Callable[..., Any]:
    """Like `torch.compile`. A call that finds its compiled code pays nothing for the frame hook."""
    with without_minifier(backend):
        context: Any = torch._dynamo.optimize(
            backend, nopython=fullgraph, dynamic=dynamic, guard_fail_fn=failed_guards
        )
    if not hasattr(context, "callback"):  # TORCHDYNAMO_DISABLE=1
        return function
    # Dynamo never releases a callback that has raised, so the function owns what that calls.
    weak_hook, weak_reuse = weakref.proxy(frame_hook), reuse and weakref.proxy(reuse)
    _install_hook(context.callback, weak_hook, duck_sizing=duck_sizing, reuse=weak_reuse)
    compiled = context(function)
    compiled.fulgurite_hooks = frame_hook, reuse
    return compiled


def _callers() -> Iterator[Any]:
    """The objects whose methods are running, out to Dynamo's callback."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("torch._dynamo."):
            yield (caller := frame.f_locals.get("self"))
            if isinstance(caller, CatchErrorsWrapper):
                return


def running_callback() -> Any:
    """The callback that has called the backend, or None if something else has."""
    return next((caller for caller in _callers() if isinstance(caller, CatchErrorsWrapper)), None)


def is_tracing() -> bool:
    """Whether this thread is inside Dynamo's compiler."""
    return TracingContext.try_get() is not None and running_callback() is not None


def is_fullgraph(callback: Any) -> bool:
    return isinstance(callback._torchdynamo_orig_backend, ConvertFrameAssert)


def hook_from_the_start(
    compiler: Any, make_hook: Callable[[Any], tuple[FrameHook, FailedGuards]]
) -> None:
    """From now on, `torch.compile` with that backend has a frame hook before it traces anything.

    Dynamo tells a backend nothing until it has a graph, so this wraps what makes its callbacks.
    """
    make_context = eval_frame._optimize_catch_errors

    class Unused(CatchErrorsWrapper):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            with convert_frame.compile_lock:
                if type(self) is Unused:
                    _take_over(self, *make_hook(self))
            return HookedCallback.__call__(self, *args, **kwargs)  # pyright: ignore

    @functools.wraps(make_context)
    def make_ours(*args: Any, **kwargs: Any) -> Any:
        context: Any = make_context(*args, **kwargs)
        if Compiled(context.callback, None).compiler is compiler:
            context.callback.__class__ = Unused
        return context

    eval_frame._optimize_catch_errors = make_ours


def _take_over(callback: Any, frame_hook: FrameHook, failed_guards: FailedGuards) -> None:
    _install_hook(callback, frame_hook)
    callback.hooks.guard_fail_fn = callback.hooks.guard_fail_fn or failed_guards


def start_over_with_hook(
    callback: Any,
    frame_hook: FrameHook,
    failed_guards: FailedGuards,
    meanwhile: contextlib.AbstractContextManager[Any],
) -> NoReturn:
    """Hook into a callback that turns out to be ours only when its backend calls us.

    The present frame is traced again, with our settings and under `meanwhile`.
    """
    _discard_unhooked_entries(callback)
    _take_over(callback, frame_hook, failed_guards)
    failed_guards.forget_other_frames()
    handler, stack = torch._dynamo.callback_handler, contextlib.ExitStack()

    def finish(_: object) -> None:
        callback.is_starting_over = False
        handler.remove_end_callback(finish)
        stack.close()
        if sys.exception() is None:  # Otherwise Dynamo has yet to decide.
            convert_frame.ConvertFrameReturn = ConvertFrameReturn  # pyright: ignore

    callback.is_starting_over = True
    handler.register_end_callback(finish)
    stack.enter_context(_our_settings(callback.breaks))
    stack.enter_context(meanwhile)
    convert_frame.ConvertFrameReturn = _skip_this_once  # pyright: ignore
    for caller in _callers():
        if isinstance(caller, DDPOptimizer):
            caller.bucket_bytes_cap = caller.first_bucket_cap = sys.maxsize
    InstructionTranslator.current_tx().speculation_log.clear()
    # The one request to start over that Dynamo takes from a backend.
    raise TensorifyScalarRestartAnalysis(restart_reason="Fulgurite has set its own settings")


def _skip_this_once(*args: Any, **kwargs: Any) -> Any:
    """What Dynamo gives for the frame that started over, which no frame hook can yet correct."""
    convert_frame.ConvertFrameReturn = ConvertFrameReturn  # pyright: ignore
    return ConvertFrameReturn(*args, **kwargs | {"apply_to_code": False})


def _discard_unhooked_entries(callback: Any) -> None:
    """A frame without a graph never reaches the backend, so Dynamo has compiled it its own way."""
    backend = Compiled(callback, None).backend
    for code in filter(None, (reference() for reference in convert_frame.input_codes.seen)):
        for entry in eval_frame._debug_get_cache_entry_list(code):
            # The frame with which an equal model started over has no mark, but reports to us.
            guards = entry.guard_manager
            is_ours = _OURS in guards.id_matched_objs or isinstance(
                guards.guard_fail_fn, FailedGuards
            )
            if entry.backend == backend and not is_ours:
                add_guard(
                    guards.root,
                    lambda _: False,
                    "it was compiled without a frame hook",
                )


def eager_caller() -> tuple[str, int] | None:
    """The line that called the present frame, unless the compiled call starts with that frame."""
    frame, is_outside = inspect.currentframe(), False
    while frame := frame and frame.f_back:
        if frame.f_globals is vars(eval_frame) and is_outside:
            return None
        if is_outside and not _only_forwards(frame):
            return frame.f_code.co_filename, frame.f_lineno
        is_outside = is_outside or frame.f_code is CatchErrorsWrapper.__call__.__code__
    return None


def _only_forwards(frame: Any) -> bool:
    return any(frame.f_globals is scope for scope in (vars(torch.nn.modules.module), globals()))


def is_backend_overridden() -> bool:
    """Whether the stance puts eager or another backend in the place of ours."""
    return eval_frame._stance.stance == "force_eager" or eval_frame._stance.backend is not None


def call_without_delay(function: Any, args: Any, kwargs: Any) -> Any:
    """A stance that delays compiling does so by another callback, which has no frame hook."""
    if not eval_frame._stance.stance.endswith("_then_compile"):
        return function(*args, **kwargs)
    with patch.object(eval_frame, "_stance", eval_frame.DynamoStance()):
        return function(*args, **kwargs)


def is_error_of_the_model(error: Exception) -> bool:
    """Whether tracing stopped at an error that eager would raise too."""
    return isinstance(error, TorchRuntimeError) or (
        isinstance(error, GraphBreak) and str(error).startswith("Observed exception")
    )


def stack_of(error: Exception) -> list[tuple[str, int]]:
    """The files and lines that Dynamo was tracing."""
    return [(frame.filename, frame.lineno) for frame in getattr(error, "real_stack", None) or ()]


def gist(message: str) -> str:
    """The kind of a graph break, and the sentence in which Dynamo names the culprit."""
    kind = message.strip().partition("\n")[0]
    detail = re.search(r"Explanation: (.+?)(?:\. |\.?$)", message, re.MULTILINE)
    if detail is None or difflib.get_close_matches(kind, [detail[1]], cutoff=0.8):
        return kind
    return f"{kind} ({detail[1]})"


def in_eager() -> Any:
    """Run this frame and all that it calls without Dynamo, this once."""
    # With `fullgraph=True`, later releases would run the call, and then raise for lack of a frame.
    count_frames = getattr(eval_frame, "set_fullgraph_compiled_frame_count", None)
    if count_frames and (count := count_frames(-1)) >= 0:
        count_frames(count + 1)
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
    # Torch 2.13 counts this for a constant such as `SDPBackend.MATH`, which it then reads anyway.
    messages[:] = [text for text in messages if not text.startswith("Custom metaclass with")]


def graph_break(graph: torch.fx.GraphModule) -> tuple[str, str] | None:
    """The line at which Dynamo ended a graph early and its reason, if it did."""
    ending = getattr(graph, "compile_subgraph_reason", None)
    if ending is None or not ending.graph_break or not ending.user_stack:
        return None
    own = (x for x in ending.user_stack[::-1] if not is_of_flow(x.filename))
    frame = next(own, ending.user_stack[-1])
    return f"{frame.filename}:{frame.lineno}", appending.REASONS.get(ending.reason) or ending.reason


def follows_a_break() -> bool:
    """Whether the graph is the rest of a function. Call in a backend."""
    return InstructionTranslator.current_tx().f_code.co_name.startswith("torch_dynamo_resume_in")


def guard_signs_of_zeros() -> None:
    """Dynamo compares float constants with `==`, which takes -0.0 for 0.0. Call in a backend."""
    guards = TracingContext.get().guards_context.dynamo_guards
    comparisons = (GuardBuilder.CONSTANT_MATCH, GuardBuilder.EQUALS_MATCH)
    for match in [match for match in guards if match.create_fn in comparisons]:
        guards.add(match.originating_source.make_guard(same_sign_of_zero))


def same_sign_of_zero(builder: Any, guard: Any) -> None:
    zero = builder.get(guard)
    if type(zero) is float and zero == 0:
        sign = math.copysign(1, zero)
        add_guard(
            builder.get_guard_manager(guard),
            lambda value: type(value) is float and math.copysign(1, value) == sign,
            f"{guard.name} is {zero}",
        )


def guard_choice_of_attention(graph: torch.fx.GraphModule) -> None:
    """Capture records the kernel that `sdpa_kernel` allows, but Dynamo does not guard that."""
    graphs = (
        module.graph for module in graph.modules() if isinstance(module, torch.fx.GraphModule)
    )
    names = (
        str(getattr(node.target, "__name__", "")) for subgraph in graphs for node in subgraph.nodes
    )
    if not any(re.search("attention|transformer|sdpa", name) for name in names):
        return
    holds = functools.partial(_chooses_attention, choice_of_attention())
    guard(holds, "sdpa_kernel allows the same kernels")


def _chooses_attention(chosen: object) -> bool:
    return choice_of_attention() == chosen
