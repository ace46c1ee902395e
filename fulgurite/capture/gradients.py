"""Records `torch.autograd.grad` and `requires_grad_()`."""

import inspect
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fulgurite.capture.functionalize.slots import Slot
from fulgurite.capture.functionalize.spans import may_overlap_itself, same_or_apart
from fulgurite.capture.recorder import Recorder
from fulgurite.dialects.torch.autograd import fit_gradient, with_data
from fulgurite.dialects.torch.grad import grad, requires_grad
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder, Provenance
from fulgurite.ir.errors import UnsoundTrace, Unsupported
from fulgurite.ir.interfaces import made_by
from fulgurite.ir.op import producer
from fulgurite.ir.value import Value
from fulgurite.runtime.functions import flatten
from fulgurite.torch_internals.gradients import lend_attention_a_derivative, storage_of


class InnerGradients:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # The engine may give a view of a cotangent, or of another gradient. Ours are never views.
        self._entangled: list[tuple[Slot, int]] = []

    def make_leaf(self, x: Tensor) -> Tensor:
        slot = self._recorder.slot(x)
        # No gradient of an earlier view reaches the leaf.
        for view in self._recorder.slots.views_of(slot):
            view.read()
        slot.value = requires_grad(slot.read())
        slot.pinned = slot.view is not None and slot.view.passes_gradient
        return x.requires_grad_()

    def record(self, args: Sequence[Any], kwargs: Any, expected: Any) -> Sequence[Any]:
        """`expected` is what Dynamo took the call to give, if it has looked."""
        recorder = self._recorder
        named = inspect.signature(torch.autograd.grad).bind(*args, **kwargs).arguments
        outputs, inputs = flatten(named["outputs"]), flatten(named["inputs"])
        given = named.get("grad_outputs")
        seeds = zip(
            outputs, [None] * len(outputs) if given is None else flatten(given), strict=True
        )
        cotangents = named["grad_outputs"] = [
            torch.ones_like(y) if c is None else c for y, c in seeds
        ]
        if create_graph := bool(named.get("create_graph")):
            lend_attention_a_derivative(outputs)
        ys, cs = (list(map(recorder.read, some)) for some in (outputs, cotangents))
        xs = list(map(self.history_of, inputs))
        if not all(x.grad for x in (*ys, *xs)):
            raise Unsupported("it differentiates a history that is not traced")
        # With one thread, the engine runs here, where the recorder is.
        with recorder.rehearsing(), torch.autograd.set_multithreading_enabled(False):
            try:
                results = torch.autograd.grad(**named)
            except RuntimeError as error:
                raise Unsupported(f"torch.autograd.grad: {str(error).splitlines()[0]}") from error
        if expected is not None and _kinds(results) != _kinds(expected):
            raise UnsoundTrace("Dynamo has lost a history that torch.autograd.grad needs")
        if any(y is not None and y.layout is not torch.strided for y in results):
            raise Unsupported("a gradient is sparse")
        new = {
            id(y): (x, y)
            for x, y in zip(xs, results, strict=True)
            if y is not None and y not in recorder.slots
        }
        if not new:
            return results
        types = [x.type.replace(grad=y.requires_grad) for x, y in new.values()]
        fitted = [fit_gradient(c, y.type) for c, y in zip(cs, ys, strict=True)]
        op = grad.emit([ys, [x for x, _ in new.values()], fitted, create_graph], types)
        for x, _ in new.values():
            self.keep_apart(x)
        for (_, y), value in zip(new.values(), op.values, strict=True):
            recorder.slots.add_owner(y, value)
        self._note_shared([*cotangents, *(y for _, y in new.values())])
        return results

    def history_of(self, tensor: Tensor) -> Value:
        """The value that all uses of a tensor lead to, also those before an untracked write."""
        slot = self._recorder.slot(tensor)
        if slot.view and slot.view.passes_gradient and slot.memory.hidden_writes:
            raise Unsupported("it differentiates by a view after a write through .data")
        x = slot.read()
        while written := made_by(x, with_data):
            x = written[0]
        return x

    def keep_apart(self, x: Value) -> None:
        """A rewrite might give some uses of `x` an equal value, which has another gradient."""
        if made_by(x, requires_grad):
            return
        marks = (op for op in functions.users(x.ssa) if op.name == requires_grad.name)
        if (mark := next(marks, None)) is None:
            owner: Any = x.ssa.owner
            place = owner.next_op if producer(x) else owner.first_op
            with Builder(self._recorder.builder.module, place) as builder:
                builder.provenance = Provenance.of(owner) if producer(x) else Provenance()
                mark = requires_grad.emit([x])
        x.ssa.replace_uses_with_if(mark.results[0], lambda use: use.operation is not mark)

    def _note_shared(self, tensors: Sequence[Tensor]) -> None:
        recorder = self._recorder
        sharers = Counter(map(storage_of, tensors))
        spans = {
            id(x): (storage_of(x), recorder.slot(x), recorder.fakes.size(x.storage_offset()))
            for x in tensors
        }
        for storage, slot, offset in spans.values():
            others = (
                rest
                for where, *rest in (spans.values() if sharers[storage] > 1 else ())
                if where == storage and rest[0].memory is not slot.memory
            )
            if may_overlap_itself(slot) or not all(
                start != offset and same_or_apart((slot, offset), (other, start))
                for other, start in others
            ):
                self._entangled.append((slot, slot.memory.writes))

    def check(self, returned: Sequence[Any]) -> None:
        """Call at the end of the graph."""
        shown = {self._recorder.memory(y) for y in returned if isinstance(y, Tensor)}
        for slot, writes in self._entangled:
            if slot.memory.writes != writes or slot.memory in shown:
                raise Unsupported(
                    "it returns or overwrites a gradient that autograd gives as a view; clone it"
                )


def _kinds(results: Sequence[Any]) -> list[bool | None]:
    return [None if y is None else y.requires_grad for y in results]
