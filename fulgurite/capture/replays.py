"""Decides whether a module has to draw the very numbers that eager draws.

Code that restores the generator and runs again expects the same mask, but one of its two runs may
be in eager. Fused draws are kept for the call that computes its own gradient and shows no sign of
a second run.
"""

from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from fulgurite import torch_internals as internals
from fulgurite.capture.recorder import Recorder
from fulgurite.dialects.torch import random
from fulgurite.torch_internals.replays import guarded, in_recomputation


class RandomOpWatcher(Recorder):
    """Also notes a draw without grad, which can get a gradient only from a replay."""

    samples_without_grad = False

    def __torch_dispatch__(
        self, func: internals.OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags and not torch.is_grad_enabled():
            self.samples_without_grad = True
        return super().__torch_dispatch__(func, types, args, kwargs)


def choose_rng(module: ModuleOp, *, has_own_gradient: bool) -> None:
    if (site := random.Site.of(module)) is None:
        return
    if not has_own_gradient or guarded(
        lambda: in_recomputation() or site.is_revisited(), "whether its draws may be replayed"
    ):
        random.keep_eager_rng(module)
