"""The choice between saving and recomputing, as a minimum cut."""

from collections.abc import Callable, Sequence, Set
from typing import Any

from xdsl.ir import SSAValue

from fulgurite.ir.op import Op, producer
from fulgurite.passes.rematerialize.flows import side_of_sink

# What a cut puts on backward's side: the ops that run there, and the values that it has.
Side = Set[Op | SSAValue]
_SOURCE, _SINK = 0, 1


class Network:
    """The forward ops from which `needed` follows, back to those that cannot be repeated."""

    def __init__(self, needed: Sequence[SSAValue], can_repeat: Callable[[Op], bool]) -> None:
        self.needed = needed
        # Each value's op, where that can run again.
        self._makers: dict[SSAValue, Op | None] = {}
        self.ops: dict[Op, None] = {}
        waiting = list(needed)
        while waiting:
            if (value := waiting.pop()) in self._makers:
                continue
            op = producer(value)
            if op is None or not can_repeat(op):
                self._makers[value] = None
            else:
                self._makers[value] = op
                self.ops[op] = None
                waiting += op.operands

    def cut(
        self,
        of_saving: Callable[[SSAValue], int | None],
        of_repeating: Callable[[Op], int] | None = None,
        between: tuple[Side, Side] | None = None,
    ) -> Side:
        """The cheapest side; among equals, the smallest. It may be known to lie `between` two."""
        everything = [*self._makers, *self.ops]
        least, most = between or (set(), set(everything))
        least = {*least, *self.needed}
        undecided = [item for item in everything if item in most and item not in least]
        nodes: dict[Any, int] = dict.fromkeys(least, _SINK)
        nodes.update((item, index) for index, item in enumerate(undecided, 2))
        capacities: dict[tuple[int, int], int | None] = {}

        def connect(start: object, end: object, capacity: int | None) -> None:
            edge = tail, head = nodes.get(start, _SOURCE), nodes.get(end, _SOURCE)
            is_never_cut = tail in (_SINK, head) or head == _SOURCE
            is_always_cut = edge == (_SOURCE, _SINK)
            if not is_never_cut and not is_always_cut:
                other = capacities.get(edge, 0)
                capacities[edge] = None if capacity is None or other is None else capacity + other

        for value, op in self._makers.items():
            connect(op, value, of_saving(value))
        for op in self.ops:
            if of_repeating is not None:
                connect(None, op, of_repeating(op))
            for operand in op.operands:
                connect(operand, op, None)
        late = side_of_sink(capacities, _SOURCE, _SINK)
        return {item for item, node in nodes.items() if node in late}

    def walk(self, side: Side) -> tuple[list[SSAValue], list[Op]]:
        """The values to save, and the ops to run again, if backward may run those of `side`."""
        saved: dict[SSAValue, None] = {}
        repeated: dict[Op, None] = {}
        waiting: list[SSAValue] = list(self.needed)
        while waiting:
            op = self._makers[value := waiting.pop()]
            if op is None or op not in side:
                saved[value] = None
            elif op not in repeated:
                repeated[op] = None
                waiting += op.operands
        return [value for value in saved if producer(value) not in repeated], list(repeated)
