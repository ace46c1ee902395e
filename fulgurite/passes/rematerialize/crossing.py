"""Finds a comparison whose two sides may follow from one inexact value by way of a call.

Such a value has to be pinned, which takes flat code.
"""

import enum
from collections import defaultdict
from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fulgurite.dialects.torch import outlining, saving
from fulgurite.dialects.torch.library import is_custom
from fulgurite.ir import calls, functions
from fulgurite.ir.op import Op
from fulgurite.passes.autodiff.partition import Partitioned
from fulgurite.passes.rematerialize import pinning


class _History(enum.IntFlag):
    # It follows by exact ops from a pointwise function such as `sin`.
    INEXACT = enum.auto()
    # On the way it has entered or left a repeated function.
    CROSSED = enum.auto()
    # On the way an op such as a maximum has picked among the elements.
    CHOSEN = enum.auto()


def inline_if_compared_across_calls(module: ModuleOp) -> None:
    if calls.has_repeated(module) and _Histories(module).meet():
        outlining.inline_layers(module)


class _Histories:
    def __init__(self, module: ModuleOp) -> None:
        self._ops = functions.bodies(module)
        self._edges: defaultdict[SSAValue, list[tuple[SSAValue, int]]] = defaultdict(list)
        for func, own in calls.repeated_calls(module).items():
            for op in own:
                entering = zip(op.operands, func.args, strict=True)
                for x, y in (*entering, *zip(functions.returned(func), op.results, strict=True)):
                    self._edges[x].append((y, _History.CROSSED.value))
        for partitioned in Partitioned.all_in(module):
            for backward in partitioned.nodes:
                for x, y in zip(partitioned.saved_for(backward), backward.args, strict=False):
                    self._edges[x].append((y, 0))
        self._known: defaultdict[SSAValue, int] = defaultdict(int)
        sources = filter(pinning.is_inexact_function, self._ops)
        waiting: list[tuple[SSAValue, int]] = [
            (op.results[0], _History.INEXACT.value) for op in sources
        ]
        while waiting:
            x, history = waiting.pop()
            if history & ~self._known[x]:
                self._known[x] |= history
                waiting += ((y, history | added) for y, added in self._following(x))

    def _following(self, x: SSAValue) -> Iterator[tuple[SSAValue, int]]:
        yield from self._edges.get(x, ())
        for op in functions.users(x):
            if not isinstance(op, Op) or op.regions or op.operator in (calls.call, saving.pin):
                continue
            if op.results and not pinning.is_inexact_function(op) and not pinning.rounds_sums(op):
                added = _History.CHOSEN.value if pinning.may_choose(op) else 0
                yield from ((y, added) for y in op.results)

    def meet(self) -> bool:
        for op in self._ops:
            compares = op.operator in pinning.COMPARISONS or is_custom(op)
            if compares or op.operator in pinning.DIFFERENCES:
                sides = [_History(self._known[x]) for x in set(op.operands) if self._known.get(x)]
                wanted = _History.CROSSED if compares else _History.CROSSED | _History.CHOSEN
                if len(sides) > 1 and all(any(x in side for side in sides) for x in wanted):
                    return True
        return False
