"""Records `torch.cond`, `while_loop`, `scan` and `map` as ops with regions."""

import functools
from collections.abc import Callable, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx
from xdsl.ir import Block, SSAValue

from fulgurite import torch_internals as internals
from fulgurite.capture.failures import keep_what_may_fail
from fulgurite.capture.recorder import Recorder
from fulgurite.capture.rng import RandomOpWatcher
from fulgurite.dialects.torch import flow, scalars
from fulgurite.dialects.torch.autograd import detach
from fulgurite.dialects.torch.collectives import communicates
from fulgurite.dialects.torch.grad import grad, requires_grad
from fulgurite.dialects.torch.outlining import OUTLINE
from fulgurite.ir import functions, layouts, sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.layouts import Strides
from fulgurite.ir.op import Op
from fulgurite.ir.op_verifier import type_mismatch
from fulgurite.ir.types import TensorType, has_grad, without_grad
from fulgurite.ir.value import Value
from fulgurite.runtime.functions import flatten
from fulgurite.torch_internals.faithful.flow import generic_scan, with_history

if TYPE_CHECKING:
    from fulgurite.capture.interpreter import GraphRecorder


class _Argument(NamedTuple):
    type: TensorType
    strides: Strides


class _Region(NamedTuple):
    block: Block
    # What the function returns, with an `_Argument` for each tensor.
    returned: Sequence[Any]


