"""Implements `torch.snapshot`: a saved tensor that no write of the caller's reaches.

A write through `.data`, by batch norm or by a fused optimizer bumps no version, so it cannot be
noticed afterwards. A small tensor is copied at once, and a large one only when it is written to.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fulgurite import torch_internals as internals
from fulgurite.runtime.memory import copy_as
from fulgurite.torch_internals.copy_on_write import lazy_clone, still_shared, survives_resizing
from fulgurite.torch_internals.modes import caller_hooks_saved_tensors

# Below this, a copy costs less than the one that a later `data_ptr()` might set off.
_MIN_LAZY_BYTES = 1 << 16


class Snapshots:
    """Those of one autograd node."""

    def __init__(
        self,
        tensors: list[Tensor],
        positions: Iterable[int],
        of_arguments: Collection[int],
        ours: Sequence[Any],
    ) -> None:
        """Replaces those of `tensors`, which the node then saves. `ours` are the call's values."""
        self._clones: dict[int, tuple[Tensor, Tensor]] = {}
        batches: defaultdict[Any, list[int]] = defaultdict(list)
        for index in positions:
            x = tensors[index]
            may_defer = _is_worth_deferring(x) and (index not in of_arguments or _may_move(x, ours))
            if may_defer and (clone := lazy_clone(x)) is not None:
                if caller_hooks_saved_tensors():  # They are there to let go of the memory.
                    tensors[index] = clone
                else:
                    tensors[index] = x.data  # With a version counter of its own.
                    self._clones[index] = tensors[index], clone
            elif 0 in x.stride():
                tensors[index] = copy_as(x, x.stride())
            else:
                batches[x.dtype, x.device].append(index)
        for batch in batches.values():
            sources = [tensors[index] for index in batch]
            for index in batch:
                tensors[index] = torch.empty_like(tensors[index])
            internals.copy_each([tensors[index] for index in batch], sources)

    def restore(self, tensors: list[Tensor], *, is_last_time: bool) -> None:
        """A kernel's `data_ptr()` would copy shared memory, so a needless clone goes first."""
        for index, (original, clone) in self._clones.items():
            tensors[index] = original if is_last_time and still_shared(original, clone) else clone
        if is_last_time:
            self._clones.clear()

    def __del__(self) -> None:
        """Where no backward has run, leave the caller an ordinary storage again."""
        if self._clones and not survives_resizing():
            originals = [original for original, _ in self._clones.values()]
            self._clones.clear()
            for original in originals:
                with contextlib.suppress(RuntimeError):  # It has been resized already.
                    original.data_ptr()


def _is_worth_deferring(x: Tensor) -> bool:
    """A write copies the whole storage, however little of it `x` is."""
    if not _MIN_LAZY_BYTES <= x.untyped_storage().nbytes() <= 2 * x.nbytes:
        return False
    # The copy would be made on the default stream, which waits for no other, nor joins a capture.
    return x.is_cpu or (
        x.is_cuda and torch.cuda.current_stream(x.device) == torch.cuda.default_stream(x.device)
    )


def _may_move(x: Tensor, ours: Sequence[Any]) -> bool:
    """Whether no one can have kept the address of an argument: a write gives it new memory.

    A weight's address is kept in many ways. DLPack, NumPy and CuPy take a tensor that requires grad
    only through `detach()`, which then shows as another user of the storage.
    """
    base = x if (viewed := internals.view_base(x)) is None else viewed
    if isinstance(base, nn.Parameter) or not base.requires_grad:
        return False
    sharers = [y for y in ours if isinstance(y, Tensor) and internals.shares_storage(x, y)]
    bases = [viewed for y in sharers if (viewed := internals.view_base(y)) is not None]
    return internals.is_held_only_by([x, *sharers, *bases])
