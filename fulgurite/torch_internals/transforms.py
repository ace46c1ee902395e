"""The state of `torch.func`'s transforms and of forward mode, as a Dynamo graph changes it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.autograd import forward_ad

from fulgurite.torch_internals.gradients import nodes_behind

_functorch: Any = torch._C._functorch  # pyright: ignore
_engine: Any = torch._C._autograd  # pyright: ignore

FORBID_HOOKS = _engine._saved_tensors_hooks_disable
ALLOW_HOOKS = _engine._saved_tensors_hooks_enable
SET_FORWARD_GRAD_ENABLED = torch._C._set_fwd_grad_enabled
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
is_wrapper = _functorch.is_functorch_wrapped_tensor
# On a node: how many transforms the caller was in.
CALLERS_LEVELS = "fulgurite_callers_levels"
# Which argument of each of these functions is a level.
_LEVEL_AT = {
    "_add_batch_dim": 2,
    "_remove_batch_dim": 1,
    "_wrap_for_grad": 1,
    "_unwrap_for_grad": 1,
}
# Which argument of each of these holds the tensors that `grad` differentiates by.
_INPUTS_AT = {"_autograd_grad": 1, "_set_tensor_requires_grad": 0}
_ATTENTIONS = ("scaled_dot_product_attention", "multi_head_attention_forward")
# Their modules do not show that they belong to a transform.
_ELSEWHERE = (
    *(FORBID_HOOKS, ALLOW_HOOKS, SET_FORWARD_GRAD_ENABLED),
    *(torch._C._enter_dual_level, torch._C._exit_dual_level, torch._make_dual, torch._unpack_dual),
)


def belongs_to_a_transform(function: object) -> bool:
    modules = ("torch._C._functorch", "torch._functorch", "torch.autograd.forward_ad")
    return function in _ELSEWHERE or str(getattr(function, "__module__", "")).startswith(modules)


def enters_dual_level(function: object) -> bool:
    return getattr(function, "__name__", "") == "_enter_dual_level"


def runs_backward(function: object) -> bool:
    """Whether `grad` or `vjp` calls it with its outputs, to run autograd's engine."""
    return getattr(function, "__name__", "") == "_autograd_grad"


def differentiated_by(function: object, args: Sequence[Any]) -> Any:
    index = _INPUTS_AT.get(getattr(function, "__name__", ""))
    return () if index is None else args[index]


def is_attention(function: object) -> bool:
    return getattr(function, "__name__", "") in _ATTENTIONS


def has_forward_mode(is_enabled: bool) -> bool:
    return is_forward_grad_enabled() == is_enabled


def is_inside_a_rule() -> bool:
    """Whether a transform is halfway through an op, as in what `register_vmap` was given."""
    keys: Any = torch._C.DispatchKey
    is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
    has_begun = is_excluded(keys.FuncTorchDynamicLayerFrontMode)
    return has_begun and not is_excluded(keys.FuncTorchDynamicLayerBackMode)


def kinds_of_levels() -> list[str]:
    """`vmap`, `grad` or `jvp`, from the outermost."""
    return [level.key().name.lower() for level in _functorch.get_interpreter_stack() or ()]


def ops_behind(outputs: Iterable[torch.Tensor]) -> set[str | None]:
    """The ops whose formulas a backward runs, as `LogSoftmax`. None is one that does not tell."""
    names = (getattr(node, "_wrapped_node", node).name() for node in nodes_behind(outputs))
    matches = (re.fullmatch(r"(\w+)Backward\d+|.*::CopySlices", name) for name in names)
    return {match[1] for match in matches if match}


def has_transform(graph: fx.GraphModule) -> bool:
    return any(_nodes_of_transforms(graph))


def _nodes_of_transforms(graph: fx.GraphModule) -> Iterator[fx.Node]:
    graphs = (module.graph for module in graph.modules() if isinstance(module, fx.GraphModule))
    return (node for inner in graphs for node in inner.nodes if belongs_to_a_transform(node.target))


