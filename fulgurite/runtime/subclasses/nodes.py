"""The autograd nodes of a graph whose gradients may be subclasses.

They join the caller's own tensors. Each runs a node that @main has attached between carriers:
plain tensors without data, one for each leaf of a cotangent or of a gradient.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from fulgurite import torch_internals as internals
from fulgurite.runtime.links import linked_alias
from fulgurite.runtime.memory import conform
from fulgurite.runtime.subclasses.cotangents import SeenCotangents
from fulgurite.runtime.subclasses.parts import Part
from fulgurite.runtime.subclasses.rerun import Recipe, Rerun
from fulgurite.runtime.subclasses.specs import Spec, Symbols
from fulgurite.torch_internals import engine, levels, subclasses


class Link(NamedTuple):
    """One leaf of a cotangent that goes from node to node, and that the caller cannot see."""

    number: int


# The position of a tensor that the caller sees, or a link.
Place = int | Link


@attrs.frozen
class Node:
    # The cotangents that it was traced for, and the gradients that it then gives.
    takes: Mapping[Place, Spec]
    gives: Mapping[Place, Spec]
    part: Part
    # The only set of `takes` that it is right for. None if zeros may stand for any that is absent.
    needs: Set[Place] | None

    @property
    def inputs(self) -> list[Place]:
        return [*self.gives, *(at for at in self.part.reaches if at not in self.gives)]


@attrs.frozen
class Backward:
    # Each comes before those that take its results.
    nodes: Sequence[Node]
    # For each input that gets a new history, the position that stands for it after the graph.
    dirty: Mapping[int, int]
    # Those of the results with a history, and of the inputs with a new one.
    specs: Mapping[int, Spec]
    recipe: Recipe
    seen: SeenCotangents

    @functools.cached_property
    def carried(self) -> list[Spec]:
        """The leaves of all gradients. Their carriers are the last arguments of @main."""
        return [leaf for node in self.nodes for x in node.gives.values() for leaf in x.leaves()]

    @functools.cached_property
    def has_links(self) -> bool:
        return any(isinstance(at, Link) for node in self.nodes for at in node.gives)

    def attach(
        self,
        known: list[Any],
        sources: Sequence[Tensor],
        sinks: Sequence[Tensor],
        rerun: Rerun,
        symbols: Symbols,
    ) -> None:
        """Give the results among `known` their histories. @main has joined the carriers."""
        starts, ends, passes = iter(sources), iter(sinks), dict[int, _Pass]()
        tensors: dict[Place, Any] = dict(enumerate(known))
        written: dict[Place, Tensor] = {
            after: known[before] for before, after in self.dirty.items()
        }
        with torch.enable_grad():
            for before, after in self.dirty.items():
                tensors[before] = linked_alias(known[before])
                tensors[after] = known[before].detach()
            for node in self.nodes:
                gives, takes = _dealt(node.gives, starts), _dealt(node.takes, ends)
                data = [
                    takes[at][0].detach() if isinstance(at, Link) else tensors[at] for at in takes
                ]
                state = _State(self, node, gives, takes, rerun, symbols, passes)
                results = _attach((state, data), *map(tensors.get, node.inputs))
                for at, y in zip(takes, results, strict=True):
                    tensors[at] = _give_history(written[at], y) if at in written else y
        known[:] = (known[at] if at in self.dirty else tensors[at] for at in range(len(known)))


def _dealt(specs: Mapping[Place, Spec], carriers: Any) -> dict[Place, list[Tensor]]:
    return {at: list(itertools.islice(carriers, len(x.leaves()))) for at, x in specs.items()}


@attrs.define
class _Pass:
    """What the nodes of one call have done so far in one backward."""

    # The results that have got a cotangent.
    used: set[int] = attrs.Factory(set)
    # Those cotangents from which links have followed. Eager can start only from these.
    cotangents: dict[int, Tensor] = attrs.Factory(dict)
    # The links that are absent since their node has run in eager.
    withheld: set[Place] = attrs.Factory(set)


class _State(NamedTuple):
    backward: Backward
    node: Node
    gives: Mapping[Place, Sequence[Tensor]]
    takes: Mapping[Place, Sequence[Tensor]]
    rerun: Rerun
    symbols: Symbols
    passes: dict[int, _Pass]

    def gradients(self, cotangents: Mapping[Place, Tensor]) -> Mapping[Any, Tensor]:
        node, so_far = self.node, self._running_pass()
        own = {at: x for at, x in cotangents.items() if not isinstance(at, Link)}
        links = {at for at in node.gives if isinstance(at, Link)}
        so_far.used.update(own)
        so_far.cotangents.update(own if links else {})
        with subclasses.without_overrides():
            leaves = {
                at: node.takes[at].take_apart(x, self.symbols) for at, x in cotangents.items()
            }
        odd = {at: x for at, x in own.items() if leaves[at] is None}
        if (reason := self._obstacle(cotangents.keys(), odd, so_far)) is None:
            return self._compiled(leaves)
        so_far.withheld |= links
        earlier = {at: x for at, x in so_far.cotangents.items() if at in node.part.results}
        return self.rerun.gradients(earlier | own, node.part, reason)

    def lacks_a_link(self) -> bool:
        so_far = self.passes.get(engine.running_pass())
        return so_far is not None and not so_far.withheld.isdisjoint(self.takes)

    def _running_pass(self) -> _Pass:
        if not self.backward.has_links:
            return _Pass()
        if (number := engine.running_pass()) not in self.passes:
            self.passes[number] = _Pass()
            engine.after_this_pass(functools.partial(self.passes.pop, number))
        return self.passes[number]

    def _obstacle(self, given: Set[Place], odd: Mapping[int, Tensor], so_far: _Pass) -> str | None:
        """Why the node has to run in eager. The next trace learns of it."""
        if torch.is_grad_enabled() or levels.has_dual_level():
            return "its backward has subclasses, and is itself differentiated"
        specs, seen, reason = self.backward.specs, self.backward.seen, None
        withheld = so_far.withheld.intersection(self.takes)
        if withheld:
            reason = "a later part of its backward has run in eager"
        if self.node.needs not in (None, given | withheld):
            results = {*self.node.part.results}
            groups = results & so_far.used, results - so_far.used
            seen.note_use(*({[*specs].index(at) for at in group} for group in groups))
            reason = "its backward was traced for the cotangents of other results"
        for at, x in odd.items():
            seen.note([*specs].index(at), specs[at], x)
            reason = f"its backward was traced for another cotangent than this {_name(x)}"
        return reason

    def _compiled(self, cotangents: Mapping[Place, Any]) -> dict[Place, Tensor]:
        sources = [x for carriers in self.gives.values() for x in carriers]
        if not sources:
            return {}
        sinks = [y for at in cotangents for y in self.takes[at]]
        given = [x for leaves in cotangents.values() for x in leaves]
        keep = internals.backward_keeps_graph()
        found = torch.autograd.grad(sinks, sources, given, retain_graph=keep)
        holders, remaining = Counter(x.data_ptr() for x in (*given, *found)), iter(found)
        with subclasses.without_overrides():
            return {at: self._built(x, remaining, holders) for at, x in self.node.gives.items()}

    def _built(self, spec: Spec, found: Iterator[Tensor], holders: Counter[int]) -> Tensor:
        if spec.kind is None:
            return next(found)
        # A wrapper's own strides stand for those of its leaves.
        leaves = (conform(next(found), leaf.extents(self.symbols)[1]) for leaf in spec.leaves())
        # Autograd takes a new wrapper for `.grad` as it is, and later adds to it in place.
        own = (x.clone() if holders[x.data_ptr()] > 1 else x for x in leaves)
        return spec.build(own, self.symbols)


def _name(x: Tensor) -> str:
    placements = getattr(x, "placements", None)
    return type(x).__name__ + (f" with {placements}" if placements else "")


class CompiledWithSubclasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.state, results = given
        ctx.set_materialize_grads(False)
        # A plain result may be a view that @main has taken, of a result that has no history.
        return tuple(y if subclasses.is_wrapper_subclass(y) else y.detach() for y in results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        state: _State | None = ctx.state
        if all(grad is None for grad in grads) and not (state and state.lacks_a_link()):
            return (None,) * len(ctx.needs_input_grad)
        if state is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time; give the first backward "
                "retain_graph=True"
            )
        if not internals.backward_keeps_graph():
            ctx.state = None
        pairs = zip(state.takes, grads, strict=True)
        found = state.gradients({at: grad for at, grad in pairs if grad is not None})
        return None, *map(found.get, state.node.inputs)


class _NewHistory(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, history: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, grads[0]


_attach = internals.plain_apply(CompiledWithSubclasses)
_give_history = internals.plain_apply(_NewHistory)
