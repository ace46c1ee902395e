"""Gradients for cotangents that the compiled backward was not traced for.

What a subclass makes of backward's ops depends on the class and metadata of each cotangent, and
only eager can tell. So forward runs again there, on the inputs that each call keeps.
"""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from fulgurite import torch_internals as internals
from fulgurite.runtime.generators import GeneratorStates
from fulgurite.runtime.links import linked_alias, with_data
from fulgurite.runtime.subclasses.parts import Gradients, Part
from fulgurite.runtime.tape import out_of_sight

# Runs the graph on its inputs, and notes the reason.
InEager = Callable[[Sequence[Any], str], Sequence[Any]]


@attrs.frozen
class Recipe:
    """What all calls of a graph have in common."""

    # How many inputs it is passed, and how many positions come before its results.
    passed: int
    first_result: int
    # The inputs that it writes to, and for each with a new history, the position of that.
    written: Collection[int]
    dirty: Mapping[int, int]
    # For each base that the graph does not return, the position of a view of it.
    bases: Mapping[int, int]
    # Those whose generators it uses.
    devices: Sequence[torch.device]
    grad_mode: bool
    # The dtype for each kind of device on which autocast is enabled.
    autocast: Mapping[str, torch.dtype]
    # Dynamo's form of a custom Function has wrong second derivatives.
    can_create_graph: bool

    def keep(self, inputs: Sequence[Any], in_eager: InEager) -> "Rerun":
        with torch.enable_grad():
            kept = list(map(_kept, inputs[: self.passed]))
        copies = {at: inputs[at].detach().clone() for at in self.written if at < self.passed}
        read = [x for at, x in enumerate(kept) if isinstance(x, Tensor) and at not in copies]
        versions, states = internals.versions_of(read), GeneratorStates(self.devices)
        return Rerun(self, kept, copies, read, versions, states, in_eager)


def _kept(x: Any) -> Any:
    """The tensor itself would make a cycle once the caller wrote `x += program(x)`."""
    if not isinstance(x, Tensor) or isinstance(x, torch.nn.Parameter):
        return x
    return x.detach() if not x.requires_grad else x if x.is_leaf else linked_alias(x)


@attrs.frozen
class Rerun:
    _recipe: Recipe
    _inputs: Sequence[Any]
    _copies: Mapping[int, Tensor]
    _read: Sequence[Tensor]
    _versions: Sequence[int]
    generators: GeneratorStates
    _in_eager: InEager

    def gradients(self, cotangents: Mapping[int, Tensor], part: Part, reason: str) -> Gradients:
        """What one part gives. `cotangents` are the whole ones of results that it reaches."""
        if refusal := self._refusal(torch.is_grad_enabled()):
            raise RuntimeError(f"a compiled graph has to run again, since {reason}, but {refusal}")
        tensors = self._forward(reason)
        inputs = filter(_has_grad, map(tensors.__getitem__, range(self._recipe.passed)))
        return part.gradients(tensors, {x.grad_fn for x in inputs}, cotangents)

    def _refusal(self, create_graph: bool) -> str | None:
        if internals.versions_of(self._read) != self._versions:
            return "one of its inputs has been modified by an inplace operation"
        if any(at >= self._recipe.passed for at in self._recipe.written):
            return "it writes to a tensor that it holds"
        if create_graph and not self._recipe.can_create_graph:
            return "it has a custom Function; exclude that with torch.compiler.disable"
        return None

    def _forward(self, reason: str) -> dict[int, Any]:
        """The inputs as they were before it, and its results."""
        recipe = self._recipe
        with out_of_sight(self), internals.modes_restored(), contextlib.ExitStack() as stack:  # pyright: ignore
            # Aliases keep the caller's hooks, and any paths between the inputs, out of it.
            before = [linked_alias(x) if _has_grad(x) else x for x in self._inputs]
            given = list(before)
            for at, copy in self._copies.items():
                given[at] = with_data(before[at], copy.clone())
            for device, dtype in recipe.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            torch.set_grad_enabled(recipe.grad_mode)
            results = self._in_eager(given, reason)
        after = {position: given[at] for at, position in recipe.dirty.items()}
        after |= enumerate(results, recipe.first_result)
        after |= {at: internals.view_base(after[view]) for at, view in recipe.bases.items()}
        return dict(enumerate(before)) | after


def _has_grad(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad
