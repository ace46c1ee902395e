"""The private parts of `torch.distributed`."""

from typing import Any

import torch
from torch import distributed

# PyTorch may have been built without the package.
WAITS = [torch.ops._c10d_functional.wait_tensor.default] if distributed.is_available() else []


def wait_for(result: torch.Tensor) -> torch.Tensor:
    """Block until a functional collective has written its result."""
    return torch.ops._c10d_functional.wait_tensor(result)


def has_peers() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def store_of_the_job() -> Any:
    """The table of keys and values that all ranks share. None if there is no other rank."""
    if not has_peers() or distributed.get_world_size() == 1:
        return None
    store = distributed.distributed_c10d._get_default_store()
    return None if distributed.get_backend() == "fake" else store


def ranks_of(group_name: str) -> list[int]:
    c10d: Any = distributed.distributed_c10d
    return distributed.get_process_group_ranks(c10d._resolve_process_group(group_name))
