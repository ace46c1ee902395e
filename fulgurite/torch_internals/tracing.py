"""The classes and modes by which ops are recorded on fake tensors."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "ShapeEnv",
    "TorchDispatchMode",
    "enable_python_dispatcher",
    "without_dispatch_modes",
]


def empty_fake(
    mode: Any,
    shape: Sequence[Any],
    strides: Sequence[Any],
    dtype: torch.dtype,
    device: torch.device,
) -> torch.Tensor:
    """`torch.empty_strided` under a fake mode, whose dispatch would take most of the time."""
    is_static = all(type(x) is int for x in (*shape, *strides))
    if not is_static or torch._C._are_functorch_transforms_active():
        with mode:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    with torch._C._DisableTorchDispatch():
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return FakeTensor(mode, meta, device)


def is_of_flow(file: str) -> bool:
    """Whether it has PyTorch's own code of `cond` and the loops."""
    return os.path.dirname(file) == os.path.join(torch.__path__[0], "_higher_order_ops")
