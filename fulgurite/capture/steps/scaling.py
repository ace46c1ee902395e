"""A `GradScaler`'s calls, with its decision to skip a step as a select."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from fulgurite import torch_internals as internals
from fulgurite.capture.steps.leaves import Leaves
from fulgurite.capture.steps.optimizers import record_step
from fulgurite.capture.steps.outside import Outside, layout_of
from fulgurite.ir.errors import Unsupported
from fulgurite.torch_internals import training


@attrs.define
class _Unscaled:
    # Whether a gradient is infinite or NaN.
    found: Tensor
    has_stepped: bool = False


class Scaler:
    def __init__(self, outside: Outside, leaves: Leaves, scaler: Any, device: Any) -> None:
        """`device` is that of a loss, at which a new scaler makes its scale."""
        self._outside, self._leaves = outside, leaves
        self._held = held = outside.hold(scaler)
        self._optimizers: dict[Any, _Unscaled] = {}
        with internals.on_real_tensors():
            if training.scale_of(scaler, device) is None:
                raise Unsupported("the scaler has not scaled a loss")
        own: Callable[[], Any] = lambda: training.scale_of(held(), device)  # noqa: E731
        outside.require(lambda: training.is_between_steps(held()), "the scaler is within a step")
        outside.keep(lambda: (_settings(held()), *map(layout_of, own() or ())))
        self._scale = outside.tensor("scale", lambda _: own()[0])
        self._good_steps = outside.tensor("good_steps", lambda _: own()[1])

    def scale(self, loss: Tensor) -> Tensor:
        # A copy, since backward saves it and `update` overwrites the original.
        return loss * self._scale.to(loss.device, copy=True)

    @torch.no_grad()
    def unscale_(self, optimizer: Any, *, is_fused: bool = False) -> None:
        members = self._leaves.of_owner(optimizer)
        grads = [grad for leaf in members if (grad := self._leaves.grad(leaf)) is not None]
        is_refused = not is_fused and any(x.dtype == torch.float16 for x in grads)
        if optimizer in self._optimizers or is_refused or not grads:
            raise Unsupported("the scaler is asked for what it refuses")
        if any(x.device != self._scale.device for x in grads):
            raise Unsupported("the scaler's gradients are on several devices")
        found = functools.reduce(torch.logical_or, ((~x.isfinite()).any() for x in grads))
        inverse = self._scale.double().reciprocal().float()
        for x in grads:
            x.copy_(torch.where(found, x, x / self._scale) if is_fused else x * inverse)
        self._optimizers[optimizer] = _Unscaled(found)

    def step(self, optimizer: Any, rates: dict[int, Any]) -> None:
        if optimizer not in self._optimizers:
            self.unscale_(optimizer, is_fused=training.unscales_by_itself(optimizer))
        unscaled = self._optimizers[optimizer]
        unscaled.has_stepped = True
        record_step(self._outside, self._leaves, optimizer, rates, unscaled.found)

    @torch.no_grad()
    def update(self) -> None:
        if not self._optimizers:
            raise Unsupported("the scaler is updated without a step")
        growth, backoff, interval = _settings(self._held())
        found = functools.reduce(torch.logical_or, (x.found for x in self._optimizers.values()))
        scale, count = self._scale, self._good_steps + 1
        grown, shrunk = ((scale.double() * factor).float() for factor in (growth, backoff))
        grows = (count == interval) & grown.isfinite()
        scale.copy_(torch.where(found, shrunk, torch.where(grows, grown, scale)))
        self._good_steps.copy_(torch.where(found | (count == interval), 0, count))
        self._optimizers.clear()

    def finish(self) -> None:
        """The caller may go on with a step that the graph has begun."""
        outside = self._outside
        for optimizer, unscaled in self._optimizers.items():
            found = outside.result(unscaled.found.float())
            given = self._held, outside.hold(optimizer), found, unscaled.has_stepped
            outside.afterwards(functools.partial(_note, *given))


def _settings(scaler: Any) -> tuple[float, float, int]:
    return scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()


def _note(
    scaler: Any, optimizer: Any, found: Any, has_stepped: bool, _: Any, results: Sequence[Any]
) -> None:
    training.note_unscaled(scaler(), optimizer(), found(results), has_stepped=has_stepped)
