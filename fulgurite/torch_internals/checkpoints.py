"""Selective checkpointing as Dynamo hands it on, and the results of a reentrant checkpoint."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._ops import OpOverload
from torch.utils import checkpoint


def is_only_in_checkpoints(output: Any) -> bool:
    """Whether all the regions that Dynamo is tracing into its `OutputGraph` are checkpoints."""
    return all(tracer.source_target is tag_activation_checkpoint for tracer in output.tracers[1:])


def checkpoint_contexts(body: torch.fx.GraphModule) -> Callable[[], Any] | None:
    """The `context_fn` that was given to `checkpoint` with this body."""
    return body.meta.get("_checkpoint_context_fn")


def checkpoint_policy(body: torch.fx.GraphModule) -> Callable[..., bool] | None:
    """For a selective checkpoint: whether it keeps the `result` of `overload(*args, **kwargs)`."""
    if (contexts := checkpoint_contexts(body)) is None:
        return None
    policy = contexts()[0].policy_fn
    saving = (True, checkpoint.CheckpointPolicy.MUST_SAVE, checkpoint.CheckpointPolicy.PREFER_SAVE)

    def keeps(result: Any, overload: OpOverload, /, *args: Any, **kwargs: Any) -> bool:
        context = checkpoint.SelectiveCheckpointContext(is_recompute=False)
        context.op_output = result
        return policy(context, overload, *args, **kwargs) in saving

    return keeps


def is_selective(contexts: Callable[[], Any]) -> bool:
    return type(contexts()[0]) is checkpoint._CachingTorchDispatchMode


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, are_own: Sequence[bool], *tensors: Tensor) -> Any:
        pairs = zip(tensors, are_own, strict=True)
        return tuple(x.clone() if is_own else x for x, is_own in pairs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, *grads


def joined(are_own: Sequence[bool], *tensors: Tensor) -> Any:
    """The results of one autograd node. A copy, where that cannot show, is free to be returned."""
    return _Joined.apply(are_own, *tensors)
