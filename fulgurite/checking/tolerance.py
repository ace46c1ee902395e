"""Tells a wrong result from one that is only rounded differently.

No fixed tolerance can: a gradient that cancels to zero is all rounding, and one rounding can flip
a ReLU. So a difference is held against those that coarser rounding makes in the first stage.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from fulgurite import torch_internals as internals
from fulgurite.dialects.torch.aten import map_arguments
from fulgurite.ir.types import can_have_grad

# A near tie flips in half of the probes, so all of them miss it once in 4,096 times.
_MAX_PROBES, _MARGIN = 12, 3


class _Precision(NamedTuple):
    # A relative error that needs no explanation.
    tolerated: float
    dropped_bits: int
    as_integer: torch.dtype


_PRECISIONS = {
    torch.float64: _Precision(1e-11, 4, torch.int64),
    torch.float32: _Precision(1e-5, 4, torch.int32),
    torch.float16: _Precision(1e-3, 1, torch.int16),
    torch.bfloat16: _Precision(8e-3, 1, torch.int16),
}


class Error(NamedTuple):
    """Each element's error is relative to its own size plus that of a typical element."""

    worst: float = 0.0
    typical: float = 0.0


def _relative_errors(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    if not can_have_grad(expected.dtype):
        return (expected != actual).double()
    wide = torch.complex128 if expected.is_complex() else torch.float64
    expected, actual = expected.to(wide), actual.to(wide)
    magnitudes = expected.abs()
    telling = magnitudes[magnitudes.isfinite() & (magnitudes > 0)]
    errors = (expected - actual).abs() / (magnitudes + (telling.median() if len(telling) else 1))
    same = (expected == actual) | (expected.isnan() & actual.isnan())
    return torch.where(same, 0, errors.nan_to_num(math.inf, math.inf))


def measure(expected: torch.Tensor, actual: torch.Tensor) -> Error:
    if not expected.numel():
        return Error()
    errors = _relative_errors(expected, actual)
    return Error(errors.max().item(), errors.square().mean().sqrt().item())


def worst_element(expected: torch.Tensor, actual: torch.Tensor) -> str:
    flat = _relative_errors(expected, actual).argmax()
    index = tuple(int(position) for position in torch.unravel_index(flat, expected.shape))
    return f"at {list(index)} it is {actual[index].item():.6g}, not {expected[index].item():.6g}"


def tolerated(dtype: torch.dtype) -> float:
    precision = _PRECISIONS.get(dtype.to_real())
    return precision.tolerated if precision else 0.0


class CoarseRounding(internals.TorchDispatchMode):
    """Rounds every result at random to a few bits less.

    What is on the coarser grid stays, so copies, maxima and small integers remain exact.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = func(*args, **(kwargs or {}))
        is_new = all(declared.alias_info is None for declared in internals.schema(func).returns)
        if not is_new or "empty" in func.name() or "rand" in func.name():
            return returned
        rounded = map_arguments(self.adjust, returned)
        return tuple(rounded) if isinstance(returned, tuple) else rounded

    def adjust(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or x.dtype not in _PRECISIONS:
            return x
        if not internals.has_plain_storage(x):
            return x
        _, dropped, integer = _PRECISIONS[x.dtype]
        step = 1 << dropped
        noise = torch.randint(step, x.shape, generator=self._generator, dtype=integer, device="cpu")
        rounded = ((x.view(integer) + noise.to(x.device)) & -step).view(x.dtype)
        return torch.empty_like(x).copy_(torch.where(x.isfinite() & rounded.isfinite(), rounded, x))


class Tolerance:
    def __init__(
        self,
        expected: Mapping[str, torch.Tensor],
        probe: Callable[[CoarseRounding], Mapping[str, torch.Tensor]],
    ) -> None:
        """`probe` runs the first stage again. That is put off until a difference calls for it."""
        self._expected, self._probe, self._probes = expected, probe, 0
        self._noise = dict.fromkeys(expected, Error())

    def allowed(self, name: str) -> Error:
        floor = tolerated(self._expected[name].dtype)
        return Error(*(floor + _MARGIN * noise for noise in self._noise[name]))

    def explains(self, name: str, error: Error) -> bool:
        while any(a > b for a, b in zip(error, self.allowed(name), strict=True)):
            if self._probes == _MAX_PROBES:
                return False
            self._probes += 1
            for probed, value in self._probe(CoarseRounding(self._probes)).items():
                if probed in self._noise:
                    noise = measure(self._expected[probed], value)
                    self._noise[probed] = Error(*map(max, self._noise[probed], noise))
        return True
