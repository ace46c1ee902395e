"""Gradients that need a history, as under `create_graph=True`: forward runs again in autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from fulgurite.runtime import links
from fulgurite.runtime.functions import Function
from fulgurite.runtime.tape import Tape

# Where two runs may differ, as by atomic sums or another algorithm of cuDNN: the fraction of a mask
# or of indices that may flip, and a float's error beside its own and the mean magnitude.
_MAX_FLIPS, _MAX_ERROR, _MAX_HALF_ERROR = 1e-3, 4e-3, 3e-2
# Hooks on saved tensors may compress them to eight bits.
_MAX_HOOKED_ERROR = 1 / 8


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
    # Whether that gives the same bits at every run.
    is_deterministic: bool
    # A dispatch mode is not reason enough to repeat a custom op, which may have effects.
    has_custom_op: bool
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
            pairs = ((old, new) for old, new in zip(saved, again, strict=True) if new is not None)
            if all(self._agree(old, new, tape.was_hooked) for old, new in pairs):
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
        # The caller may have frozen an input since forward.
        wanted = [x for x in values[count:] if x.requires_grad]
        pairs = zip(values, cotangents, strict=False)
        seeds = [(y, grad) for y, grad in pairs if grad is not None and y.requires_grad]
        if not wanted or not seeds:
            return [None] * len(inputs)
        outputs, given = zip(*seeds, strict=True)
        found = torch.autograd.grad(
            outputs, wanted, given, create_graph=create_graph, allow_unused=True
        )
        for index, position in enumerate(self.own_results):
            _divert(values[position], diverted, index)
        return list(map(dict(zip(wanted, found, strict=True)).get, values[count:]))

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

    def _agree(self, old: Tensor, new: Tensor, was_hooked: bool) -> bool:
        if old.is_meta or old.is_set_to(new) or torch.equal(old, new):
            return True
        is_exact = self.is_deterministic and not was_hooked
        if not (old.is_floating_point() or old.is_complex()):
            return not is_exact and bool((old != new).sum() <= _MAX_FLIPS * old.numel())
        error = _MAX_HALF_ERROR if old.itemsize < 4 else _MAX_ERROR
        error = 0 if is_exact else _MAX_HOOKED_ERROR if was_hooked else error
        old, new = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (old, new))
        typical = old.abs().nan_to_num(0, 0).mean().item()
        return torch.allclose(new, old, error, error * typical, equal_nan=True)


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
