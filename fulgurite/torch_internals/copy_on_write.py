"""Copies that are made only when someone writes."""

import functools

import torch


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor | None:
    """None for memory that has other owners, such as NumPy, who would write unseen.

    The first of the two to be written to, or asked for `data_ptr()`, moves to new memory.
    """
    storage = tensor.untyped_storage()
    if not storage.resizable() or (tensor.is_cpu and storage.is_shared()):
        return None
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # It takes only the memory of a plain allocator.
        return None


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
