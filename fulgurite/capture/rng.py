"""Decides whether the random ops of a module give the very numbers of eager's, or are fused.

Code that restores the generator and runs again expects the same mask, but one of its two runs may
be in eager. So they are fused only in a call that computes its own gradient and shows no sign of a
second run, and in the replay of such a call.
"""

import contextlib
import threading
from typing import Any

import attrs
import torch
from xdsl.dialects.builtin import ModuleOp

from fulgurite import torch_internals as internals
from fulgurite.capture.recorder import Recorder
from fulgurite.dialects.torch import random
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import functions
from fulgurite.ir.op import Op, source_line
from fulgurite.runtime.generators import state_of
from fulgurite.torch_internals.guards import guard
from fulgurite.torch_internals.replays import in_backward, may_be_recomputed

_FUSIBLE = tuple(map(aten, ("native_dropout", "rand", "rand_like")))
# More than the pieces into which a batch is ever cut.
_MAX_STATES = 1 << 14
# For each recent state of a generator, the choice of the last compiled call that started from it.
CHOICES: dict[tuple[torch.device, int], "RngChoice"] = {}
_lock = threading.Lock()


class RandomOpWatcher(Recorder):
    """Also notes a random op without grad, which can get a gradient only from a replay."""

    samples_without_grad = False

    def __torch_dispatch__(
        self, func: internals.OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags and not torch.is_grad_enabled():
            self.samples_without_grad = True
        return super().__torch_dispatch__(func, types, args, kwargs)


@attrs.frozen
class RngChoice:
    """What was chosen for a module. `line` is that of its first random op that passes may fuse."""

    device: torch.device
    line: str
    is_eagers: bool

    def note(self) -> None:
        """Call before the module runs. Only the generator's state tells a replay from a step."""
        key = _present_state(self.device)
        with _lock:
            CHOICES.pop(key, None)
            CHOICES[key] = self
            if len(CHOICES) > _MAX_STATES:
                del CHOICES[next(iter(CHOICES))]


def choose_rng(module: ModuleOp, *, has_own_gradient: bool) -> RngChoice | None:
    first = next(filter(_may_change, functions.bodies(module)), None)
    if first is None or (device := first.values[0].device).type == "meta":
        return None
    line = source_line(first)

    def needs_eagers() -> bool:
        if may_be_recomputed():
            return True
        # Other code that starts from the same seed is no replay of a fused random op.
        last = CHOICES.get(_present_state(device))
        if last is not None and (last.is_eagers or last.line == line):
            return last.is_eagers
        return in_backward() or not has_own_gradient

    if is_eagers := needs_eagers():
        random.keep_eager_rng(module)
    guard(lambda: needs_eagers() == is_eagers, f"it draws {'' if is_eagers else 'un'}like eager")
    return RngChoice(device, line, is_eagers)


def _may_change(op: Op) -> bool:
    """Each of attention's kernels has its own dropout, and a pass may choose another kernel."""
    drops = "dropout_p" in op.operator.positions and op.argument("dropout_p") != 0
    return drops or op.operator in _FUSIBLE


def _present_state(device: torch.device) -> tuple[torch.device, int]:
    is_watched = internals.dispatch_modes_active()  # Setting modes aside is slow.
    with internals.without_dispatch_modes() if is_watched else contextlib.nullcontext():
        return device, hash(state_of(device).numpy().tobytes())
