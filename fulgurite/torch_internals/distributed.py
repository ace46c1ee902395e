"""The private parts of `torch.distributed`."""

import torch


def wait_for(result: torch.Tensor) -> torch.Tensor:
    """Block until a functional collective has written its result."""
    return torch.ops._c10d_functional.wait_tensor(result)
