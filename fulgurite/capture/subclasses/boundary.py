"""Between the inputs and results of a graph, and the plain tensors that @main has for them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from xdsl.ir import Block

from fulgurite import torch_internals as internals
from fulgurite.capture.inputs import Symbols, bound_tensors
from fulgurite.capture.interpreter import GraphRecorder
from fulgurite.capture.subclasses.backward import BackwardRecorder
from fulgurite.capture.subclasses.dispatch import SeenByAutograd
from fulgurite.capture.subclasses.specs import spec_of
from fulgurite.dialects.torch.random import generator_devices
from fulgurite.ir import functions
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.value import Value
from fulgurite.runtime.subclasses.convention import SubclassConvention
from fulgurite.runtime.subclasses.cotangents import SeenCotangents
from fulgurite.runtime.subclasses.nodes import Backward
from fulgurite.runtime.subclasses.rerun import Recipe
from fulgurite.runtime.subclasses.specs import Spec, View
from fulgurite.torch_internals import dtensor, subclasses
from fulgurite.torch_internals.subclasses import is_wrapper_subclass


class Boundary:
    """Positions are those of `SubclassConvention`."""

    def __init__(
        self, graph: fx.GraphModule, examples: Sequence[Any], graphs: GraphRecorder
    ) -> None:
        self._graph, self._graphs, self._recorder = graph, graphs, graphs.recorder
        self._passed, self._examples = len(examples), [*examples, *bound_tensors(graph)]
        self._paths = list(map(subclasses.leaf_paths, self._examples))
        has_others = subclasses.has_subclass(map(type, self._examples)) or [] in self._paths
        self.has_subclasses = has_others or self._recorder.follows_autograd
        self._results: list[Spec | View | int | None] = []
        self._backward: Backward | None = None
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        self._modes = torch.is_grad_enabled(), {x: torch.get_autocast_dtype(x) for x in devices}

    def inputs(self, leaves: Sequence[Any], symbols: Symbols) -> list[Any]:
        """The fakes on which the graph runs, and then those of the tensors that it holds."""
        nodes, remaining = self._graph.graph.find_nodes(op="placeholder"), iter(leaves)
        traced = [*(x.meta["example_value"] for x in nodes), *self._examples[self._passed :]]
        self._inputs: list[Any] = []
        for x, fake, paths in zip(self._examples, traced, self._paths, strict=True):
            if is_wrapper_subclass(x):
                x = self._wrapper(x, spec_of(x, symbols.size, fake), remaining)
            elif paths:
                x = next(remaining)
                if self._recorder.follows_autograd and isinstance(x, Tensor):
                    self._give_history(x, self._examples[len(self._inputs)])
            self._inputs.append(x)
        tensors = {at: x for at, x in enumerate(self._inputs) if isinstance(x, Tensor)}
        self._before = {at: (internals.version_of(x), x.grad_fn) for at, x in tensors.items()}
        self._contents = {at: _contents(x) for at, x in tensors.items() if is_wrapper_subclass(x)}
        return self._inputs

    def _wrapper(self, example: Tensor, spec: Spec, leaves: Any) -> Tensor:
        own = [next(leaves) for _ in spec.leaves()]
        for leaf, real in zip(own, subclasses.leaves([example]), strict=True):
            if self._recorder.follows_autograd:
                leaf.requires_grad = real.requires_grad
        with torch.no_grad():
            x = spec.build(iter(own), self._recorder.fakes)  # pyright: ignore[reportArgumentType]
        if list(map(id, subclasses.leaves([x]))) != list(map(id, own)):
            raise Unsupported(f"a {type(x).__name__} is not rebuilt around the tensors it is given")
        self._give_history(x, example)
        return x

    def _give_history(self, x: Tensor, example: Tensor) -> None:
        x.requires_grad = example.requires_grad and example.is_leaf
        if not example.is_leaf:
            with torch.enable_grad():
                _Computed.apply(x, _ANCHOR)

    def results(self, outputs: Sequence[Any]) -> list[Any]:
        """What @main returns for them, apart from carriers."""
        for position, contents in self._contents.items():
            if _contents(x := self._inputs[position]) != contents:
                raise Unsupported(f"it changes the metadata or attributes of a {type(x).__name__}")
        self._known = [*self._inputs, *outputs]
        visible = set(map(id, self._known))
        bases = self._shared_bases(outputs, visible)
        self._known += {id(x): x for x in bases.values() if id(x) not in visible}.values()
        self._count, leaves = len(outputs), list[Any]()
        first = {id(x): at for at, x in reversed(list(enumerate(self._known)))}
        for position, y in list(enumerate(self._known))[len(self._inputs) :]:
            result: Spec | View | int | None = None
            if not self._is_built_outside(y):
                leaves.append(y)
            elif first[id(y)] < position:
                result = first[id(y)]
            elif y.requires_grad and not self._recorder.follows_autograd:
                raise SeenByAutograd(y)
            elif (base := bases.get(id(y))) is not None:
                result = self._recorder.outer_views.of(y, base, first[id(base)], visible)
            else:
                result = spec_of(y, self._recorder.fakes.size)
                leaves += (x.detach() if x.requires_grad else x for x in subclasses.leaves([y]))
            self._results.append(result)
        return leaves

    def _is_built_outside(self, y: Any) -> bool:
        has_history = self._recorder.follows_autograd and isinstance(y, Tensor) and y.requires_grad
        return has_history or is_wrapper_subclass(y)

    def _shared_bases(self, outputs: Sequence[Any], visible: set[int]) -> dict[int, Tensor]:
        """By the id of each view whose base the caller reaches by another tensor too."""
        built = {id(y): y for y in outputs if self._is_built_outside(y)}
        base_of = self._recorder.outer_views.base_of
        bases = {at: x for at, y in built.items() if (x := base_of(y, visible)) is not None}
        counts = Counter([*{*built, *map(id, self._inputs)}, *map(id, bases.values())])
        return {at: x for at, x in bases.items() if counts[id(x)] > 1}

    def _results_of(self, kind: type) -> dict[int, Any]:
        found = enumerate(self._results, len(self._inputs))
        return {position: x for position, x in found if isinstance(x, kind)}

    def record_backward(self, seen: SeenCotangents) -> list[Value]:
        """The carriers that @main returns. It gets further arguments for the others."""
        inputs, known = self._inputs, self._known
        results = {at: known[at] for at in self._results_of(Spec) if known[at].requires_grad}
        changed = [at for at, (_, node) in self._before.items() if inputs[at].grad_fn is not node]
        dirty = {at: position for position, at in enumerate(changed, len(self._known))}
        results |= {position: inputs[at] for at, position in dirty.items()}
        if not results:
            return []
        if any(y.is_leaf for y in results.values()):
            raise Unsupported("it has subclasses, and returns a new leaf that requires grad")
        starts = (x for x in self._before.items() if x[0] < self._passed)
        edges = {id(node or inputs[at]): at for at, (_, node) in starts}
        recorder = BackwardRecorder(self._recorder, results, edges, seen)
        if any(recorder.passes(known[at].grad_fn) for at in self._results_of(View)):
            raise Unsupported("it has subclasses, and returns a view that it also computes with")
        nodes, carriers = recorder.record()
        self._backward = Backward(nodes, dirty, recorder.specs, self._recipe(dirty), seen)
        return carriers

    def _recipe(self, dirty: dict[int, int]) -> Recipe:
        recorder, main = self._recorder, self._recorder.builder.place
        assert isinstance(main, Block)
        written = [
            at
            for at in self._before
            if any(recorder.slot(x).memory.writes for x in subclasses.leaves([self._inputs[at]]))
        ]
        graphs = (part.graph for part in self._graph.modules() if isinstance(part, fx.GraphModule))
        targets = {str(node.target) for graph in graphs for node in graph.nodes}
        views = self._results_of(View).items()
        bases = {x.base: at for at, x in views if x.base >= len(self._inputs) + self._count}
        return Recipe(
            *(self._passed, len(self._inputs), written, dirty, bases),
            *(generator_devices(functions.ops_of(main)), *self._modes),
            can_create_graph="autograd_function_apply" not in targets,
        )

    def convention(self) -> SubclassConvention | None:
        """None if @main can be called on the inputs as they are."""
        if not (self.has_subclasses or any(self._results)):
            return None
        memory, wrappers = self._recorder.memory, self._contents.keys()
        saved = set(map(memory, subclasses.leaves(self._graphs.saved.tensors()))) - {None}
        watched = {
            at: subclasses.leaf_paths(x)
            for at in (*wrappers, *self._results_of(Spec))
            if is_wrapper_subclass(x := self._known[at])
            and not saved.isdisjoint(map(memory, subclasses.leaves([x])))
        }
        versions = ((at, internals.version_of(self._inputs[at])) for at in wrappers)
        written = [at for at, version in versions if version != self._before[at][0]]
        given = zip(self._examples, self._paths, strict=True)
        owners = (subclasses.leaf_at(x, y.rpartition(".")[0]) for x, ys in given for y in ys)
        in_flight = [at for at, x in enumerate(owners) if dtensor.is_in_flight(x)]
        return SubclassConvention(
            self._paths, self._results, self._count, written, watched, self._backward, in_flight
        )


def _contents(x: Tensor) -> Any:
    if not is_wrapper_subclass(x):
        return id(x)
    parts, metadata = subclasses.flatten(x)
    parts = {name: _contents(y) if isinstance(y, Tensor) else y for name, y in parts.items()}
    return parts, subclasses.comparable(x, metadata), str(x.shape), str(x.stride())


_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class _Computed(torch.autograd.Function):
    """Makes a tensor no leaf, in place. Its backward never runs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        return x
