"""Records PyTorch's own backward, whose formulas dispatch through the subclasses as in eager.

Each group of autograd nodes becomes a `torch.attach` between carriers.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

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
        self._linked: defaultdict[Reach, list[tuple[Edge, Spec, list[Link]]]] = defaultdict(list)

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
                nodes.append(Node(pullback.takes, pullback.gives, self._groups.reached_from(reach)))
        return nodes, carriers

    def _record_group(self, reach: Reach) -> _Pullback:
        groups, pullback = self._groups, _Pullback()
        self._recorder.builder.place = pullback.block
        partials = self._bind_cotangents(pullback, reach)
        leaving: dict[Edge | int, Tensor] = {}
        for node in groups.nodes[reach]:
            for edge, gradient in self._run(node, partials.pop(node, {})):
                if (position := groups.position(edge)) is not None:
                    _add(leaving, position, gradient)
                elif groups.reach[edge[0]] == reach:
                    _add(partials[edge[0]], edge[1], gradient)
                else:
                    _add(leaving, edge, gradient)
        for target, gradient in leaving.items():
            spec = specs.require_floats(specs.spec_of(gradient, self._fakes.size))
            if isinstance(target, int):
                pullback.gives[target] = spec
                self._given.setdefault(target, spec)
            else:
                links = {next(self._links): leaf for leaf in spec.leaves()}
                pullback.gives.update(links.items())
                self._linked[groups.reach[target[0]]].append((target, spec, [*links]))
        values = [self._recorder.read(leaf).ssa for leaf in subclasses.leaves(leaving.values())]
        self._recorder.settle()
        pullback.block.add_op(ReturnOp(*values))
        return pullback

    def _bind_cotangents(self, pullback: _Pullback, reach: Reach) -> defaultdict[Any, Any]:
        bound: list[tuple[Edge, Tensor]] = []
        for edge, position in self._edges.items():
            if self._groups.reach[edge[0]] == reach:
                spec = pullback.takes[position] = specs.require_floats(self._expected(position))
                bound.append((edge, self._bind(spec, pullback.block)))
        for edge, given, links in self._linked[reach]:
            spec = specs.contiguous(given, self._fakes)
            pullback.takes.update(zip(links, spec.leaves(), strict=True))
            bound.append((edge, self._bind(spec, pullback.block)))
        partials: defaultdict[Any, Any] = defaultdict(dict)
        for (node, index), cotangent in bound:
            _add(partials[node], index, cotangent)
        return partials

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