class _Application:
    """One call. Its functions take `carries`, then a row of each of `xs`, then `invariants`."""

    def __init__(
        self,
        graphs: "GraphRecorder",
        name: str,
        carries: Sequence[Any] = (),
        xs: Sequence[Any] = (),
        invariants: Sequence[Any] = (),
    ) -> None:
        self._graphs, self._recorder, self._name = graphs, graphs.recorder, name
        if not _can_hold_regions(self._recorder):
            raise Unsupported(
                f"{name} is beside a subclass, in a selective checkpoint or in a backward"
            )
        if not all(isinstance(x, Tensor) for x in carries):
            raise Unsupported(f"{name} carries a Python number; carry a tensor")
        self._tensors = [x for x in (*carries, *xs, *invariants) if isinstance(x, Tensor)]
        self._is_tracked = torch.is_grad_enabled()
        groups = carries, xs, [x for x in invariants if isinstance(x, Tensor)]
        self.operands = flow.Operands(*(list(map(self.read, group)) for group in groups))
        self._is_tracked &= any(x.grad for x in self.operands.flat)
        # A carry may come to depend on any operand.
        self._carries = [self._argument(x, self._is_tracked) for x in carries]
        self._rows, self._invariants = list(map(self._row, xs)), invariants

    def read(self, x: Tensor) -> Value:
        value = self._recorder.read(x)
        if self._is_tracked and x.requires_grad and not value.grad:
            raise Unsupported(f"{self._name} requires grad in a way that is not traced")
        return value if self._is_tracked else detach(value)

    def _argument(self, x: Tensor, grad: bool) -> _Argument:
        slot = self._recorder.slot(x)
        return _Argument(slot.type.replace(grad=grad), slot.strides)

    def _row(self, x: Tensor) -> _Argument:
        type, strides = self._argument(x, self.read(x).grad)
        facts, length = self._recorder.builder.facts, self.operands.xs[0].shape[0]
        if not (facts.equal(type.shape[0], length) and facts.at_most(1, length)):
            raise Unsupported(f"{self._name} is given no rows, or tensors of different lengths")
        return _Argument(type.replace(shape=type.shape[1:]), strides[1:])

    def region(self, graph: fx.GraphModule, may_alias: bool = False) -> _Region:
        outer, block, grad_mode = self._recorder, Block(), torch.is_grad_enabled()
        inner = type(outer)(Builder(outer.builder.module, block), tracks_grad=outer.tracks_grad)
        inner.builder.provenance = outer.builder.provenance._replace(checkpoint=None)
        inner.slots.in_inference_mode = outer.slots.in_inference_mode
        graphs = type(self._graphs)(inner, self._graphs.module_of, self._graphs.nesting)
        graphs.bound, graphs.applications = self._graphs.bound, self._graphs.applications
        invariants = [
            self._argument(x, self.read(x).grad) if isinstance(x, Tensor) else x
            for x in self._invariants
        ]
        with internals.without_dispatch_modes(), graphs.saved.watching(), inner.recording():
            given = [_bind(inner, block, x) for x in (*self._carries, *self._rows, *invariants)]
            returned = flatten(graphs.run(graph, *given))
            tensors = [y for y in returned if isinstance(y, Tensor)]
            self._check_memory(inner, given, () if may_alias else tensors)
            flow.end_block(block, [inner.read(y).ssa for y in tensors])
        if torch.is_grad_enabled() != grad_mode:
            raise Unsupported(f"{self._name} switches the grad mode")
        if isinstance(outer, RandomOpWatcher) and isinstance(inner, RandomOpWatcher):
            outer.samples_without_grad |= inner.samples_without_grad
        for op in functions.ops_of(block):
            op.attributes.pop(OUTLINE, None)
            if communicates(op) or op.operator in (grad, requires_grad):
                raise Unsupported(f"{self._name} holds {op.name}")
        keep_what_may_fail(outer.builder.module, block)
        functions.erase_dead_ops(block)
        slots = {id(y): inner.slot(y) for y in tensors}
        described = {key: _Argument(slot.type, slot.strides) for key, slot in slots.items()}
        return _Region(block, [described.get(id(y), y) for y in returned])

    def _check_memory(self, inner: Recorder, given: Sequence[Any], made: Sequence[Tensor]) -> None:
        """PyTorch allows both of these where grad is off."""
        memories = [inner.slot(x).memory for x in (*given, *made) if isinstance(x, Tensor)]
        if any(memory.argument is not None and memory.writes for memory in memories):
            raise Unsupported(f"{self._name} writes to a tensor from outside")
        if len(set(memories)) < len(memories):
            raise Unsupported(f"{self._name} returns an operand, or one tensor twice; clone it")

    def require_alike(self, first: Sequence[Any], second: Sequence[Any], what: str) -> None:
        facts = self._recorder.builder.facts

        def is_alike(a: Any, b: Any) -> bool:
            if not isinstance(a, _Argument) or not isinstance(b, _Argument):
                return type(a) is type(b) and isinstance(a, int | None) and a == b
            return not type_mismatch([without_grad(a.type)], [without_grad(b.type)], facts)

        if len(first) != len(second) or not all(map(is_alike, first, second)):
            raise Unsupported(f"{what} of {self._name} differ in a size or a number")

    def loop_results(self, op: Op, body: _Region) -> tuple[Any, ...]:
        """Rows are stacked into contiguous tensors."""
        count = len(self._carries)
        self.require_alike(body.returned[:count], self._carries, "the old and new carries")
        stacks = map(_contiguous, op.values[count:])
        if not all(isinstance(y, _Argument | None) for y in body.returned):
            raise Unsupported(f"{self._name} returns a Python number")
        further = [y and next(stacks) for y in body.returned[count:]]
        # Under autograd, a `while_loop` gives the last row of a stack.
        is_stacked = self._is_tracked and op.operator is flow.while_loop
        carries = map(_contiguous, op.values) if is_stacked else body.returned[:count]
        return self.results(op, [*carries, *further])

    def combined(self, combine: fx.GraphModule, *, is_opaque: bool) -> tuple[Any, ...]:
        """An associative scan. If autograd sees its ops, only some results may require grad."""
        rows = self._rows
        flags = [row.type.grad or (is_opaque and self._is_tracked) for row in rows]
        while True:
            pairs = zip(rows, flags, strict=True)
            self._rows = [x._replace(type=x.type.replace(grad=flag)) for x, flag in pairs] * 2
            body = self.region(combine, may_alias=True)
            self.require_alike(body.returned, rows, "the rows and their combination")
            yielded = zip(flags, functions.terminator(body.block).operand_types, strict=True)
            if (wanted := [flag or has_grad(type) for flag, type in yielded]) == flags:
                break
            flags = wanted
        op = flow.emit(flow.associative_scan, self.operands[1:], [body.block])
        sources = None if is_opaque else _sources(body.block, len(rows))
        return self.results(op, list(map(_contiguous, op.values)), sources)

    def results(
        self, op: Op, returned: Sequence[Any], sources: Sequence[Set[int]] | None = None
    ) -> tuple[Any, ...]:
        """Each gives a gradient to the operands among its `sources`, or else to all."""
        recorder, described = self._recorder, [y for y in returned if isinstance(y, _Argument)]
        with internals.without_dispatch_modes():
            pairs = zip(op.values, described, strict=True)
            fakes = [recorder.fakes.tensor(y.type.replace(grad=False), x.strides) for y, x in pairs]
            tracked = [at for at, y in enumerate(op.values) if y.grad]
            for some in ([at] for at in tracked) if sources else filter(None, [tracked]):
                given = [self._tensors[at] for at in sources[some[0]]] if sources else self._tensors
                for at, y in zip(some, with_history([fakes[x] for x in some], given), strict=True):
                    fakes[at] = y
        for fake, value in zip(fakes, op.values, strict=True):
            recorder.slots.add_owner(fake, value)
        remaining = iter(fakes)
        return tuple(next(remaining) if isinstance(y, _Argument) else y for y in returned)


