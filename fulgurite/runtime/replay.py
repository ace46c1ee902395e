"""Gradients that need a history, as under `create_graph=True`: forward runs again in autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from fulgurite.runtime import links
from fulgurite.runtime.functions import Function
from fulgurite.runtime.tape import Tape

# The fraction of a mask or of indices that may differ between two runs, as atomic sums make them.
_MAX_FLIPS = 1e-3


@attrs.frozen
class Replay:
    """That of one autograd node. Its functions are written when they are first needed."""

    # Takes the tape's arguments and the inputs' histories. Returns the results and the inputs.
    primal: Callable[[], Function]
    # Takes the cotangents too, and returns the results and the gradients.
    vjp: Callable[[], Function] | None
    # Whether a pass has changed the compiled functions, so that `primal` no longer matches.
    is_outdated: bool
    # Compiled, from the tape's arguments. Returns the saved values, or None for one that may vary.
    saved_again: Callable[[], Function]
    # Why forward cannot run again, if it cannot.
    unsupported: str | None
    # For each input, its position among the tape's arguments, if it is one.
    arguments: Sequence[int | None]
    # The positions of the results that eager's backward would read.
    own_results: Sequence[int]
    on_use: Callable[[], None]

    def histories(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """What a node has to keep of those inputs that the tape does not have."""
        pairs = zip(inputs, self.arguments, strict=False)
        return [links.history_of(x) for x, position in pairs if position is None]

    def refusal(self, tape: Tape, saved: Sequence[Any]) -> str | None:
        if self.unsupported is not None:
            return self.unsupported
        if not tape.is_unchanged():
            return "one of its inputs has been modified by an inplace operation"
        with tape.replaying(), torch.no_grad():
            again = self.saved_again()(tape.symbols, list(tape.arguments))
            if all(
                new is None or _is_close(old, new) for old, new in zip(saved, again, strict=True)
            ):
                return None
        return "one of its inputs has been modified since, as through .data or by a fused optimizer"

    def gradients(
        self,
        tape: Tape,
        kept: Sequence[Tensor],
        own_results: Sequence[Tensor],
        cotangents: Sequence[Any],
    ) -> Sequence[Any]:
        """`kept` is what `histories` gave, and `own_results` have the history of the real ones."""
        create_graph, count = torch.is_grad_enabled(), len(cotangents)
        diverted: dict[int, Tensor] = {}
        self.on_use()
        with tape.replaying():
            inputs = self._inputs(tape, kept)
            if own_results:
                inputs = _Junction.apply(diverted, len(inputs), *inputs, *own_results)
            values = self.primal()(tape.symbols, [*tape.arguments, *inputs])
        pairs = [(y, grad) for y, grad in zip(values, cotangents, strict=False) if grad is not None]
        outputs, given = zip(*pairs, strict=True)
        gradients = torch.autograd.grad(
            outputs, values[count:], given, create_graph=create_graph, allow_unused=True
        )
        for index, position in enumerate(self.own_results):
            _divert(values[position], diverted, index)
        return gradients

    def with_history(
        self,
        tape: Tape,
        kept: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        values: Sequence[Any],
    ) -> Sequence[Any]:
        """`values` are the gradients that the compiled backward of an outdated tape gave."""
        inputs = self._inputs(tape, kept)
        if self.vjp is None:
            return _WithoutDerivative.apply(len(values), *values, *inputs, *cotangents)
        self.on_use()
        with tape.replaying():
            found = self.vjp()(tape.symbols, [*tape.arguments, *inputs, *cotangents])
        return list(map(links.with_data, found[len(cotangents) :], values))

    def _inputs(self, tape: Tape, kept: Sequence[Tensor]) -> Sequence[Tensor]:
        others = iter(kept)
        return [
            next(others) if index is None else tape.arguments[index] for index in self.arguments
        ]


def _is_close(old: Tensor, new: Tensor) -> bool:
    if old.is_meta or old.is_set_to(new) or torch.equal(old, new):
        return True
    if not (old.is_floating_point() or old.is_complex()):
        return bool((old != new).sum() <= _MAX_FLIPS * old.numel())
    tolerance = min(64 * torch.finfo(old.dtype).eps, 0.03)
    wide = torch.promote_types(old.dtype, torch.float32)
    old, new = (x.to(wide).nan_to_num(0, 0, 0) for x in (old, new))
    return bool((old - new).abs().sum() <= tolerance * old.abs().sum())


def _divert(result: Tensor, diverted: dict[int, Tensor], index: int) -> None:
    """Send what later reaches a replayed result to the real one, where the caller's hooks are."""
    position = result.output_nr

    def take(grads: tuple[Any, ...]) -> tuple[Any, ...]:
        diverted[index] = grads[position]
        return *grads[:position], None, *grads[position + 1 :]

    assert result.grad_fn is not None
    result.grad_fn.register_prehook(take)


class _Junction(torch.autograd.Function):
    """Runs after all the nodes of a replay, and hands on what `_divert` has taken from them."""

    @staticmethod
    def forward(ctx: Any, diverted: dict[int, Tensor], count: int, *tensors: Tensor) -> Any:
        ctx.diverted, ctx.results = diverted, range(len(tensors) - count)
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, None, *grads, *(ctx.diverted.pop(index, None) for index in ctx.results)


class _WithoutDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> Any:
        return tuple(x.detach() for x in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(
            "this gradient cannot be differentiated, since a pass changed its code after autodiff; "
            "explain().remarks says why. Move the pass, or declare keeps_values=True"
        )
