"""Copies that are made only when someone writes."""

import functools
from weakref import WeakKeyDictionary

import torch
from torch import distributed

from fulgurite.torch_internals.tensors import is_held_only_by

_STAMPS: WeakKeyDictionary[torch.UntypedStorage, object] = WeakKeyDictionary()


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor | None:
    """None for memory that has other owners, such as NumPy, who would write unseen.

    The first of the two to be written to, or asked for `data_ptr()`, moves to new memory.
    """
    storage = tensor.untyped_storage()
    if not storage.resizable() or (tensor.is_cpu and storage.is_shared()):
        return None
    if not torch._C._is_cow_tensor(tensor):  # pyright: ignore
        _STAMPS.pop(storage, None)
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # It takes only the memory of a plain allocator.
        return None


def stamp(tensor: torch.Tensor) -> object | None:
    """What `stamp_of` gives until the next write. None if someone may hold the tensor's address.

    A lazy clone that is dropped at once leaves a mark. A write removes that, and copies nothing.
    """
    if (found := stamp_of(tensor)) is not None:
        return found
    # Sharded training frees a weight by resizing its storage.
    if distributed.is_available() and distributed.is_initialized() and not survives_resizing():
        return None
    if tensor._use_count() > 1 or not is_held_only_by([tensor]):  # pyright: ignore
        return None
    with torch.no_grad():
        if lazy_clone(tensor) is None:
            return None
    return _STAMPS.setdefault(tensor.untyped_storage(), object())


def stamp_of(tensor: torch.Tensor) -> object | None:
    is_marked = torch._C._is_cow_tensor(tensor)  # pyright: ignore
    return _STAMPS.get(tensor.untyped_storage()) if is_marked else None


def still_shared(tensor: torch.Tensor, clone: torch.Tensor) -> bool:
    return torch._C._data_address(tensor) == torch._C._data_address(clone)  # pyright: ignore


@functools.cache
def survives_resizing() -> bool:
    """In torch 2.13, a storage that is resized while it is shared fails at its next write."""
    tensor = torch.zeros(1, device="cpu")
    torch._lazy_clone(tensor)
    try:
        tensor.resize_(2).zero_()
    except RuntimeError:
        return False
    return True
