"""Tells whether a tensor has changed, also by a write that bumps no version."""

import torch
from torch import Tensor

from fulgurite.torch_internals import copy_on_write

# Below this, comparing with a copy is as quick as anything else.
_MIN_STAMPED_BYTES = 1 << 16


class Watch:
    """A large tensor on the CPU gets a stamp that any write removes. Others are compared."""

    def __init__(self, x: Tensor, *, keep_copy: bool = False) -> None:
        self._keep_copy, self._layout = keep_copy, _layout(x)
        self._stamp = _stamp(x)
        self.copy = x.detach().clone() if keep_copy or self._stamp is None else None

    def is_unchanged(self, x: Tensor) -> bool:
        """`x` may be another tensor than the first. False can also mean that no one can tell."""
        if _layout(x) != self._layout:
            return False
        if self._stamp is not None and copy_on_write.stamp_of(x) is self._stamp:
            self.copy = self.copy if self._keep_copy else None
            return True
        if self.copy is None or not torch.equal(_bits(x), _bits(self.copy)):
            return False
        self._stamp = _stamp(x)
        return True

    def renewed(self, x: Tensor) -> "Watch":
        """A kernel that only reads may remove the stamp too, so the next time there is a copy."""
        watch = Watch(x, keep_copy=True)
        watch._keep_copy = self._keep_copy
        return watch


def _layout(x: Tensor) -> object:
    return x.shape, x.stride(), x.storage_offset(), x.dtype, x.device


def _stamp(x: Tensor) -> object | None:
    # A CUDA graph writes through addresses that it took long ago.
    return copy_on_write.stamp(x) if x.is_cpu and x.nbytes >= _MIN_STAMPED_BYTES else None


_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(x: Tensor) -> Tensor:
    """As floats, a NaN would differ from itself, and -0.0 would not from 0.0."""
    x = torch.view_as_real(x.detach()) if x.is_complex() else x.detach()
    return x.view(_INTEGERS[x.itemsize])
