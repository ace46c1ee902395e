"""Records the nodes of a layer once, and copies the ops for the layers that Dynamo has copied."""

import itertools
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block, Operation, SSAValue

from fulgurite.capture.functionalize.slot_table import is_lazy
from fulgurite.capture.functionalize.slots import Memory
from fulgurite.capture.hooks import HookSites
from fulgurite.capture.recorder import Recorder
from fulgurite.capture.saved import SavedTensors
from fulgurite.dialects.torch.outlining import OUTLINE
from fulgurite.ir.definitions import define
from fulgurite.ir.layouts import Strides
from fulgurite.ir.value import Value
from fulgurite.torch_internals.gradients import storage_of
from fulgurite.torch_internals.siblings.template import copy_of
from fulgurite.torch_internals.subclasses import is_wrapper_subclass, leaves


class _Layer(NamedTuple):
    """The nodes of one call, those before it that they read, and those that later ones read."""

    nodes: Sequence[fx.Node]
    inputs: Sequence[fx.Node]
    outputs: Sequence[fx.Node]


class _Recording(NamedTuple):
    ops: Sequence[Operation]
    # Of each node.
    locations: Sequence[LocationAttr]
    # Of the inputs that are tensors.
    given: Sequence[SSAValue]
    results: Sequence[tuple[SSAValue, Strides]]
    # The positions of the tensors that autograd saves, among the inputs and then the results.
    saved: Sequence[int]


class Copies:
    def __init__(
        self,
        recorder: Recorder,
        saved: SavedTensors,
        hooks: HookSites,
        locate: Callable[[fx.Node], LocationAttr],
    ) -> None:
        self._recorder, self._saved, self._hooks, self._locate = recorder, saved, hooks, locate
        self._recordings: dict[Hashable, _Recording | None] = {}

    def to_record(self, graph: fx.Graph, env: dict[fx.Node, Any]) -> Iterator[fx.Node]:
        """The nodes that the caller has to run. What the others give goes into `env` meanwhile."""
        for call, group in itertools.groupby(graph.nodes, copy_of):
            if call is None:
                yield from group
                continue
            layer = _layer(list(group))
            given = [env[x] for x in layer.inputs if isinstance(env[x], torch.Tensor)]
            if self._recorder.follows_autograd or any(map(is_wrapper_subclass, given)):
                yield from layer.nodes
                continue
            values = [self._recorder.read(x).ssa for x in given]
            key = (
                call.template,
                _wiring(layer),
                *(self._traits(env[x], given) for x in layer.inputs),
            )
            if (recording := self._recordings.get(key)) is not None:
                results = self._copy(recording, layer, given, values)
                env.update(zip(layer.outputs, results, strict=True))
            elif key in self._recordings:
                yield from layer.nodes
            else:
                self._recordings[key] = yield from self._record(layer, env, given, values)

    def _traits(self, x: Any, tensors: Sequence[torch.Tensor]) -> Hashable:
        if not isinstance(x, torch.Tensor):
            return repr(x)
        slot = self._recorder.slot(x)
        shares = tuple(self._recorder.memory(other) is slot.memory for other in tensors)
        flags = x.requires_grad, x.is_leaf, is_lazy(x), slot.pinned, slot.memory.is_inference
        place = repr(x.storage_offset()), slot.view is None, slot.memory.argument is None
        return slot.read().ssa.type, slot.strides, shares, flags, place

    def _record(
        self,
        layer: _Layer,
        env: dict[fx.Node, Any],
        given: Sequence[torch.Tensor],
        values: Sequence[SSAValue],
    ) -> Generator[fx.Node, None, _Recording | None]:
        """Gives None if the layer does more than compute new tensors from its inputs."""
        block, memories = self._recorder.builder.place, self._memories(given)
        assert isinstance(block, Block)
        last, known, writes = (
            block.last_op,
            len(self._saved.tensors()),
            [x.writes for x in memories],
        )
        locations, gaps = list[LocationAttr](), len(self._hooks.gaps)
        for node in layer.nodes:
            yield node
            locations.append(self._recorder.builder.provenance.location)
        results = [env[node] for node in layer.outputs]
        if writes != [x.writes for x in memories] or not all(map(self._is_plain, results)):
            return None
        if gaps != len(self._hooks.gaps):
            return None
        ops = list(itertools.takewhile(lambda op: op is not last, reversed(block.ops)))[::-1]
        inside = {*values, *(y for op in ops for y in op.results)}
        ends = [(slot.read().ssa, slot.strides) for slot in map(self._recorder.slot, results)]
        read = (*(x for op in ops for x in op.operands), *(y for y, _ in ends))
        owners = self._memories(results)
        is_new = len({*memories, *owners}) == len(set(memories)) + len(results)
        if not is_new or not inside.issuperset(read) or any(OUTLINE in x.attributes for x in ops):
            return None
        if len(set(values)) < len(values) or any(isinstance(x, define.op_class) for x in ops):
            return None
        held = set(map(storage_of, leaves(self._saved.tensors()[known:])))
        saved = [at for at, x in enumerate((*given, *results)) if storage_of(x) in held]
        return _Recording(ops, locations, values, ends, saved)

    def _memories(self, tensors: Sequence[torch.Tensor]) -> list[Memory]:
        return [self._recorder.slot(x).memory for x in tensors]

    def _is_plain(self, y: Any) -> bool:
        if not isinstance(y, torch.Tensor) or is_wrapper_subclass(y) or is_lazy(y):
            return False
        slot = self._recorder.slot(y)
        is_in_this_mode = slot.memory.is_inference == self._recorder.slots.in_inference_mode
        return slot.view is None and is_in_this_mode and y.requires_grad == slot.read().grad

    def _copy(
        self,
        recording: _Recording,
        layer: _Layer,
        given: Sequence[torch.Tensor],
        values: Sequence[SSAValue],
    ) -> list[torch.Tensor]:
        block, mapping = (
            self._recorder.builder.place,
            dict(zip(recording.given, values, strict=True)),
        )
        assert isinstance(block, Block)
        places = dict(
            zip(map(id, recording.locations), map(self._locate, layer.nodes), strict=True)
        )
        for op in recording.ops:
            block.add_op(copy := op.clone(mapping))
            copy.location = places.get(id(op.location), op.location)
        results: list[torch.Tensor] = []
        for y, strides in recording.results:
            value = Value(mapping[y])
            results.append(fake := self._recorder.bind(value, strides, is_leaf=not value.grad))
            self._recorder.slot(fake).memory.argument = None
        for position in recording.saved:
            self._saved.note((*given, *results)[position])
        return results


def _layer(nodes: Sequence[fx.Node]) -> _Layer:
    inside = set(nodes)
    inputs = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
    return _Layer(nodes, list(inputs), [x for x in nodes if not inside.issuperset(x.users)])


def _wiring(layer: _Layer) -> Hashable:
    """Dynamo may have removed or redirected nodes since it copied them."""
    places = {node: place for place, node in enumerate((*layer.inputs, *layer.nodes))}
    steps = ((id(x.target), *map(places.get, x.all_input_nodes)) for x in layer.nodes)
    return tuple(steps), tuple(map(places.get, layer.outputs))
