"""The ops that need care inside `torch.func`'s transforms and dual levels."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._library.custom_ops import _maybe_get_opdef
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fulgurite.torch_internals import transforms
from fulgurite.torch_internals.faithful.patching import Correction, around, leave_to_eager
from fulgurite.torch_internals.faithful.purity import outside_state
from fulgurite.torch_internals.modes import in_transform

_ON_THE_CPU = "aten::_scaled_dot_product_flash_attention_for_cpu"


def corrections() -> Iterator[Correction]:
    yield around(torch._dynamo.utils, "run_node", _run_node)
    yield transforms.transforms_ended()  # Dynamo leaves hooks forbidden after some errors.


def _run_node(
    run: Any, output: Any, node: torch.fx.Node, args: Any, kwargs: Any, *rest: Any
) -> Any:
    if not in_transform():
        return run(output, node, args, kwargs, *rest)
    target: Any = node.target
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        _require_pure_batching(target)
    node.meta[transforms.CALLERS_LEVELS] = depth = len(output.functorch_layers)
    if (len(transforms.kinds_of_levels()), forward_ad._current_level) == (depth, output.dual_level):
        return run(output, node, args, kwargs, *rest)
    # ZeroTensors' own kernels would fix every symbolic size. Capture applies their rules.
    with transforms.without_zero_tensor_kernels(), torch.jit.optimized_execution(False):
        if transforms.is_attention(target) and _lacks_a_rule(target, args, kwargs):
            node.target = _unfused(target)
        return run(output, node, args, kwargs, *rest)


def _lacks_a_rule(attend: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Whether the fused kernels could not be differentiated as asked, or `vmap` would loop."""
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
    has_rule = torch._C._dispatch_has_kernel_for_dispatch_key(_ON_THE_CPU, "FuncTorchBatched")
    if not has_rule and any(x.device.type == "cpu" and transforms.is_batched(x) for x in tensors):
        return True
    is_dual = forward_ad._current_level >= 0
    if reversed_levels := transforms.kinds_of_levels().count("grad"):
        return reversed_levels > 1 or is_dual
    try:
        if is_dual:  # Its operands may have no tangent.
            attend(*args, **kwargs)
    except NotImplementedError:
        return True
    return False


def _unfused(attend: Callable[..., Any]) -> Callable[..., Any]:
    def unfused_attention(*args: Any, **kwargs: Any) -> Any:
        if attend is scaled_dot_product_attention and len(args) > 1 and args[1].ndim == 4:
            # This makes the keys' gradient contiguous, as a loop over a fused kernel does.
            args = args[0], args[1].flatten().view(args[1].shape), *args[2:]
        with sdpa_kernel(SDPBackend.MATH):
            return attend(*args, **kwargs)

    return unfused_attention


def _require_pure_batching(op: Any) -> None:
    """`register_vmap` gives a rule in Python, which runs once here and at each call in eager."""
    namespace, name = str(op).split(".")[:2]
    keys = (key.split("/") for key in torch.library._impls if key.endswith("/FuncTorchBatched"))
    if namespace == "aten" or not any(
        (space, overload.partition(".")[0]) == (namespace, name) for space, overload, _ in keys
    ):
        return
    rule = getattr(_maybe_get_opdef(f"{namespace}::{name}"), "_vmap_fn", None)
    for state in outside_state(rule, "a rule that is not a custom_op's"):
        leave_to_eager("A custom op's vmap rule", f"Nothing would watch its use of `{state}`.")
