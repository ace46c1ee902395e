"""Decides whether the random ops of a module give the very numbers of eager's, or are fused.

Code that restores the generator and runs again expects the same mask, but one of its two runs may
be in eager. So they are fused only in a call that computes its own gradient and shows no sign of a
second run, and in the replay of such a call.
"""

from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from fulgurite import torch_internals as internals
from fulgurite.capture.recorder import Recorder
from fulgurite.dialects.torch import random
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import functions
from fulgurite.ir.op import Op, source_line
from fulgurite.runtime.rng import RngChoice, needs_eagers
from fulgurite.torch_internals.guards import guard

_FUSIBLE = tuple(map(aten, ("native_dropout", "rand", "rand_like")))


class RandomOpWatcher(Recorder):
    """Also notes a random op without grad, which can get a gradient only from a replay."""

    samples_without_grad = False

    def __torch_dispatch__(
        self, func: internals.OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags and not torch.is_grad_enabled():
            self.samples_without_grad = True
        return super().__torch_dispatch__(func, types, args, kwargs)


def choose_rng(module: ModuleOp, *, has_own_gradient: bool) -> RngChoice | None:
    first = next(filter(_may_change, functions.bodies(module)), None)
    if first is None or (device := first.values[0].device).type == "meta":
        return None
    line = source_line(first)
    choice = RngChoice(device, line, needs_eagers(device, line, has_own_gradient), has_own_gradient)
    if choice.is_eagers:
        random.keep_eager_rng(module)
    guard(choice.still_holds, f"it draws {'' if choice.is_eagers else 'un'}like eager")
    return choice


def _may_change(op: Op) -> bool:
    """Each of attention's kernels has its own dropout, and a pass may choose another kernel."""
    drops = "dropout_p" in op.operator.positions and op.argument("dropout_p") != 0
    return drops or op.operator in _FUSIBLE
