"""Builds a definition in nvFuser, and launches it."""

import importlib
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch

from fulgurite.runtime.launchers import KernelRefused
from fulgurite.runtime.nvfuser.failures import NVFUSER_ERRORS, reason_for
from fulgurite.runtime.nvfuser.script import DISABLED, IMPORTS, reproducer, script
from fulgurite.runtime.strides import same_layout

_BUILT: "WeakValueDictionary[tuple[tuple[str, ...], torch.device], Fusion]" = WeakValueDictionary()


def fusion_for(lines: tuple[str, ...], source: str, name: str, device: torch.device) -> "Fusion":
    """Definitions of equal `lines` are compiled once. Raises `KernelRefused`."""
    key = lines, device
    _BUILT[key] = fusion = _BUILT.get(key) or Fusion(source, name, device)
    return fusion


class Fusion:
    """Keeps only the source of its definition, which would hold on to a whole module."""

    def __init__(self, source: str, name: str, device: torch.device) -> None:
        self._source, self._name, self._device = source, name, device
        nvfuser, scope = importlib.import_module("nvfuser_direct"), dict[str, Any]()
        exec(compile(IMPORTS + source, f"<{name}>", "exec"), scope)
        fd = nvfuser.FusionDefinition()
        # Not a `with` block, which would print any exception.
        fd.__enter__()
        try:
            scope[name](fd)
            self._execute = nvfuser.FusionExecutorCache(fd.fusion).execute
            return
        except NVFUSER_ERRORS as error:
            reason = reason_for(error)
        finally:
            fd.__exit__(None, None, None)
        # Raised out here to drop the traceback, whose `TensorView`s must not outlive `fd`.
        raise KernelRefused(reason, script({name: source}), ".py")

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusion, (self._source, self._name, self._device)

    def __call__(self, inputs: Sequence[Any], strides: Sequence[Any]) -> list[torch.Tensor]:
        """The host reads the outputs' memory as if it had `strides`."""
        try:
            outputs = self._execute(inputs, device=self._device.index, _disable_options=DISABLED)
        except NVFUSER_ERRORS as error:
            reason = reason_for(error)
        else:
            if all(map(_has_strides, outputs, strides)):
                return outputs
            reason = "an output has other strides than its definition states"
        text = reproducer(self._name, self._source, inputs, self._device)
        raise KernelRefused(reason, text, ".py")


def _has_strides(x: torch.Tensor, strides: tuple[int, ...]) -> bool:
    return x.stride() == strides or (
        x.ndim == len(strides) and same_layout(tuple(x.shape), x.stride(), strides)
    )


def check_indices(indices: torch.Tensor, size: int) -> None:
    """nvFuser checks no index. ATen's gather asserts on the device, so the host need not wait."""
    anything = indices.new_empty((), dtype=torch.bool)
    anything.expand((*indices.shape[:-1], size)).gather(-1, indices)


def leave_to_aten(*_: Any) -> None:
    """The kernel for tensors that are empty."""
