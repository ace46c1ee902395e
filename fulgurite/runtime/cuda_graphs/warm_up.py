"""Watches a run for what the IR does not show, such as the inside of an interpreted region."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fulgurite import torch_internals as internals
from fulgurite.runtime.functions import flatten

_aten: Any = torch.ops.aten
_UNSAFE_TAGS = {
    torch.Tag.cudagraph_unsafe,
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
}
# These read a value or a status on the host, and have no tag that says so.
_SYNCHRONIZING = ("_assert_scalar", "multinomial", "histc", "kthvalue", "median", "nanmedian")
_SYNCHRONIZING_FAMILIES = ("linalg_", "cholesky", "ctc_loss", "_fused_moving_avg")


def synchronizes(overload: internals.OpOverload) -> bool:
    """Whether an op is known to wait for the device, whatever its arguments are."""
    name = overload.overloadpacket.__name__
    if name in ("index", "linalg_vector_norm", "linalg_cross"):
        return False
    is_listed = name in _SYNCHRONIZING or any(part in name for part in _SYNCHRONIZING_FAMILIES)
    return is_listed or not _UNSAFE_TAGS.isdisjoint(overload.tags)


def warm_up(run: Callable[[], object], device: torch.device) -> str | None:
    """Run once, so that libraries set themselves up on this thread. Says why not to capture it."""
    with _Watcher(device) as watcher:
        run()
    return watcher.unsupported


class _Watcher(internals.TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.unsupported: str | None = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in flatten([args, result]) if isinstance(x, torch.Tensor)]
        if self.unsupported is None and any(x.device == self._device for x in tensors):
            self.unsupported = self._why_unsupported(func, tensors)
        return result

    def _why_unsupported(self, func: Any, tensors: Sequence[torch.Tensor]) -> str | None:
        is_copy = func in (_aten._to_copy.default, _aten.copy_.default)
        # `torch.tensor` shows only as `lift_fresh`.
        if func is _aten.lift_fresh.default or (is_copy and any(map(self._is_away, tensors))):
            return "it copies between the host and the device"
        if any(x.layout is not torch.strided for x in tensors):
            return f"{func} works with a sparse tensor"
        return f"{func} waits for the device" if synchronizes(func) else None

    def _is_away(self, x: torch.Tensor) -> bool:
        return x.device != self._device and not x.is_meta
