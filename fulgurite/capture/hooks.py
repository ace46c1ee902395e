"""Records the places at which a program puts backward hooks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx
from xdsl.ir import Block, SSAValue

from fulgurite import torch_internals as internals
from fulgurite.capture.functionalize.slots import Slot
from fulgurite.capture.gradients import InnerGradients
from fulgurite.capture.recorder import Recorder
from fulgurite.dialects.torch import boundary
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.autograd import attach
from fulgurite.dialects.torch.grad import requires_grad
from fulgurite.ir import functions
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.op import Op, producer
from fulgurite.ir.types import has_grad
from fulgurite.ir.value import Value
from fulgurite.torch_internals import hooks


class _Site(NamedTuple):
    op: Op
    tensors: Sequence[Tensor]
    # For a view, how many writes its memory had seen.
    writes: int | None


class HookSites:
    def __init__(self, recorder: Recorder, gradients: InnerGradients) -> None:
        self._recorder, self._gradients = recorder, gradients
        self._sites: list[_Site] = []
        # For each custom Function that gives an input no gradient: all inputs, and those with one.
        self.gaps: list[tuple[Sequence[Value], Sequence[Value]]] = []

    def note_function(self, inputs: Sequence[Value], with_gradient: Sequence[Value]) -> None:
        if len(with_gradient) < len(inputs):
            self.gaps.append((inputs, with_gradient))

    def note_result(self, node: fx.Node, result: Any) -> None:
        """A view is emitted when it is first read, but hooks run by the order of making."""
        if isinstance(result, Tensor) and any(x.target is hooks.hook_site for x in node.users):
            self._recorder.read(result)

    def record(self, node: fx.Node, tensors: Sequence[Tensor], on_node: bool) -> Value:
        """The op stays out of the block until `finish`."""
        recorder = self._recorder
        if recorder.follows_autograd:
            raise Unsupported("it has subclasses, and registers a backward hook")
        values = list(map(self._gradients.history_of, tensors))
        if not all(x.grad for x in values):
            raise Unsupported("it has a hook on a history that is not traced")
        arguments = [values, on_node]
        op = boundary.hook_site.create(arguments, boundary.hook_site.result_types(arguments))
        op.location = recorder.builder.provenance.location
        # The recorder takes the result of `linear` for no view, but Dynamo's fake is as in eager.
        is_view = internals.view_base(node.all_input_nodes[0].meta["example_value"]) is not None
        writes = recorder.slot(tensors[0]).memory.writes if is_view and not on_node else None
        self._sites.append(_Site(op, tensors, writes))
        return op.values[0]

    def junction_of_one(self, x: Tensor) -> tuple[Tensor]:
        """Unlike a custom Function's view, this one can be returned."""
        slot = self._recorder.slot(y := aten("alias").dispatch(x))
        slot.value = requires_grad(slot.read())
        return (y,)

    def views_behind(self, outputs: Sequence[Any]) -> list[Tensor]:
        """Hooked views that the caller reaches, so that its own gradients have to pass them."""
        reached: set[Slot] = set()
        for y in outputs if self._sites else ():
            slot = self._recorder.slot(y) if isinstance(y, Tensor) else None
            while slot is not None and slot.view is not None:
                reached.add(slot := slot.view.parent)
        hooked = ((x, self._recorder.slot(x)) for site in self._sites for x in site.tensors)
        return [x for x, slot in hooked if slot in reached and slot.view and not slot.pinned]

    def finish(self, block: Block) -> None:
        """Call once the block has its return. The sites go before any write to an argument."""
        self._refuse_gaps_that_show()
        for op, tensors, writes in self._sites:
            if op.results[0].first_use is None:  # Its hook has been removed.
                op.erase()
                continue
            if writes is not None and writes != self._recorder.slot(tensors[0]).memory.writes:
                raise Unsupported("it writes to a view that has a backward hook")
            end = next(filter(boundary.is_epilogue, block.ops), functions.terminator(block))
            block.insert_op_before(op, end)
            if not op.argument("on_node") and producer(x := Value(op.operands[0])):
                self._gradients.keep_apart(x)

    def _refuse_gaps_that_show(self) -> None:
        """Eager goes on with None, which it gives to a hook, and as zeros to another Function."""
        sites = (site.op for site in self._sites if site.op.results[0].first_use is not None)
        hooked = {_unmarked(x) for op in sites for x in op.operands}
        for inputs, with_gradient in self.gaps:
            for x in _histories(inputs) - _histories(with_gradient):
                if x in hooked or ((op := producer(x)) is not None and op.operator is attach):
                    raise Unsupported("a custom Function gives None to a hook, or to another one")


def _unmarked(x: SSAValue) -> SSAValue:
    op = producer(x)
    is_mark = op is not None and op.operator is requires_grad and has_grad(op.operands[0].type)
    return _unmarked(x.owner.operands[0]) if is_mark else x  # pyright: ignore


def _histories(values: Sequence[Value]) -> set[SSAValue]:
    """All that their gradients go on to, and the other results of those ops."""
    waiting, found = [x.ssa for x in values], set[SSAValue]()
    while waiting:
        if has_grad((x := waiting.pop()).type) and x not in found:
            found.add(x)
            if (op := producer(x)) is not None:
                is_function = op.operator is attach
                waiting += (y.ssa for y in op.argument("inputs")) if is_function else op.operands
                waiting += op.results
    return found
