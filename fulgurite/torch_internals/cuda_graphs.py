"""The private names that CUDA graphs and timing on CUDA take."""

from typing import Any

import torch

_C: Any = torch._C


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


def clear_cublas_workspaces() -> None:
    _C._cuda_clearCublasWorkspaces()


def keep_busy(device: torch.device, cycles: int) -> None:
    """Launch a kernel that only spins, on the device's current stream."""
    with torch.cuda.device(device):
        torch.cuda._sleep(cycles)


def abandon_pool(device: torch.device, pool: Any) -> None:
    """Take a pool from the allocator, if a capture that failed has left it in use.

    A torch that leaves it so does not release it in `reset` either, as torch 2.16 does.
    """
    try:
        _C._cuda_endAllocateToPool(device.index, pool)
    except RuntimeError as error:
        if "not currently recording" not in str(error):
            raise
    else:
        _C._cuda_releasePool(device.index, pool)
