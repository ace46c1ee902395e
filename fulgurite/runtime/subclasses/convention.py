"""Takes a graph's inputs apart, and puts its results together.

A position counts the graph's inputs, then the tensors that it holds, and then its results.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from fulgurite import torch_internals as internals
from fulgurite.runtime.artifact import Artifact, Convention
from fulgurite.runtime.subclasses.nodes import Backward
from fulgurite.runtime.subclasses.rerun import InEager
from fulgurite.runtime.subclasses.specs import Spec, Symbols, View
from fulgurite.torch_internals import subclasses


@attrs.frozen
class SubclassConvention:
    # For each input, the way to each of its leaves. Those are the first arguments of @main.
    paths: Sequence[Sequence[str]]
    # For each result: how it is built, or the position of the same tensor. None if @main gives it.
    results: Sequence[Spec | View | int | None]
    # How many of those the graph returns. The others are the bases of views.
    count: int
    # The inputs whose versions the graph changes by an op on a wrapper.
    written: Sequence[int]
    # The wrappers that have a leaf which autograd saves, with the ways to their leaves.
    watched: Mapping[int, Sequence[str]]
    # None if autograd sees no subclass, so that the results of @main have their own histories.
    backward: Backward | None
    # The arguments of @main that a collective may still be writing.
    in_flight: Sequence[int]

    def arguments(self, inputs: Sequence[Any], convention: Convention) -> list[Any]:
        """Those of @main: the leaves, and then the carriers."""
        pairs = zip(inputs, self.paths, strict=True)
        leaves = [subclasses.as_plain(subclasses.leaf_at(x, y)) for x, ys in pairs for y in ys]
        for position in self.in_flight:
            internals.wait_for(leaves[position])
        if self.backward is None:
            return leaves
        symbols = convention.symbols(leaves)
        return leaves + [spec.carrier(symbols) for spec in self.backward.carried]


class SubclassCall:
    def __init__(
        self,
        convention: SubclassConvention,
        inputs: Sequence[Any],
        artifact: Artifact,
        in_eager: InEager,
    ) -> None:
        self._convention, self._artifact, self._in_eager = convention, artifact, in_eager
        self._inputs = list(map(subclasses.as_plain, inputs))
        self.arguments = convention.arguments(self._inputs, artifact.convention)
        self._carriers = self.arguments[sum(map(len, convention.paths)) :]

    def refusal(self) -> str | None:
        """Why this call has to run in eager."""
        backward = self._convention.backward
        for x in (self._inputs[position] for position in (backward.dirty if backward else ())):
            if internals.view_base(x) is not None or (x.requires_grad and x.is_leaf):
                return "it has subclasses, and writes to a view or a leaf that requires grad"
        return None

    def run(self, arguments: list[Any]) -> Sequence[Any]:
        convention, inputs, backward = self._convention, self._inputs, self._convention.backward
        symbols = self._artifact.convention.symbols(arguments)
        with subclasses.without_overrides():
            rerun = backward and backward.recipe.keep(inputs, self._in_eager)
            returned = iter(self._artifact.run(arguments))
            known = [*inputs, *(_built(result, returned, symbols) for result in convention.results)]
            torch.autograd.graph.increment_version([inputs[at] for at in convention.written])
            if backward and rerun:
                backward.attach(known, self._carriers, list(returned), rerun, symbols)
            if convention.watched:
                wrappers = [(known[at], paths) for at, paths in convention.watched.items()]
                _watch(wrappers, known[len(inputs) :], inputs)
            for position, result in enumerate(convention.results, len(inputs)):
                if isinstance(result, View):
                    known[position] = result.take(known[result.base], symbols)
                elif isinstance(result, int):
                    known[position] = known[result]
        return known[len(inputs) :][: convention.count]


def _built(result: Spec | View | int | None, returned: Iterator[Any], symbols: Symbols) -> Any:
    """None for what follows from another tensor, once that has its history."""
    if isinstance(result, Spec):
        return result.build(returned, symbols)
    return next(returned) if result is None else None


def _watch(
    wrappers: Sequence[tuple[Tensor, Sequence[str]]], results: Sequence[Any], inputs: Sequence[Any]
) -> None:
    """Backward checks the versions of leaves, which an op on their wrapper does not change."""
    # One with a history could come to hold the hook that holds it.
    held = [x if x.is_leaf else x.detach() for x, _ in wrappers]
    own = ([subclasses.leaf_at(x, path) for path in paths] for x, paths in wrappers)
    watches = [*zip(held, internals.versions_of(held), own, strict=True)]
    given = set(map(id, inputs))
    nodes = {y.grad_fn for y in results if isinstance(y, Tensor) and id(y) not in given}
    for node in filter(None, nodes):
        node.register_prehook(functools.partial(_pass_on_versions, list(watches)))


@torch.compiler.disable
def _pass_on_versions(watches: list[tuple[Tensor, int, list[Tensor]]], _: Any) -> None:
    with subclasses.without_overrides():
        for x, version, leaves in watches:
            if internals.version_of(x) != version:
                torch.autograd.graph.increment_version(leaves)
    if not internals.backward_keeps_graph():
        watches.clear()
