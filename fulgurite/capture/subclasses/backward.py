"""Records PyTorch's own backward, whose formulas dispatch through the subclasses as in eager.

Each group of autograd nodes becomes a `torch.attach` between carriers.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, OpResult, SSAValue

from fulgurite import torch_internals as internals
from fulgurite.capture.recorder import Recorder
from fulgurite.capture.subclasses import specs
from fulgurite.capture.subclasses.groups import Edge, Groups, Reach
from fulgurite.dialects.torch import boundary
from fulgurite.dialects.torch.autograd import attach, carrier
from fulgurite.dialects.torch.outlining import free_values, isolate
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder, Provenance
from fulgurite.ir.calls import reference_to
from fulgurite.ir.errors import Diagnostic, Unsupported
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value
from fulgurite.runtime.subclasses.cotangents import SeenCotangents
from fulgurite.runtime.subclasses.nodes import Link, Node, Place
from fulgurite.runtime.subclasses.specs import Spec
from fulgurite.torch_internals import engine, subclasses


@attrs.define
class _Pullback:
    """Its block takes the leaves of `takes`, and reads forward's values where they are."""

    block: Block = attrs.Factory(Block)
    takes: dict[Place, Spec] = attrs.Factory(dict)
    gives: dict[Place, Spec] = attrs.Factory(dict)
    needs: set[Place] | None = None


class _Incoming(NamedTuple):
    """A cotangent that comes to a group, or is absent with all the others of its `source`."""

    edge: Edge
    source: Reach
    places: Sequence[Place]
    cotangent: Tensor


