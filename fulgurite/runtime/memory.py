"""Brings tensors to the layout, and the ownership of memory, that the IR states."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fulgurite import torch_internals as internals
from fulgurite.runtime.pool import POOL, with_slack


def conform(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """`tensor`, or a copy, with `strides`. A stride of 0 says that the values repeat."""
    steps = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if all(size <= 1 or actual == wanted for size, actual, wanted in steps):
        return tensor
    return copy_as(tensor, strides)


def copy_as(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    shape = tensor.shape
    stored = [
        min(size, 1) if stride == 0 else size for size, stride in zip(shape, strides, strict=True)
    ]
    copy = torch.empty_strided(stored, strides, dtype=tensor.dtype, device=tensor.device)
    if list(shape) == stored:
        return copy.copy_(tensor)
    return copy.copy_(tensor[tuple(slice(size) for size in stored)]).expand(shape)


def copy(tensor: torch.Tensor, strides: Sequence[int] | None) -> torch.Tensor:
    return tensor.clone() if strides is None else copy_as(tensor, strides)


def accumulate(total: torch.Tensor, *factors: torch.Tensor) -> torch.Tensor:
    """Implements an `add` or an `addmm` that is marked `mem.accumulates`."""
    return (torch.add if len(factors) == 1 else torch.addmm)(total, *factors, out=total)


def as_result(
    tensor: torch.Tensor, strides: tuple[int, ...] | None, saved: bool, inference: bool
) -> torch.Tensor:
    """Implements `torch.result`, once `bufferize` has given `tensor` memory of its own."""
    if inference and not tensor.is_inference():
        with torch.inference_mode():
            return as_result(tensor.clone(), strides, saved, True)
    if strides is not None and tensor.stride() != strides:
        tensor = conform(tensor, strides).as_strided(tensor.shape, strides)
    # A view made without grad could not be modified in place with grad.
    is_view = internals.view_base(tensor) is not None
    return tensor.detach() if is_view and not tensor.requires_grad else tensor


def overwrite(
    targets: Sequence[torch.Tensor], values: Sequence[torch.Tensor], hidden: bool
) -> Sequence[torch.Tensor]:
    """Implements several untracked `torch.write_back` ops."""
    # A kernel may have written in place. Copying a tensor to itself only counts the write.
    pairs = zip(targets, values, strict=True)
    sources = [old if old.data_ptr() == new.data_ptr() else new for old, new in pairs]
    with torch.no_grad():
        internals.copy_each([x.data for x in targets] if hidden else targets, sources)
    return targets


def store(targets: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> Any:
    """Implements `mem.store`. The write-back counts the write."""
    internals.copy_each(stored := [x.data for x in targets], values)
    return stored[0] if len(stored) == 1 else stored


def note_partial_update(error: BaseException, targets: Sequence[torch.Tensor]) -> None:
    """Such as for a lack of memory, after kernels have begun to write to `targets`."""
    torch.autograd.graph.increment_version(targets)
    error.add_note("Fulgurite had begun to update tensors in place. Some have their new values.")


def buffer_in(
    x: torch.Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    is_certain: bool,
    varies: bool = False,
) -> torch.Tensor:
    """Implements `mem.reuse`, and without `is_certain`, `mem.reuse_if_unique`."""
    if is_certain and x.is_cpu:  # Also a part of a flat buffer. A GPU's kernel needs it aligned.
        return internals.reinterpret(x, shape, strides, 0)
    size = math.prod(shape) * x.itemsize
    storage = x.untyped_storage() if is_certain else POOL.reclaim(x)
    if storage is not None and size <= storage.nbytes() <= (with_slack(size) if varies else size):
        return internals.reinterpret(x, shape, strides, -x.storage_offset())
    if x.is_cpu:
        return POOL.take(size, shape, strides, x.dtype, varies)
    return x.new_empty_strided(shape, strides)
