"""Gradients that a node's own backward cannot give: with a history, in a batch, or op by op."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor

from fulgurite.runtime import links, transforms
from fulgurite.runtime.functions import Function
from fulgurite.runtime.tape import Tape
from fulgurite.runtime.transforms import Split, Symbols, Transformable
from fulgurite.torch_internals import levels

# Where two runs may differ, as by atomic sums or another algorithm of cuDNN: the fraction of a mask
# or of indices that may flip, and a float's error beside its own and the mean magnitude.
_MAX_FLIPS, _MAX_ERROR, _MAX_HALF_ERROR = 1e-3, 4e-3, 3e-2
# Hooks on saved tensors may compress them to eight bits.
_MAX_HOOKED_ERROR = 1 / 8


class NodeFunction(Protocol):
    # Takes the tape's arguments, and a history for each other input. Returns the node's results.
    @property
    def function(self) -> Transformable: ...

    def residuals(self, symbols: Symbols, split: Split) -> Transformable | str:
        """From the same arguments to the residuals of a split of that."""
        ...


@attrs.frozen
class Replay:
    """That of one autograd node. Its functions are derived when they are first needed."""

    node: Callable[[], NodeFunction]
    # From the tape's arguments, all histories and the cotangents to the results and the gradients.
    vjp: Callable[[], Transformable] | None
    # Whether a pass has changed the compiled functions, so that `node` no longer matches.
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
        cotangents: Mapping[int, Tensor],
        is_wanted: Sequence[bool],
    ) -> Sequence[Any] | str:
        """`kept` is what `histories` gave, and `own_results` have the history of the real ones."""
        node, symbols, arguments = self.node(), tape.symbols, [*tape.arguments, *kept]
        # The caller may have frozen an input since forward.
        wrt = transforms.requiring_grad(node.function, arguments)
        others = iter(range(len(tape.arguments), len(arguments)))
        inputs = [next(others) if index is None else index for index in self.arguments]
        wanted = tuple(x for x, flag in zip(inputs, is_wanted, strict=True) if flag and x in wrt)
        has_history = torch.is_grad_enabled()
        create_graph = has_history or levels.has_dual_level()
        if isinstance(split := node.function.split(symbols, wrt, create_graph=create_graph), str):
            return split
        if isinstance(recovery := node.residuals(symbols, split), str):
            return recovery
        with tape.replaying():
            residuals = dict(zip(split.residuals, recovery.run(symbols, arguments), strict=True))
            if has_history:
                residuals = self._with_histories(split, symbols, arguments, residuals, own_results)
        given = {index: grad for index, grad in cotangents.items() if index in split.varying}
        found = transforms.gradients(split, symbols, residuals, given, wanted)
        return found if isinstance(found, str) else list(map(found.get, inputs))

    def _with_histories(
        self,
        split: Split,
        symbols: Symbols,
        arguments: Sequence[Any],
        residuals: Mapping[int, Any],
        own_results: Sequence[Tensor],
    ) -> dict[int, Any]:
        count = len(arguments)
        last = max((*residuals, *(count + index for index in split.varying)), default=0)
        results = [residuals.get(index) for index in range(count, last + 1)]
        values = [*arguments, *transforms.attach(levels.PLAIN, split, symbols, arguments, results)]
        # What later reaches one of the node's results has to pass the caller's hooks on it.
        for index, history in zip(self.own_results, own_results, strict=True):
            if count + index in residuals:
                values[count + index] = links.with_data(history, residuals[count + index])
        return {index: values[index] for index in residuals}

    def with_history(
        self,
        tape: Tape,
        kept: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        values: Sequence[Any],
        reason: str | None,
    ) -> Sequence[Any]:
        """For gradients from the compiled backward. `reason` is why they have no derivative."""
        others = iter(kept)
        inputs = [next(others) if at is None else tape.arguments[at] for at in self.arguments]
        if self.vjp is None:
            return _WithoutDerivative.apply(reason, len(values), *values, *inputs, *cotangents)
        with tape.replaying():
            arguments = [*tape.arguments, *inputs, *cotangents]
            found = transforms.call(self.vjp(), tape.symbols, arguments)
        return list(map(links.with_data, found[len(cotangents) :], values))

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


class _WithoutDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reason: str, count: int, *tensors: Tensor) -> Any:
        ctx.reason = reason
        return tuple(x.detach() for x in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(f"this gradient cannot be differentiated: {ctx.reason}")
