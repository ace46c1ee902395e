"""Makes one function of equal stretches, and a call of each."""

from collections.abc import Sequence

from xdsl.dialects.builtin import LocationAttr, ModuleOp, UnitAttr
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, OpResult, SSAValue

from fulgurite.ir import calls, functions
from fulgurite.ir.builder import CHECKPOINT
from fulgurite.ir.op import Effect, Op, producer
from fulgurite.ir.origins import listing
from fulgurite.ir.remarks import remark
from fulgurite.ir.types import has_grad
from fulgurite.ir.value import Value
from fulgurite.passes.repeats.steps import Steps

# The values that have the same part in each of the stretches.
Column = tuple[SSAValue, ...]


class SharedBody:
    def __init__(self, steps: Steps, stretches: Sequence[Sequence[Op]]) -> None:
        """`stretches` have one signature. The function that holds them stays as it is."""
        self._steps, self._stretches, self._block = steps, stretches, Block()
        self._inside: dict[Column, SSAValue] = {}
        self._arguments: list[Column] = []
        self._marks = {op.attributes.get(CHECKPOINT) for op in stretches[0]}
        rows = list(zip(*stretches, strict=True))
        # For each place in the first stretch's code, the places in all.
        self._places = {id(row[0].location): _locations(row) for row in rows}
        self._same_in_all: set[SSAValue] = set()
        # Whether each call would compute something that flat code computes once.
        self.repeats_work = False
        for row in rows:
            copy = self._copy(row)
            self.repeats_work |= not self._same_in_all.isdisjoint(copy.results)
        self._leaving = list(map(steps.leaving, stretches))
        self._block.add_op(ReturnOp(*map(self._read, zip(*self._leaving, strict=True))))

    def _copy(self, row: Sequence[Op]) -> Op:
        operands = list(map(self._read, zip(*(op.operands for op in row), strict=True)))
        copy = row[0].clone_without_regions(clone_operands=False)
        copy.operands = operands
        if copy.attributes.get(CHECKPOINT) not in self._marks:  # A view that is made late.
            copy.attributes.pop(CHECKPOINT, None)
        self._block.add_op(copy)
        self._inside.update(
            zip(zip(*(op.results for op in row), strict=True), copy.results, strict=True)
        )
        self._places.setdefault(id(copy.location), _locations(row))
        if copy.effect is Effect.NONE and self._same_in_all.issuperset(operands):
            self._same_in_all.update(copy.results)
        return copy

    def _read(self, column: Column) -> SSAValue:
        if column not in self._inside:
            if row := self._equal_free_ops(column):
                self._copy(row)
            else:
                arg = self._block.insert_arg(column[0].type, len(self._arguments))
                self._inside[column] = arg
                self._arguments.append(column)
                if len(set(column)) == 1:
                    self._same_in_all.add(arg)
        return self._inside[column]

    def _equal_free_ops(self, column: Column) -> Sequence[Op]:
        """Inside, kernels see through them. But the gradients of one view are summed first."""
        row = [op for op in map(producer, column) if op and op in self._steps.free]
        if len(row) < len(column) or (has_grad(column[0].type) and len(set(column)) == 1):
            return ()
        kinds = {(self._steps.label(x.op), x.index) for x in column if isinstance(x, OpResult)}
        return row if len(kinds) == 1 else ()

    def call_from(self, module: ModuleOp) -> None:
        """Add the function, and put a call in the place of each stretch."""
        func = functions.add_function(module, "repeated", self._block)
        places = list(zip(*self._places.values(), strict=True))
        func.attributes[calls.REPEATED], func.location = UnitAttr(), listing(places[0])
        made: list[Op] = []
        for stretch, own, *operands in zip(self._stretches, places, *self._arguments, strict=True):
            arguments = [calls.reference_to(func), list(map(Value, operands))]
            made.append(op := calls.call.create(arguments, func.function_type.outputs.data))
            op.location, block = listing(own), stretch[-1].parent
            assert block is not None
            block.insert_op_after(op, stretch[-1])
        remark(made[0], f"{len(made)} stretches of {len(self._stretches[0])} ops are compiled once")
        for op, stretch, leaving in zip(made, self._stretches, self._leaving, strict=True):
            for old, new in zip(leaving, op.results, strict=True):
                old.replace_all_uses_with(new)
            self._erase(stretch, op)

    def _erase(self, stretch: Sequence[Op], call: Op) -> None:
        """Of the views among its ops, those that outlive it move behind the call."""
        block, span = call.parent, [stretch[0]]
        assert block is not None
        while isinstance(following := span[-1].next_op, Op) and following is not call:
            span.append(following)
        for op in reversed(span):
            if op not in self._steps.free or all(y.first_use is None for y in op.results):
                block.erase_op(op)
            elif op.operands and functions.storage_root(op.operands[0]).owner is call:
                op.detach()
                block.insert_op_after(op, call)


def _locations(row: Sequence[Op]) -> list[LocationAttr]:
    return [op.location for op in row]
