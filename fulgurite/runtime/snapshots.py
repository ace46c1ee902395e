"""The meaning of `torch.snapshot`: a saved tensor that no write of the caller's reaches.

A write through `.data`, by batch norm or by a fused optimizer bumps no version, so it cannot be
noticed afterwards. A small tensor is copied at once, and a large one only when it is written to.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from fulgurite import torch_internals as internals
from fulgurite.runtime.memory import copy_as
from fulgurite.torch_internals.copy_on_write import lazy_clone, still_shared, survives_resizing
from fulgurite.torch_internals.modes import caller_hooks_saved_tensors

# Below this, a copy costs less than the one that a later `data_ptr()` might set off.
_MIN_LAZY_BYTES = 1 << 16


class Snapshots:
    """Those of one autograd node."""

    def __init__(self, tensors: list[Tensor], positions: Iterable[int]) -> None:
        """Replaces those of `tensors`, which the node then saves."""
        self._clones: dict[int, tuple[Tensor, Tensor]] = {}
        batches: defaultdict[Any, list[int]] = defaultdict(list)
        for index in positions:
            x = tensors[index]
            if _is_worth_deferring(x) and (clone := lazy_clone(x)) is not None:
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
                original.data_ptr()


def _is_worth_deferring(x: Tensor) -> bool:
    """A write copies the whole storage, however little of it `x` is."""
    if not _MIN_LAZY_BYTES <= x.untyped_storage().nbytes() <= 2 * x.nbytes:
        return False
    # Sharded training frees a weight by resizing its storage.
    is_weight = isinstance(x, nn.Parameter) or isinstance(internals.view_base(x), nn.Parameter)
    may_be_resized = is_weight and distributed.is_available() and distributed.is_initialized()
    if may_be_resized and not survives_resizing():
        return False
    # The copy would be made on the default stream, which waits for no other, nor joins a capture.
    return x.is_cpu or (
        x.is_cuda and torch.cuda.current_stream(x.device) == torch.cuda.default_stream(x.device)
    )
