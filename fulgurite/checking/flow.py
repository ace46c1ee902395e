"""Follows the elements of a value to the ops that read them, through functions and regions."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fulgurite.dialects import fusion
from fulgurite.dialects.torch import autograd, control, flow
from fulgurite.dialects.torch.aten import Aten
from fulgurite.ir import calls, functions
from fulgurite.ir.op import Op
from fulgurite.ir.types import can_have_grad
from fulgurite.ir.value import Value

# These ops, and views, hand on elements as they are.
_MOVES = {
    *("_to_copy", "cast", "clone", "cat", "stack", "pad", "constant_pad_nd", "where", "repeat"),
    *("masked_fill", "flip", "roll", "gather", "index", "index_select", "embedding"),
}


class Reader(NamedTuple):
    op: Op
    parameter: str
    # What the op takes there.
    value: Value
    # Whether the elements are still the same, or arithmetic has changed them.
    intact: bool


def family_of(op: Op) -> str:
    """`gather` for both `prim.gather` and `torch.aten.gather.default`."""
    return op.name.split(".")[2 if isinstance(op.operator, Aten) else 1].rstrip("_")


class Flow:
    def __init__(self, module: ModuleOp) -> None:
        # For each value, the others that it becomes across the edge of a function or region.
        self._same: defaultdict[SSAValue, list[SSAValue]] = defaultdict(list)
        for op in (op for op in module.walk() if isinstance(op, Op)):
            if flow.is_flow(op):
                self._enter_regions(op)
                continue
            if fusion.is_fused(op):
                block, passed = fusion.own_body(op), op.operands
            elif op.operator is control.checkpoint:
                block, passed = op.regions[0].block, op.operands
            elif op.operator in (autograd.call, calls.call):
                block, passed = autograd.callee(op, module).body.block, op.operands
            elif op.operator is autograd.attach:
                block = autograd.callee(op, module).body.block
                passed = [value.ssa for value in op.argument("saved")]
            else:
                continue
            pairs: list[tuple[SSAValue, SSAValue]] = list(zip(passed, block.args, strict=False))
            if op.operator is not autograd.attach:
                pairs += zip(functions.terminator(block).operands, op.results, strict=True)
            for outer, inner in pairs:
                self._same[outer].append(inner)

    def _enter_regions(self, op: Op) -> None:
        for region in op.regions:
            for x, arg in zip(flow.operands_of(op).flat, region.block.args, strict=True):
                self._same[x.ssa].append(arg)
        for block in flow.bodies_of(op):
            for x, y in zip(functions.terminator(block).operands, op.results, strict=True):
                self._same[x].append(y)

    def readers(self, start: SSAValue) -> Iterator[Reader]:
        """Only integers are followed through arithmetic."""
        waiting, seen = [(start, True)], set()
        while waiting:
            if (entry := waiting.pop()) in seen:
                continue
            seen.add(entry)
            ssa, intact = entry
            waiting += [(same, intact) for same in self._same.get(ssa, ())]
            for op in dict.fromkeys(functions.users(ssa)):
                if not isinstance(op, Op) or op.operator.infer is None or op.operator.variadic:
                    continue
                value = Value(ssa)
                for (name, _, _), given in zip(op.operator.parameters, op.arguments, strict=True):
                    if value == given or (isinstance(given, tuple) and value in given):
                        yield Reader(op, name, value, intact)
                        if name not in ("index", "indices"):
                            waiting += _followed(op, value, intact)


def _followed(op: Op, value: Value, intact: bool) -> list[tuple[SSAValue, bool]]:
    tensors = [y for y in op.values if y.is_tensor and y.dtype != torch.bool]
    if op.operator.is_view or family_of(op) in _MOVES:
        return [(y.ssa, intact) for y in tensors]
    whole = [y for y in tensors if not can_have_grad(y.dtype) and not can_have_grad(value.dtype)]
    return [(y.ssa, False) for y in whole]