class BackwardRecorder:
    def __init__(
        self,
        recorder: Recorder,
        results: Mapping[int, Tensor],
        inputs: Mapping[int, int],
        seen: SeenCotangents,
    ) -> None:
        """`results` are by their positions. `inputs` is as for `Groups`."""
        self._recorder, self._fakes, self._results, self._seen = (
            recorder,
            recorder.fakes,
            results,
            seen,
        )
        self._edges = {(y.grad_fn, y.output_nr): at for at, y in results.items()}
        self._groups = Groups(self._edges, inputs)
        self.specs = {at: specs.spec_of(y, self._fakes.size) for at, y in results.items()}
        self._links = map(Link, itertools.count())
        # What earlier groups give to a result, and to the hidden edges into each group.
        self._given: dict[int, Spec] = {}
        self._linked: defaultdict[Reach, list[tuple[Edge, Reach, Spec, list[Link]]]] = defaultdict(
            list
        )
        self._unused = sum(1 << at for index, at in enumerate(results) if index in seen.unused)

    def passes(self, node: Any) -> bool:
        """Whether a gradient of the results goes through this node."""
        return node in self._groups.reach

    def record(self) -> tuple[list[Node], list[Value]]:
        """The nodes, and the carriers that @main returns. It gets arguments for the others."""
        recorder, main = self._recorder, self._recorder.builder.place
        assert isinstance(main, Block)
        writes = {memory: memory.writes for memory in recorder.slots.memories()}
        with internals.without_autocast(), torch.no_grad():
            pullbacks = {reach: self._record_group(reach) for reach in self._groups.nodes}
        recorder.builder.place = main
        if any(memory.writes != count for memory, count in writes.items()):
            raise Unsupported("its backward writes to a tensor of forward")
        for pullback in pullbacks.values():
            _copy_in(pullback.block, main)
        nodes, carriers = list[Node](), list[Value]()
        with Builder(recorder.builder.module, next(filter(boundary.is_epilogue, main.ops), main)):
            for reach, pullback in reversed(pullbacks.items()):
                carriers += self._attach(pullback, main)
                part = self._groups.part(reach)
                nodes.append(Node(pullback.takes, pullback.gives, part, pullback.needs))
        return nodes, carriers

    def _record_group(self, reach: Reach) -> _Pullback:
        groups, pullback = self._groups, _Pullback()
        self._recorder.builder.place = pullback.block
        bound = self._bind_cotangents(pullback, reach)
        incoming = [x for x in bound if x.source & ~self._unused] or bound
        partials: defaultdict[Any, dict[int, Tensor]] = defaultdict(dict)
        terms: defaultdict[Edge, list[Tensor]] = defaultdict(list)
        leaving: dict[Edge | int, Tensor] = {}

        def arrive(edge: Edge, term: Tensor) -> None:
            _add(partials[edge[0]], edge[1], term)
            terms[edge].append(term)

        for x in incoming:
            arrive(x.edge, x.cotangent)
        for node in groups.nodes[reach]:
            for edge, gradient in self._run(node, partials.pop(node, {})):
                if (position := groups.position(edge)) is not None:
                    _add(leaving, position, gradient)
                elif groups.reach[edge[0]] == reach:
                    arrive(edge, gradient)
                else:
                    _add(leaving, edge, gradient)
        if len(incoming) < len(bound) or self._would_zeros_show(incoming, terms):
            pullback.needs = {at for x in incoming for at in x.places}
        for target, gradient in leaving.items():
            spec = specs.require_floats(specs.spec_of(gradient, self._fakes.size))
            if isinstance(target, int):
                pullback.gives[target] = spec
                self._given.setdefault(target, spec)
            else:
                links = {next(self._links): leaf for leaf in spec.leaves()}
                pullback.gives.update(links.items())
                self._linked[groups.reach[target[0]]].append((target, reach, spec, [*links]))
        values = [self._recorder.read(leaf).ssa for leaf in subclasses.leaves(leaving.values())]
        self._recorder.settle()
        pullback.block.add_op(ReturnOp(*values))
        return pullback

    def _bind_cotangents(self, pullback: _Pullback, reach: Reach) -> list[_Incoming]:
        bound: list[_Incoming] = []
        for edge, at in self._edges.items():
            if self._groups.reach[edge[0]] == reach:
                spec = pullback.takes[at] = specs.require_floats(self._expected(at))
                bound.append(_Incoming(edge, 1 << at, [at], self._bind(spec, pullback.block)))
        for edge, source, given, links in self._linked[reach]:
            spec = specs.contiguous(given, self._fakes)
            pullback.takes.update(zip(links, spec.leaves(), strict=True))
            bound.append(_Incoming(edge, source, links, self._bind(spec, pullback.block)))
        return bound

    def _would_zeros_show(
        self, incoming: Sequence[_Incoming], terms: Mapping[Edge, Sequence[Tensor]]
    ) -> bool:
        """In the place of an absent cotangent, they can change the class of what it meets."""
        if len({x.source for x in incoming}) < 2:
            return False
        for edge in (x.edge for x in incoming):
            first, *others = (specs.spec_of(x, self._fakes.size) for x in terms[edge])
            if engine.has_several_results(edge[0]) or not all(map(first.is_like, others)):
                return True
        return False

    def _expected(self, position: int) -> Spec:
        y = self._results[position]
        seen = self._seen.expected([*self.specs].index(position), self.specs[position])
        if seen is not None and len(seen.extents({})[0]) == y.ndim:
            return specs.fitted(seen, y, self._fakes)
        if position in self._given:
            return specs.contiguous(self._given[position], self._fakes)
        return specs.guess_cotangent(y, self._recorder)

    def _bind(self, spec: Spec, block: Block) -> Tensor:
        types = (specs.type_of(leaf, self._fakes) for leaf in spec.leaves())
        leaves = [self._recorder.bind(Value(block.insert_arg(x, len(block.args)))) for x in types]
        return spec.build(iter(leaves), self._fakes).requires_grad_(False)  # pyright: ignore

    def _run(self, node: Any, cotangents: Mapping[int, Tensor]) -> list[tuple[Edge, Tensor]]:
        if not cotangents:
            return []
        self._recorder.settle()
        self._recorder.builder.provenance = self._origin_of(node)
        try:
            pairs = zip(node.next_functions, engine.run_node(node, cotangents), strict=True)
        except (Unsupported, Diagnostic, *internals.NEEDS_REAL_DATA):
            raise
        except Exception as error:  # A subclass may raise anything, and eager will say what.
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise Unsupported(f"tracing {node.name()} raises {reason}") from error
        return [(edge, x) for edge, x in pairs if edge[0] is not None and x is not None]

    def _origin_of(self, node: Any) -> Provenance:
        origins = self._recorder.origins
        index = bisect.bisect_right(origins, engine.number_of(node), key=lambda origin: origin[0])
        return Provenance(origins[index - 1][1]) if index else Provenance()

    def _attach(self, pullback: _Pullback, main: Block) -> list[Value]:
        block, module = pullback.block, self._recorder.builder.module
        functions.erase_dead_ops(block)
        saved = list(map(Value, isolate(block)))
        func = functions.add_function(module, "custom_backward", block)
        types = self._carrier_types(pullback.gives)
        inputs = [Value(main.insert_arg(type, len(main.args))) for type in types]
        types = self._carrier_types(pullback.takes)
        outputs = [carrier(type.shape, type.dtype, type.device) for type in types]
        named = {"backward": reference_to(func), "inputs": inputs, "saved": saved}
        op = attach.emit(attach.bind([], {"outputs": outputs, **named}), types)
        return list(map(boundary.result, op.values))

    def _carrier_types(self, some: Mapping[Place, Spec]) -> list[TensorType]:
        leaves = (leaf for spec in some.values() for leaf in spec.leaves())
        return [specs.type_of(leaf, self._fakes, grad=True) for leaf in leaves]


def _add(totals: dict[Any, Tensor], key: Any, partial: Tensor) -> None:
    totals[key] = totals[key] + partial if key in totals else partial


def _copy_in(block: Block, main: Block) -> None:
    """A view of forward's tensors is emitted where it is first read, maybe in another pullback."""
    first, copies = block.first_op, dict[SSAValue, SSAValue]()
    assert first is not None

    def copy(values: Sequence[SSAValue]) -> None:
        for x in values:
            if isinstance(x, OpResult) and x.op.parent is not main and x not in copies:
                copy(x.op.operands)
                block.insert_op_before(x.op.clone(copies), first)

    copy(free_values(block))
    for op in block.ops if copies else ():
        op.operands = [copies.get(x, x) for x in op.operands]
