"""Moves computation between the directions of a joint function."""

from collections.abc import Collection, Mapping, Sequence

import torch
from xdsl.ir import Block, Operation, SSAValue

from fulgurite.dialects import prim
from fulgurite.dialects.torch import collectives, random, saving
from fulgurite.dialects.torch.outlining import free_values, is_known_everywhere
from fulgurite.ir import calls, functions
from fulgurite.ir.builder import CHECKPOINT, KEPT, Builder, Provenance
from fulgurite.ir.op import Effect, Op, producer
from fulgurite.ir.rewrite import span_of
from fulgurite.ir.value import Value


def offer_compressed_residuals(backward: Block, forward: Block) -> None:
    """Move to forward each test or narrowing of one of its tensors, which is less to save."""
    for op in functions.ops_of(backward):
        if prim.kind_of(op) is not prim.Kind.POINTWISE:
            continue
        dtype = op.values[0].dtype
        narrows = op.operator is prim.cast and dtype.itemsize < op.arguments[0].dtype.itemsize
        if dtype != torch.bool and not narrows:
            continue
        chain = [op]
        while len(inputs := [x for x in chain[-1].operands if not is_known_everywhere(x)]) == 1:
            source = producer(inputs[0])
            # What is pinned stays saved as it is.
            if source and source.parent is forward and source.operator is not saving.pin:
                _insert_after(source, chain[::-1])
            if source is None or source.parent is forward or source.operator is not prim.cast:
                break
            chain.append(source)


def _insert_after(source: Op, chain: Sequence[Op]) -> None:
    assert source.next_op is not None
    copies: dict[SSAValue, SSAValue] = {}
    with Builder.before(source.next_op) as builder:
        for op in chain:
            marks = Provenance.of(source)
            builder.provenance = Provenance.of(op)._replace(
                checkpoint=marks.checkpoint, kept=marks.kept
            )
            for operand in filter(is_known_everywhere, op.operands):
                assert isinstance(operand.owner, Op)
                builder.insert(operand.owner.clone(copies))
            builder.insert(op.clone(copies))
    (mask,) = chain[-1].results
    functions.replace_op(chain[-1], [copies[mask]])


class Recomputer:
    def __init__(self, saved: Collection[SSAValue]) -> None:
        self._saved = set(saved)
        self._marks: dict[Op, Value] = {}

    def complete(self, block: Block, gathers: Mapping[Operation, Sequence[Op]]) -> dict[Op, Op]:
        """Copy in the forward ops that a block needs, each just before its first use.

        All-gathers run only before the ops at which `gathers` has them. Returns the original of
        each copy.
        """
        repeated: dict[Op, Op] = {}
        missing = set(free_values(block)) - self._saved
        copies: dict[SSAValue, SSAValue] = {}
        begun: set[object] = set()

        def is_unmade(x: SSAValue) -> bool:
            source = producer(x)
            is_received = source is None or collectives.communicates(source)
            return x not in self._saved and x not in copies and not is_received

        def repeat(source: Op, before: Operation) -> None:
            with Builder.before(before) as builder:
                builder.provenance = Provenance.in_backward(source)
                repeated[self._repeat(source, copies, builder)] = source

        def make(waiting: list[SSAValue], before: Operation) -> None:
            while waiting:
                if not is_unmade(waiting[-1]) or (source := producer(waiting[-1])) is None:
                    waiting.pop()
                elif source.operator is calls.call and source.literals[0] not in begun:
                    begun.add(source.literals[0])
                    waiting += reversed(self._along_the_calls(source, missing))
                elif unmade := list(filter(is_unmade, source.operands)):
                    waiting += unmade
                else:
                    repeat(source, before)

        for op in list(block.ops):
            for gather in gathers.get(op, ()):
                make(list(gather.operands), op)
                for source in (gather, *collectives.waits_of(gather)):
                    repeat(source, op)
            if waiting := [operand for operand in op.operands if operand in missing]:
                make(waiting, op)
                op.operands = [copies.get(operand, operand) for operand in op.operands]
        return repeated

    def _along_the_calls(self, call: Op, missing: Collection[SSAValue]) -> list[SSAValue]:
        """What is needed from its callee's first call to the last, in forward's order.

        In another order, every chunk of a loss would wait in memory for the sum that takes it.
        """
        needed, waiting = set[SSAValue](), list(missing)
        while waiting:
            if (x := waiting.pop()) not in needed and x not in self._saved:
                needed.add(x)
                waiting += x.owner.operands if isinstance(x.owner, Op) else ()
        assert call.parent is not None
        alike = [op for op in calls.calls_in(call.parent) if op.literals[0] == call.literals[0]]
        return [y for op in span_of(alike, alike[-1]) for y in op.results if y in needed]

    def _repeat(self, op: Op, copies: dict[SSAValue, SSAValue], builder: Builder) -> Op:
        copy = op.clone({operand: copies.get(operand, operand) for operand in op.operands})
        copy.attributes.pop(CHECKPOINT, None)
        copy.attributes.pop(KEPT, None)
        if op.effect is Effect.RANDOM:
            present = random.set_generator(self._mark(op))
            builder.insert(copy)
            random.set_generator(present)
        else:
            builder.insert(copy)
        pairs = zip(op.results, copy.results, strict=True)
        copies.update((result, new) for result, new in pairs if result not in self._saved)
        return copy

    def _mark(self, op: Op) -> Value:
        if op not in self._marks:
            with Builder.before(op):
                self._marks[op] = random.get_generator(op.values[0].device)
        return self._marks[op]
