"""The state that DTensor keeps outside of its tensors."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor

from fulgurite.torch_internals.faithful.patching import Correction, around


def corrections() -> Iterator[Correction]:
    if module := sys.modules.get("torch.distributed.tensor._ops._mask_buffer"):
        yield _masks_apart(module.MaskBuffer)
    # Dynamo would change DTensor's handlers only after the graph, whose ops would miss them.
    if module := sys.modules.get("torch.distributed.tensor.parallel.loss"):
        for switch in (module._enable_custom_loss_ops, module._disable_custom_loss_ops):
            yield patch.object(switch, "_torchdynamo_disable", True, create=True)


@contextlib.contextmanager
def _masks_apart(kind: type) -> Iterator[None]:
    """A sharded embedding leaves a mask in its result's placement, for the reduction after it.

    DTensor caches that placement, so eager, Dynamo and capture all have the same one.
    """
    eagers: dict[int, tuple[Any, Any, int]] = {}

    def fill(materialize: Any, buffer: Any, mask: Any) -> None:
        if isinstance(mask, FakeTensor):
            is_eagers = not isinstance(buffer.data, FakeTensor)
            before = (buffer, buffer.data, buffer.refcount) if is_eagers else (buffer, None, 0)
            eagers.setdefault(id(buffer), before)
            if is_eagers or buffer.data.fake_mode is not mask.fake_mode:
                buffer.data, buffer.refcount = None, 0
        materialize(buffer, mask)

    def use(method: Any, buffer: Any, *arguments: Any) -> None:
        """Capture refuses a graph that is given a mask, so Dynamo needs only the shapes."""
        if isinstance(buffer.data, FakeTensor) or active_fake_mode() is None:
            method(buffer, *arguments)

    with (
        around(kind, "materialize_mask", fill),
        around(kind, "apply_mask", use),
        around(kind, "release_mask", use),
    ):
        try:
            yield
        finally:
            for buffer, mask, count in eagers.values():
                buffer.data, buffer.refcount = mask, count
