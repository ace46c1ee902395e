"""Refuses the graphs that do something which the recorder would not see.

This runs first, since some of those calls would leave PyTorch changed even on fake tensors.
"""

import operator
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import fx

from fulgurite import torch_internals as internals
from fulgurite.capture.locations import blame
from fulgurite.capture.transforms import check_callers_modes
from fulgurite.dialects.torch import collectives
from fulgurite.ir.errors import UnsoundTrace, Unsupported
from fulgurite.torch_internals import modes, transforms, unbacked
from fulgurite.torch_internals.faithful import flow
from fulgurite.torch_internals.faithful.steps.nodes import step_call

_HIGHER_ORDER = ("autograd_function_apply", "tag_activation_checkpoint", "flex_attention")
_HIGHER_ORDER += flow.OPERATORS
_AUTOGRAD_CALLS = ("retain_grad", "register_hook", "backward")
# Calls without a tensor or number as a result, whose effects are recorded or do not matter.
_WITHOUT_VALUE = (
    operator.setitem,
    operator.getitem,
    torch.broadcast_shapes,
    *unbacked.CHECKS,
    internals.SET_GRAD_ENABLED,
    internals.ENTER_AUTOCAST,
    internals.EXIT_AUTOCAST,
    internals.ENTER_INFERENCE_MODE,
    internals.EXIT_INFERENCE_MODE,
    modes.NAME_ATTENTION_KERNEL,
    modes.ALLOW_ATTENTION_KERNELS,
)
_WITHOUT_VALUE_PREFIXES = ("_foreach_", "_fused_", "_assert_async", "_log_api_usage_once")


def check_legality(graph: fx.GraphModule) -> None:
    graphs = [module for module in graph.modules() if isinstance(module, fx.GraphModule)]
    contexts = filter(None, map(internals.checkpoint_contexts, graphs))
    if not all(map(internals.is_selective, contexts)):
        raise UnsoundTrace("it gives checkpoint a context_fn other than a selective policy")
    calls = [
        node for subgraph in graphs for node in subgraph.graph.nodes if node.op.startswith("call_")
    ]
    check_callers_modes(calls)
    reasons = [blame(reason, node) for node in calls if (reason := _reason(node))]
    if reasons:
        raise next((reason for reason in reasons if isinstance(reason, UnsoundTrace)), reasons[0])


def _reason(node: fx.Node) -> Unsupported | None:
    if "stream" in node.meta.get("custom", ()):
        # Dynamo only notes the stream, so its graph would run everything on the current one.
        return UnsoundTrace("it does work on another stream")
    if transforms.belongs_to_a_transform(node.target) or step_call(node):
        return None
    return Unsupported(why) if (why := _why_unsupported(node)) else None


def _why_unsupported(node: fx.Node) -> str | None:
    target: Any = node.target
    name = target if isinstance(target, str) else getattr(target, "__name__", str(target))
    if node.op == "call_module":
        return f"it calls the module {name}, which Dynamo did not trace"
    if isinstance(target, internals.HigherOrderOperator):
        return None if name in _HIGHER_ORDER else f"it uses the higher-order operator {name}"
    if isinstance(target, internals.OpOverload | internals.OpOverloadPacket):
        # A wait is for all earlier work, which passes would move past it.
        is_left = str(target).startswith("streams.") or collectives.is_left_to_eager(target)
        return f"it calls {target}" if is_left else None
    if name in _AUTOGRAD_CALLS or (target is getattr and node.args[1] == "grad"):
        return f"it calls {name}, which acts on autograd's graph"
    if _has_value(node.meta.get("example_value")) or target in _WITHOUT_VALUE:
        return None
    if isinstance(target, type) and (issubclass(target, tuple) or is_dataclass(target)):
        return None  # It puts together an argument for a function that Dynamo takes on trust.
    on_tensor = node.op == "call_method" and name.endswith("_")
    return None if on_tensor or name.startswith(_WITHOUT_VALUE_PREFIXES) else f"it calls {name}"


def _has_value(example: Any) -> bool:
    kinds = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool | int | float
    return isinstance(example, kinds | tuple | list)
