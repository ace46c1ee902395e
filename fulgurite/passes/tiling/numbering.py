"""Tells which values are equal by construction, also across the directions of a joint function."""

from collections.abc import Hashable

from xdsl.ir import SSAValue

from fulgurite.dialects import prim
from fulgurite.dialects.torch.outlining import is_known_everywhere
from fulgurite.ir.op import producer
from fulgurite.ir.tags import own_attributes


class Numbering:
    """Calling it gives the first value that it has seen of those that equal the given one."""

    def __init__(self) -> None:
        self._first: dict[Hashable, SSAValue] = {}
        self._known: dict[SSAValue, SSAValue] = {}

    def __call__(self, value: SSAValue) -> SSAValue:
        waiting = [value]
        while waiting:
            x, op = waiting[-1], producer(waiting[-1])
            if x in self._known or not op or not (prim.kind_of(op) or is_known_everywhere(x)):
                self._known.setdefault(waiting.pop(), x)
            elif missing := [y for y in op.operands if y not in self._known]:
                waiting += missing
            else:
                operands = map(self._known.__getitem__, op.operands)
                key = op.operator, op.properties["args"], x.type, own_attributes(op), *operands
                self._known[waiting.pop()] = self._first.setdefault(key, x)
        return self._known[value]
