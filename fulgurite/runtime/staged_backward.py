"""Runs a backward function in stages, as a chain of autograd nodes.

An empty tensor, the token, links each node to the next. Its gradient carries the rest of the run.
So two backward passes share nothing, and a run that autograd does not finish is freed.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fulgurite import torch_internals as internals
from fulgurite.runtime.functions import StagedFunction

# Saved tensors, and their versions when backward began.
_Watched = tuple[Sequence[weakref.ref[torch.Tensor]], Sequence[int]]
_NOTHING: _Watched = (), ()


class Stage(NamedTuple):
    # The positions of the gradients that it hands over, among the function's results.
    gradients: Sequence[int]
    # The positions of the saved tensors that it reads, among the function's arguments.
    saved: Sequence[int]


class StagedBackward:
    """Stands in for a backward function, in the node that takes its first stage."""

    def __init__(
        self, function: StagedFunction, stages: Sequence[Stage], device: torch.device
    ) -> None:
        self._function, self._stages, self._device = function, stages, device

    def attach_later_stages(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the inputs of the first stage's node."""
        token: list[torch.Tensor] = []
        for stage in self._stages[:0:-1]:
            token = [_apply(self._device, *[inputs[index] for index in stage.gradients], *token)]
        return [inputs[index] for index in self._stages[0].gradients] + token

    def nodes_of_inputs(self, first: Sequence[Any]) -> list[Any]:
        """Autograd's node for each input, from those that follow the first stage's."""
        found, nodes = dict[int, Any](), first
        for stage in self._stages:
            found.update(zip(stage.gradients, nodes, strict=False))
            if stage is not self._stages[-1]:
                nodes = [node for node, _ in nodes[-1].next_functions]
        return [found[index] for index in sorted(found)]

    def __call__(self, symbols: Mapping[str, Any], arguments: list[Any]) -> list[Any]:
        read = ([arguments[index] for index in stage.saved] for stage in self._stages[1:])
        watched = [(list(map(weakref.ref, xs)), internals.versions_of(xs)) for xs in read]
        return _Run(self._function(symbols, arguments), [_NOTHING, *watched], self._device).step()

    def at_once(self, symbols: Mapping[str, Any], arguments: list[Any]) -> list[Any]:
        """All the gradients, in the order of the function's results."""
        found: dict[int, Any] = {}
        for stage, handed in zip(self._stages, self._function(symbols, arguments), strict=True):
            found.update(zip(stage.gradients, handed, strict=True))
        return [found[index] for index in sorted(found)]

    def deal_out(self, gradients: Sequence[Any]) -> list[Any]:
        """Pass gradients that are all known already down the same chain."""
        by_stage = [[gradients[index] for index in stage.gradients] for stage in self._stages]
        return _Run(iter(by_stage), [_NOTHING] * len(by_stage), self._device).step()


class _Run:
    def __init__(
        self, steps: Iterator[list[Any]], watched: list[_Watched], device: torch.device
    ) -> None:
        self._steps, self._watched, self._device = steps, watched, device

    def step(self) -> list[Any]:
        """The gradients of the next stage, and that of its token."""
        _require_unchanged(self._watched.pop(0))
        handed = next(self._steps)
        gradients = handed.copy()
        handed.clear()
        if self._watched:
            gradients.append(token := torch.empty(0, dtype=torch.float32, device=self._device))
            vars(token)["run"] = self
        return gradients


def _require_unchanged(watched: _Watched) -> None:
    """Hooks run between the stages."""
    alive = [(x, old) for each, old in zip(*watched, strict=True) if (x := each()) is not None]
    for (x, old), new in zip(alive, internals.versions_of([x for x, _ in alive]), strict=True):
        if new != old:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation during backward: a tensor of shape {list(x.shape)}"
            )


class CompiledStage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, device: torch.device, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return torch.empty(0, dtype=torch.float32, device=device)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, token: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        if token is None:
            return (None,) * len(ctx.needs_input_grad)
        with internals.without_autocast():
            return None, *vars(token).pop("run").step()


_apply = internals.plain_apply(CompiledStage)
