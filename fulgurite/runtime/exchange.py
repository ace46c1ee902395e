"""What a training step takes from Python's objects before its graph runs, and stores after.

Those are the optimizer's state and hyperparameters, and the `.grad` of each leaf. Nothing is stored
unless the graph has run, so a call that fails leaves the objects as they were.
"""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

_USED_UP = (
    "Trying to backward through the graph a second time: a backward inside the compiled step has "
    "freed what this result needs. Give that one retain_graph=True."
)


@attrs.define
class Exchange:
    # Each gives a further argument of @main, from the earlier ones.
    fetches: list[Callable[[Sequence[Any]], Any]] = attrs.Factory(list)
    # Each takes @main's arguments and results.
    stores: list[Callable[[Sequence[Any], list[Any]], object]] = attrs.Factory(list)
    # Each gives, from the graph's inputs, a reason why this call has to run in eager, or None.
    trials: list[Callable[[Sequence[Any]], str | None]] = attrs.Factory(list)
    # How many of @main's results are the graph's own.
    count: int = 0

    def obstacle(self, arguments: Sequence[Any]) -> str | None:
        return next(filter(None, (trial(arguments) for trial in self.trials)), None)

    def fetched(self, arguments: Sequence[Any]) -> list[Any]:
        return [fetch(arguments) for fetch in self.fetches]

    def finish(self, arguments: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        results = list(results)
        for store in self.stores:
            store(arguments, results)
        return results[: self.count]


class _UsedUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(_USED_UP)


def used_up(x: torch.Tensor) -> Any:
    """`x` as eager's loss is after its backward: it requires grad, and has none to give."""
    with torch.enable_grad():
        return _UsedUp.apply(x, torch.empty(0, requires_grad=True))