def as_in_eager(function: Any) -> Any:
    """A graph enters a dual level without telling `forward_ad`, which other code would ask."""
    if not belongs_to_a_transform(function):
        return function
    levels = {"_enter_dual_level": forward_ad.enter_dual_level, "_exit_dual_level": _exit_level}
    return levels.get(function.__name__, function)


def _exit_level(level: int) -> None:
    forward_ad.exit_dual_level(level=level)


def reaches_callers_levels(graph: fx.GraphModule) -> bool:
    """Whether it may handle a level that it has not entered, as the code of a transform does."""
    forward = 0
    for node in _nodes_of_transforms(graph):
        name, depth = node.target.__name__, node.meta.get(CALLERS_LEVELS, 0)  # pyright: ignore
        forward += name in ("_enter_dual_level", "_jvp_increment_nesting")
        forward -= name in ("_exit_dual_level", "_jvp_decrement_nesting")
        if name in _LEVEL_AT:
            is_own = node.args[_LEVEL_AT[name]] > depth  # pyright: ignore[reportOperatorIssue]
        elif name in ("_make_dual", "_unpack_dual"):
            is_own = forward > 0
        else:
            is_known = name.endswith("_nesting") or name in _INPUTS_AT
            is_own = is_known or not node.all_input_nodes
        if not is_own:
            return True
    return False


def without_callers_levels(node: fx.Node, args: Sequence[Any]) -> list[Any]:
    """A graph numbers its levels from the caller's on, but is captured outside of those."""
    shifted, depth = list(args), node.meta.get(CALLERS_LEVELS)
    if depth and getattr(node.target, "__name__", "") in _LEVEL_AT:
        shifted[_LEVEL_AT[node.target.__name__]] -= depth  # pyright: ignore
    return shifted


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor below all transforms. For a batch, that has the batch's dimensions too."""
    while is_wrapper(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def is_batched(tensor: torch.Tensor) -> bool:
    return unwrapped(tensor).ndim != tensor.ndim


@contextmanager
def as_plain_ops() -> Iterator[None]:
    """Meanwhile no formula in TorchScript is fused, and no view is made anew by `as_strided`."""
    with torch.jit.optimized_execution(False), torch.autograd._force_original_view_tracking(True):
        yield


def without_zero_tensor_kernels() -> AbstractContextManager[Any]:
    """Meanwhile a dispatch mode sees the ops on ZeroTensors."""
    return torch._C._ExcludeDispatchKeyGuard(  # pyright: ignore
        torch._C.DispatchKeySet(torch._C.DispatchKey.ZeroTensor)  # pyright: ignore
    )


@contextmanager
def transforms_ended() -> Iterator[None]:
    """A graph that raises halfway leaves open each transform and dual level that it has entered."""
    depth, level = _functorch.get_dynamic_layer_stack_depth(), forward_ad._current_level
    is_enabled = is_forward_grad_enabled()
    prohibition = _engine._saved_tensors_hooks_get_disabled_error_message()
    try:
        yield
    finally:
        while _functorch.get_dynamic_layer_stack_depth() > depth:
            getattr(_functorch, f"_{kinds_of_levels()[-1]}_decrement_nesting")()
        while forward_ad._current_level > level:
            forward_ad.exit_dual_level()
        SET_FORWARD_GRAD_ENABLED(is_enabled)
        ALLOW_HOOKS() if prohibition is None else FORBID_HOOKS(prohibition, False)


@contextmanager
def forward_mode() -> Iterator[None]:
    """Let tensors be dual. Levels do not nest, so the caller's is used if there is one."""
    level = nullcontext() if forward_ad._current_level >= 0 else forward_ad.dual_level()
    # Some formulas are TorchScript, which would fuse their ops once they have run a few times.
    with level, forward_ad._set_fwd_grad_enabled(True), torch.jit.optimized_execution(False):
        yield


def has_batching_rule(overload: OpOverload) -> bool:
    """Without one, `torch.vmap` warns and loops."""
    keys = ("FuncTorchBatched", "FuncTorchBatchedDecomposition", "FuncTorchVmapMode")
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key) for key in keys)