def _can_hold_regions(recorder: Recorder) -> bool:
    """Not where PyTorch has to see each op: for a checkpoint's policy, or for its own backward."""
    hides_grad = torch.is_grad_enabled() and not recorder.tracks_grad
    return not (hides_grad or recorder.is_rehearsing or recorder.keeps is not None)


def _sources(combine: Block, count: int) -> list[set[int]]:
    """For each result of an associative scan, the operands that its gradient reaches."""
    positions = (at if at < count else at - count for at in range(len(combine.args)))
    reached: dict[SSAValue, set[int]] = {
        x: {at} for x, at in zip(combine.args, positions, strict=True)
    }
    for op in functions.ops_of(combine):
        given = (reached.get(x, ()) for x in op.operands if has_grad(x.type))
        reached |= dict.fromkeys(op.results, set[int]().union(*given))
    ends = enumerate(functions.terminator(combine).operands)
    found = [{at} | (reached[y] if has_grad(y.type) else set()) for at, y in ends]
    for _ in range(count):  # A result is a row of the next combination.
        found = [own.union(*(found[at] for at in own if at < count)) for own in found]
    return found


def _contiguous(y: Value) -> _Argument:
    return _Argument(y.type, layouts.dense_strides(y.shape))


def _bind(recorder: Recorder, block: Block, x: Any) -> Any:
    if isinstance(x, _Argument):
        parameter = Value(block.insert_arg(x.type, len(block.args)))
        return recorder.bind(parameter, x.strides, is_leaf=not parameter.grad)
    if isinstance(x, torch.SymFloat):
        for name in sorted(sizes.symbols_in(recorder.fakes.size(x))):
            recorder.bind_scalar(scalars.size(sizes.symbol(name)), sizes.symbol(name))
    return x


def _cond(graphs: "GraphRecorder", pred: Any, *rest: Any) -> Any:
    *branches, operands = rest
    if not isinstance(pred, Tensor):  # Eager gets a Python bool, and just calls that branch.
        return graphs.run(branches[not pred], *operands)
    if pred.numel() != 1 or (pred.requires_grad and torch.is_grad_enabled()):
        raise Unsupported("the predicate of torch.cond has several elements, or requires grad")
    truth = graphs.recorder.read(pred.reshape(()).bool())
    call = _Application(graphs, "torch.cond", invariants=operands)
    first, second = map(call.region, branches)
    call.require_alike(first.returned, second.returned, "the branches")
    op = flow.emit(flow.cond, [truth, call.operands.invariants], [first.block, second.block])
    return call.results(op, first.returned)


def _while_loop(graphs: "GraphRecorder", *args: Any, **_: Any) -> Any:
    *parts, carries, invariants = args
    call = _Application(graphs, "while_loop", carries, (), invariants)
    condition, body = map(call.region, parts)
    if not isinstance(condition.returned[0], _Argument):
        raise Unsupported("the condition of while_loop is no tensor")
    op = flow.emit(flow.while_loop, call.operands[::2], [condition.block, body.block])
    return call.loop_results(op, body)


def _scan(graphs: "GraphRecorder", step: fx.GraphModule, *operands: Any, **_: Any) -> Any:
    call = _Application(graphs, "scan" if operands[0] else "map", *operands)
    body = call.region(step)
    return call.loop_results(flow.emit(flow.scan, [*call.operands, False], [body.block]), body)


def _map(graphs: "GraphRecorder", step: fx.GraphModule, *operands: Any, **_: Any) -> Any:
    return _scan(graphs, step, (), *operands)


def _associative_scan(graphs: "GraphRecorder", combine: fx.GraphModule, *operands: Any) -> Any:
    call = _Application(graphs, "associative_scan", (), *operands)
    return call.combined(combine, is_opaque=True)


def record_generic_scan(graphs: "GraphRecorder", combine: fx.GraphModule, *operands: Any) -> Any:
    """In eager it is plain ops, which are recorded as such where there can be no region."""
    if not _can_hold_regions(graphs.recorder):
        return generic_scan(functools.partial(graphs.run, combine), *operands)
    call = _Application(graphs, "associative_scan", (), *operands)
    return call.combined(combine, is_opaque=False)


# By the name of PyTorch's operator. What the options say of writes, the recorder sees for itself.
RECORDERS: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
    "associative_scan": _associative_scan,
}
