"""Keeps large CPU buffers for reuse: faulting in fresh pages often costs more than a kernel.

A buffer is an ordinary storage, and is free again once the pool alone refers to it.
"""

import bisect
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fulgurite import torch_internals as internals
from fulgurite.runtime.later import remakeable

# The C library recycles smaller blocks well enough.
SMALLEST_BYTES = 1 << 18
MAX_BYTES = 1 << 31
# Bounds each search, when a caller keeps every result.
_MAX_OF_A_SIZE = 256
# The uses of a storage that are the pool's own. Counting them rules out most buffers quickly.
_OWN = 2


class _Buffer(NamedTuple):
    storage: torch.UntypedStorage
    handle: int
    address: int
    # The pool's own tensor on the storage, of which another is quickly made.
    base: torch.Tensor
    # Its dtype, and whether it is an inference tensor.
    kind: tuple[torch.dtype, bool]

    def is_free(self) -> bool:
        return internals.holders(self) == (1, 0)

    def is_unchanged(self, size: int) -> bool:
        """Its last user may have resized it, or moved it to memory that is shared."""
        storage = self.storage
        is_in_place = storage.data_ptr() == self.address and storage.nbytes() == size
        return is_in_place and storage.resizable()


def _buffer_of(tensor: torch.Tensor) -> _Buffer:
    storage, kind = tensor.untyped_storage(), (tensor.dtype, tensor.is_inference())
    base = internals.reinterpret(tensor, (0,), (1,), 0)
    return _Buffer(storage, internals.handle_of(storage), tensor.data_ptr(), base, kind)


def with_slack(size: int) -> int:
    """For a size that depends on data: at most an eighth more, so that later calls can share it."""
    step = 1 << max(size.bit_length() - 4, 0)
    return size if size < SMALLEST_BYTES else -(-size // step) * step


class Pool:
    """Holds no more bytes, free or not, than were once in use together, and at most `limit`."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.start_afresh()

    def start_afresh(self) -> None:
        """Also for the child of a fork, in which the thread that held the lock is gone."""
        self._lock = threading.Lock()
        self._empty()

    def _empty(self) -> None:
        self._most_in_use = self.held_bytes = 0
        self._is_released = False
        self._by_size: dict[int, list[_Buffer]] = {}

    def take(
        self,
        size: int,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        varies: bool = False,
    ) -> torch.Tensor:
        """An uninitialized dense tensor of `size` bytes. If that `varies`, it gets some slack."""
        if size < SMALLEST_BYTES:
            return internals.empty_on_cpu(shape, strides, dtype)
        size = with_slack(size) if varies else size
        with self._lock:
            if self._is_released:
                self._empty()
            alike = self._by_size.get(size, [])
            for index, buffer in enumerate(alike):
                is_unused = internals.uses_of_storage(buffer.handle) == _OWN
                if is_unused and buffer.is_free() and buffer.is_unchanged(size):
                    if buffer.kind == (dtype, torch.is_inference_mode_enabled()):
                        return internals.reinterpret(buffer.base, shape, strides, 0)
                    tensor = internals.tensor_on(buffer.storage, shape, strides, dtype)
                    alike[index] = _buffer_of(tensor)
                    return tensor
        self.make_room(size)
        self.adopt(whole := internals.empty_on_cpu((size // dtype.itemsize,), (1,), dtype))
        return internals.reinterpret(whole, shape, strides, 0)

    def make_room(self, wanted: int) -> None:
        """Before an allocation, free as much as it would add to the most that was ever in use."""
        with self._lock:
            excess = self.held_bytes + wanted - self._most_in_use
            if excess > 0:
                # The smallest buffer that is enough, or else the largest ones.
                ordered = sorted(self._by_size)
                enough = bisect.bisect_left(ordered, excess)
                self._evict(excess, ordered[enough:] + ordered[:enough][::-1])

    def _evict(self, excess: int, sizes: Sequence[int]) -> None:
        for size in sizes:
            buffers = self._by_size[size]
            for index in reversed(range(len(buffers))):
                if (
                    internals.uses_of_storage(buffers[index].handle) == _OWN
                    and buffers[index].is_free()
                ):
                    del buffers[index]
                    if not buffers:
                        del self._by_size[size]
                    self.held_bytes -= size
                    if (excess := excess - size) <= 0:
                        return

    def adopt(self, tensor: torch.Tensor) -> int:
        """Keep the memory of a new tensor if there is room. Returns its size; 0 if small."""
        if (size := tensor.nbytes) < SMALLEST_BYTES:
            return 0
        buffer = _buffer_of(tensor)
        with self._lock:
            fits = buffer.storage.nbytes() == size <= self._limit - self.held_bytes
            if fits and internals.holders(buffer)[1] == 0:
                alike = self._by_size.setdefault(size, [])
                alike.append(buffer)
                if len(alike) > _MAX_OF_A_SIZE:
                    del alike[0]
                else:
                    self.held_bytes += size
                self._most_in_use = max(self._most_in_use, self.held_bytes)
        return size

    def own_tensors(self, storage: torch.UntypedStorage) -> list[torch.Tensor]:
        """Those that it holds on a storage, and that no one else can see."""
        return [x.base for x in self._by_size.get(storage.nbytes(), ()) if x.storage is storage]

    def reclaim(self, tensor: torch.Tensor) -> torch.UntypedStorage | None:
        """The storage of `tensor`, if nothing else can see it. No one else may have `tensor`."""
        box = (tensor.untyped_storage(),)
        own = len(self.own_tensors(box[0]))
        # Memory that cannot be resized belongs to someone else, such as a NumPy array.
        is_private = box[0].resizable() and not box[0].is_shared()
        return box[0] if is_private and internals.holders(box) == (1 + own, own) else None

    def release(self) -> None:
        """Let go of every buffer. Those in use stay with their tensors."""
        self._is_released = True
        # The garbage collector may call this in the middle of another method.
        if self._lock.acquire(blocking=False):
            try:
                self._empty()
            finally:
                self._lock.release()


POOL = Pool(MAX_BYTES)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.start_afresh)


@remakeable
def with_room_made(
    call: Callable[..., Sequence[Any]], last_size: int
) -> Callable[..., Sequence[Any]]:
    """For a library call that allocates its own results: idle buffers then add nothing.

    `last_size` is the bytes of those results, which each call takes to be like the last.
    """

    def run(*arguments: Any) -> Sequence[Any]:
        nonlocal last_size
        POOL.make_room(last_size)
        results = call(*arguments)
        last_size = sum(POOL.adopt(result) for result in results if result is not None)
        return results

    return run
