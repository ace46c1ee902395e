"""Gradients that a node's own backward cannot give: with a history, in a batch, or op by op."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import attrs
import torch
from torch import Tensor

from fulgurite.runtime import links, transforms
from fulgurite.runtime.tape import Rerun, Tape, out_of_sight
from fulgurite.runtime.transforms import Split, Symbols, Transformable, by_pytorch
from fulgurite.torch_internals import levels


class NodeFunction(Protocol):
    # Takes the tape's arguments, and a history for each other input. Returns the node's results.
    @property
    def function(self) -> Transformable: ...

    def recovery(self, symbols: Symbols, split: Split) -> Transformable | str:
        """Gives the residuals of a split of that: from the saved values, or else as it would."""
        ...


class Kept(NamedTuple):
    """What a node has of one call."""

    symbols: Symbols
    # None unless the node has to run forward again.
    tape: Tape | None
    histories: Sequence[Tensor]
    saved: Sequence[Any]
    # With the history of the real ones.
    own_results: Sequence[Tensor]


@attrs.frozen
class Replay:
    """That of one autograd node. Its functions are derived when they are first needed."""

    node: Callable[[], NodeFunction]
    # From the tape's arguments, all histories and the cotangents to the results and the gradients.
    vjp: Callable[[], Transformable] | None
    # Whether a pass has changed the compiled functions, so that `node` no longer matches.
    is_outdated: bool
    # None if the residuals follow from the saved values.
    rerun: Rerun | None
    # For each input, its position among the tape's arguments, if it is one.
    arguments: Sequence[int | None]
    argument_count: int
    # The positions of the results that eager's backward would read.
    own_results: Sequence[int]

    def histories(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """What a node keeps of the inputs that it has on no tape. The graph holds a leaf anyway."""
        if self.rerun is not None:
            inputs = [x for x, at in zip(inputs, self.arguments, strict=False) if at is None]
        return [x if x.is_leaf else links.history_of(x) for x in inputs]

    def _inputs(self, kept: Kept) -> Sequence[Tensor]:
        if kept.tape is None:
            return kept.histories
        others, arguments = iter(kept.histories), kept.tape.arguments
        return [next(others) if at is None else arguments[at] for at in self.arguments]

    def gradients(
        self, kept: Kept, cotangents: Mapping[int, Tensor], is_wanted: Sequence[bool]
    ) -> Sequence[Any] | str:
        """Or why there are none."""
        node, symbols, others = self.node(), kept.symbols, itertools.count(self.argument_count)
        inputs = [next(others) if at is None else at for at in self.arguments]
        known = dict(enumerate(kept.tape.arguments if kept.tape else ()))
        known.update(zip(inputs, self._inputs(kept), strict=True))
        arguments = list(map(known.get, range(next(others))))
        # The caller may have frozen an input since forward.
        wrt = transforms.requiring_grad(node.function, arguments)
        wanted = tuple(at for at, flag in zip(inputs, is_wanted, strict=True) if flag and at in wrt)
        has_history = torch.is_grad_enabled()
        create_graph = has_history or levels.has_dual_level()
        if isinstance(split := node.function.split(symbols, wrt, create_graph=create_graph), str):
            if kept.tape is None:
                return split
            everything = dict(enumerate(arguments))
            with out_of_sight(kept.tape):
                found = by_pytorch(node.function, symbols, everything, cotangents, wanted, split)
            return list(map(found.get, inputs))
        if isinstance(recovery := node.recovery(symbols, split), str):
            return recovery
        with out_of_sight(kept.tape):
            values = recovery.run(symbols, arguments if kept.tape else kept.saved)
            residuals = dict(zip(split.residuals, values, strict=True))
            if has_history:
                residuals = self._with_histories(split, kept, arguments, residuals)
        given = {index: grad for index, grad in cotangents.items() if index in split.varying}
        found = transforms.gradients(split, symbols, residuals, given, wanted)
        return found if isinstance(found, str) else list(map(found.get, inputs))

    def _with_histories(
        self, split: Split, kept: Kept, histories: Sequence[Any], residuals: Mapping[int, Any]
    ) -> dict[int, Any]:
        count, arguments = len(histories), list(histories)
        for at in filter(residuals.__contains__, range(count)):
            x = residuals[at]
            arguments[at] = links.with_data(histories[at], x) if at in split.wrt else x
        last = max((*residuals, *(count + index for index in split.varying)), default=0)
        results = [residuals.get(at) for at in range(count, last + 1)]
        values = arguments + transforms.attach(
            levels.PLAIN, split, kept.symbols, arguments, results
        )
        # What later reaches one of the node's results has to pass the caller's hooks on it.
        for index, history in zip(self.own_results, kept.own_results, strict=True):
            if count + index in residuals:
                values[count + index] = links.with_data(history, residuals[count + index])
        return {at: values[at] for at in residuals}

    def with_history(
        self, kept: Kept, cotangents: Sequence[Tensor], values: Sequence[Any], reason: str
    ) -> Sequence[Any]:
        """For gradients from the compiled backward. `reason` is why they may have no derivative."""
        inputs = self._inputs(kept)
        if self.vjp is None or kept.tape is None:
            return _WithoutDerivative.apply(reason, len(values), *values, *inputs, *cotangents)
        with out_of_sight(kept.tape):
            arguments = [*kept.tape.arguments, *inputs, *cotangents]
            found = transforms.call(self.vjp(), kept.symbols, arguments)
        return list(map(links.with_data, found[len(cotangents) :], values))


class _WithoutDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reason: str, count: int, *tensors: Tensor) -> Any:
        ctx.reason = reason
        return tuple(x.detach() for x in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(f"this gradient cannot be differentiated: {ctx.reason}")
