"""The signs that a call is one of two runs of the same code."""

import torch

from fulgurite.torch_internals.modes import caller_hooks_saved_tensors


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def may_be_recomputed() -> bool:
    """Whether this is a Function's forward, or under hooks such as a checkpoint's."""
    # `Function.apply` turns forward-mode gradients off, and `enable_grad` leaves them so.
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return in_function or caller_hooks_saved_tensors()
