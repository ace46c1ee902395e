"""Implements `torch.snapshot`: a saved tensor that no write of the caller's reaches.

A write through `.data`, by batch norm or by a fused optimizer bumps no version, so it cannot be
noticed afterwards. A small tensor is copied at once, and a large one only when it is written to.
"""

import contextlib
import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, distributed, nn

from fulgurite import torch_internals as internals
from fulgurite.runtime.memory import copy_as
from fulgurite.runtime.pool import POOL
from fulgurite.torch_internals.copy_on_write import lazy_clone, still_shared, survives_resizing
from fulgurite.torch_internals.modes import caller_hooks_saved_tensors

# Below this, a copy costs less than the one that a later `data_ptr()` might set off.
_MIN_LAZY_BYTES = 1 << 16

Users = dict[UntypedStorage, list[Tensor]]


class Source(enum.Enum):
    """What a snapshot is of. At a write, a tensor whose copy was put off gets new memory."""

    # No one knows its address yet.
    RESULT = enum.auto()
    ARGUMENT = enum.auto()
    # Under a budget, which copies of the weights would defeat.
    MOVABLE_ARGUMENT = enum.auto()


class Snapshots:
    """Those of one autograd node."""

    def __init__(
        self, tensors: list[Tensor], sources: Mapping[int, Source], ours: Sequence[Any]
    ) -> None:
        """Replaces those of `tensors`, which the node then saves. `ours` are the call's values."""
        is_large = (index for index in sources if _is_worth_deferring(tensors[index]))
        users = functools.cache(lambda: _by_storage(ours))
        deferred = {index for index in is_large if _may_move(tensors[index], sources[index], users)}
        self._clones: dict[int, tuple[Tensor, Tensor]] = {}
        batches: defaultdict[Any, list[int]] = defaultdict(list)
        for index in sources:
            x = tensors[index]
            if index in deferred and (clone := lazy_clone(x)) is not None:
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
            originals = [tensors[index] for index in batch]
            for index in batch:
                tensors[index] = torch.empty_like(tensors[index])
            internals.copy_each([tensors[index] for index in batch], originals)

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


def _may_move(x: Tensor, source: Source, users: Callable[[], Users]) -> bool:
    """Whether no one else can be found to have the address of `x`.

    A weight's address is kept in many ways. DLPack, NumPy and CuPy take a tensor that requires grad
    only through `detach()`, which then shows as another user of the storage.
    """
    if source is Source.RESULT:
        return True
    base = x if (viewed := internals.view_base(x)) is None else viewed
    is_weight = isinstance(base, nn.Parameter) or not base.requires_grad
    if source is Source.ARGUMENT and is_weight:
        return False
    # Sharded training frees a weight by resizing its storage.
    may_be_resized = is_weight and distributed.is_available() and distributed.is_initialized()
    if may_be_resized and not survives_resizing():
        return False
    storage = x.untyped_storage()
    return internals.is_held_only_by([*users()[storage], *POOL.own_tensors(storage)])


def _by_storage(values: Sequence[Any]) -> Users:
    users: Users = defaultdict(list)
    for x in values:
        if isinstance(x, Tensor):
            base = internals.view_base(x)
            users[x.untyped_storage()] += [x] if base is None else [x, base]
    return users
