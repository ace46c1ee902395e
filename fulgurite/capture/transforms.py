"""What capture has to note and to refuse about the `torch.func` transforms inside a graph."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fulgurite.capture.expansions import note_expanded_linear
from fulgurite.dialects.torch.custom.gradients import note_differentiated
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import UnsoundTrace, Unsupported
from fulgurite.runtime.functions import flatten
from fulgurite.torch_internals import modes, transforms
from fulgurite.torch_internals.guards import guard

# `vmap` expands their `linear` before the recorder can see it.
_WITH_LINEAR = (F.linear, F.multi_head_attention_forward)
_NO_HOOKS = "torch.func cannot differentiate under a checkpoint or hooks on saved tensors"


def check_callers_modes(calls: Iterable[fx.Node]) -> None:
    """It also guards them, since Dynamo does not guard all that a transform depends on."""
    if transforms.is_inside_a_rule():
        raise Unsupported("it runs inside of a transform's rule for an op")
    targets = [node.target for node in calls]
    if transforms.FORBID_HOOKS in targets:
        if modes.caller_hooks_saved_tensors():
            raise UnsoundTrace(_NO_HOOKS)
        guard(modes.saves_without_hooks, "no hooks on saved tensors")
    if any(map(transforms.enters_dual_level, targets)):
        holds = functools.partial(transforms.has_forward_mode, transforms.is_forward_grad_enabled())
        guard(holds, "forward mode is switched as it was")


def is_recorded(node: fx.Node, args: Any, builder: Builder) -> bool:
    """Call before each node. False for one that has done its part by that."""
    if node.target is transforms.FORBID_HOOKS and builder.provenance.checkpoint is not None:
        raise UnsoundTrace(_NO_HOOKS)
    inputs = flatten(transforms.differentiated_by(node.target, args))
    if not all(map(transforms.is_wrapper, inputs)):
        raise UnsoundTrace("it goes on with a transform that began outside of the graph")
    if transforms.runs_backward(node.target):
        note_differentiated(builder, transforms.ops_behind(flatten(args[0])))
    elif node.target in _WITH_LINEAR and any(map(_is_batched, args)):
        note_expanded_linear(builder)
    # The only hooks are those by which capture watches what is saved.
    return node.target not in (transforms.FORBID_HOOKS, transforms.ALLOW_HOOKS)


def _is_batched(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and transforms.is_batched(item)
