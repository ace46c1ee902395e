"""The state of a thread: grad mode, autocast, hooks, profiling and OpenMP."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.attention
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes

from fulgurite.torch_internals.transforms import transforms_ended

# The calls by which a Dynamo graph changes PyTorch's modes.
SET_GRAD_ENABLED = torch._C._set_grad_enabled
GET_DATA = torch._C._autograd._get_data_attr  # pyright: ignore
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
ENTER_INFERENCE_MODE = torch.autograd.grad_mode._enter_inference_mode
EXIT_INFERENCE_MODE = torch.autograd.grad_mode._exit_inference_mode
NAME_ATTENTION_KERNEL = torch.nn.attention._backend_from_string
ALLOW_ATTENTION_KERNELS = torch.nn.attention._sdpa_kernel
any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
without_autocast: Callable[[], Any] = torch._C._DisableAutocast
backward_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph  # pyright: ignore
dispatch_modes_active: Callable[[], int] = torch._C._len_torch_dispatch_stack
has_global_module_hooks: Callable[[], object] = torch.nn.modules.module._has_any_global_hook
# Of a backend and a kind of op, such as `torch.backends.mkldnn.conv.fp32_precision`, but quicker.
float_precision: Callable[[str, str], str] = torch._C._get_fp32_precision_getter
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled  # pyright: ignore
profiled_as: Callable[[str], Any] = torch._C._profiler._RecordFunctionFast  # pyright: ignore


def has_no_global_module_hooks() -> bool:
    return not has_global_module_hooks()


@functools.cache
def openmp_functions() -> list[int | None]:
    """The addresses by which to start a team in PyTorch's OpenMP runtime, if it has one."""
    library = ctypes.CDLL(torch._C.__file__)
    # Linux binds PyTorch's calls to what is preloaded or global before its own dependencies.
    process = ctypes.CDLL(None) if sys.platform == "linux" else None
    # GNU's runtime, LLVM's and Intel's all have these.
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    found = (getattr(process, name, None) or getattr(library, name, 0) for name in names)
    return [ctypes.cast(function, ctypes.c_void_p).value for function in found]


def in_transform() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


@contextmanager
def outside_of_transforms() -> Iterator[None]:
    """Leave `torch.func`'s transforms, and the older `vmap` by which gradients are batched."""
    functorch, layers = torch._C._functorch, []  # pyright: ignore
    keys = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode"))  # pyright: ignore
    try:
        while functorch.peek_interpreter_stack() is not None:
            layers.append(functorch.pop_dynamic_layer_stack())
        with torch._C._ExcludeDispatchKeyGuard(keys):
            yield
    finally:
        for layer in reversed(layers):
            functorch.push_dynamic_layer_stack(layer)


@contextmanager
def autograd_available() -> Iterator[None]:
    """Let autograd record, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.enable_grad(), without_autocast():
        yield


def _hides_no_hooks(saved: torch.Tensor) -> torch.Tensor:
    return saved


def caller_hooks_saved_tensors() -> bool:
    """Also while Dynamo has switched those hooks off, and inside `apart_from_the_caller`."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)  # pyright: ignore
    return hooks is not None and hooks[1] is not _hides_no_hooks


def saves_without_hooks() -> bool:
    return not caller_hooks_saved_tensors()


@contextmanager
def apart_from_the_caller() -> Iterator[None]:
    """Keep the caller's hooks on saved tensors, and anomaly detection, away from the compiler."""
    unpack = (lambda saved: saved) if caller_hooks_saved_tensors() else _hides_no_hooks
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack)
    allowed = torch._C._autograd._saved_tensors_hooks_is_enabled()  # pyright: ignore
    with hooks if allowed else nullcontext(), torch.autograd.set_detect_anomaly(False):
        yield


@contextmanager
def modes_restored() -> Iterator[None]:
    """A graph that raises halfway leaves its regions of grad mode, autocast and the like open."""
    states = [
        (d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")
    ]
    depth = torch.autocast_increment_nesting() - 1
    try:
        with (
            torch.set_grad_enabled(torch.is_grad_enabled()),
            choice_of_attention_restored(),
            transforms_ended(),
        ):
            yield
    finally:
        while torch.autocast_decrement_nesting() > depth:
            pass
        if depth == 0:
            torch.clear_autocast_cache()
        for device, enabled, dtype in states:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


@contextmanager
def on_real_tensors() -> Iterator[None]:
    """Run ATen's own kernels, from inside a trace."""
    with without_dispatch_modes(), no_python_dispatcher(), without_autocast(), torch.no_grad():
        yield


@contextmanager
def watching_saved_tensors(
    pack: Callable[[torch.Tensor], Any], unpack: Callable[[Any], Any] = lambda packed: packed
) -> Iterator[None]:
    """Hooks on each tensor that autograd saves, also where such hooks are switched off."""
    # Autograd's nodes keep their hooks where the garbage collector cannot see a cycle.
    hooks = [pack, unpack]
    engine: Any = torch._C._autograd  # pyright: ignore
    was_tracing = engine._saved_tensors_hooks_set_tracing(False)
    prohibition = engine._saved_tensors_hooks_get_disabled_error_message()
    engine._saved_tensors_hooks_enable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: hooks[0](x), lambda x: hooks[1](x)):
            yield
    finally:
        hooks.clear()
        engine._saved_tensors_hooks_set_tracing(was_tracing)
        if prohibition is not None:
            engine._saved_tensors_hooks_disable(prohibition, False)


def choice_of_attention() -> tuple[Any, ...]:
    return (
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_math_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
        torch._C._get_overrideable_sdp_enabled(),
        torch._C._get_math_sdp_allow_fp16_bf16_reduction(),
        torch._C._get_sdp_priority_order(),
    )


@contextmanager
def choice_of_attention_restored() -> Iterator[None]:
    """A graph that raises halfway leaves its regions of `sdpa_kernel` open."""
    before = attention_kernels()
    try:
        yield
    finally:
        set_attention_kernels(*before)


def attention_kernels() -> tuple[list[Any], list[int]]:
    """Those that are allowed, and the order of all."""
    return torch.nn.attention._cur_sdpa_kernel_backends(), torch._C._get_sdp_priority_order()


def set_attention_kernels(allowed: list[Any], order: list[int]) -> None:
    ALLOW_ATTENTION_KERNELS(allowed)
    torch._C._set_sdp_priority_order(order)
