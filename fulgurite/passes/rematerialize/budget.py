"""Meets a limit on the saved bytes at the least added work.

At any price of work in bytes, the best choice is a minimum cut. The search narrows in on the
price at which the budget is just met, then spends what is left on the costliest ops.
"""

import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from xdsl.ir import SSAValue

from fulgurite.ir import functions, sizes
from fulgurite.ir.op import Op, source_line
from fulgurite.ir.types import TensorType
from fulgurite.passes.rematerialize.costs import Costs
from fulgurite.passes.rematerialize.cut import Network, Side

Budget: TypeAlias = float | int | str

_UNITS = {"b": 1} | {
    f"{prefix}{kind}b": base**power
    for power, prefix in enumerate("kmgt", 1)
    for kind, base in (("", 1000), ("i", 1024))
}
_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*([a-z]*)\s*", re.ASCII)
_SLACK = 1 << 20
_GOLDEN_RATIO = 0.6180339887


def parse_budget(budget: Budget) -> float | int:
    """A fraction as a float, or bytes as an int."""
    number: object = budget
    if isinstance(budget, str) and (match := _SIZE.fullmatch(budget.lower())):
        number = float(match[1]) if not match[2] else None
        if match[2] in _UNITS:
            return int(float(match[1]) * _UNITS[match[2]])
    if isinstance(number, int | float) and not isinstance(number, bool) and 0 <= number <= 1:
        return float(number)
    raise ValueError(
        f'a budget is a fraction from 0 to 1, or a size such as "4GiB", got {budget!r}'
    )


class _Choice(NamedTuple):
    saved: list[SSAValue]
    repeated: list[Op]
    bytes: int
    work: int


def meet_budget(
    budget: Budget, needed: Sequence[SSAValue], default: Collection[SSAValue], costs: Costs
) -> Collection[SSAValue]:
    wanted, by_default = parse_budget(budget), sum(map(costs.bytes_of, default))
    limit = wanted if isinstance(wanted, int) else int(wanted * by_default)
    saved = default
    if by_default > limit:
        search = _Search(needed, costs)
        least = search.choice(search.smallest)
        # A small subgraph, such as the loss after a graph break, may have nothing to recompute.
        is_small_subgraph = isinstance(wanted, float) and costs.shape_env.is_part_of_a_call
        slack = _SLACK if is_small_subgraph else 0
        if least.bytes > limit + slack:
            raise ValueError(_cannot_meet(budget, limit, least, by_default, costs))
        # Sizes that grow step by step should not compile again at each.
        may_grow = isinstance(wanted, int) and sizes.is_symbolic(_total(default, costs))
        aim = max(limit * 2 // 3 if may_grow else limit, least.bytes)
        saved = search.spend_the_rest(search.just_within(aim), aim).saved
    if isinstance(wanted, int):
        # Sizes that outgrow the budget get a choice of their own.
        costs.shape_env.assume(sizes.call("le", _total(saved, costs), limit))
    return saved


def _total(saved: Collection[SSAValue], costs: Costs) -> sizes.Size:
    types = [x.type for x in saved if costs.bytes_of(x) and isinstance(x.type, TensorType)]
    # No guard can ask about a size that depends on data, so its estimate has to do.
    hint = costs.shape_env.hint
    counts = (hint(x.numel) if sizes.depends_on_data(x.shape) else x.numel for x in types)
    return sum(count * type.dtype.itemsize for count, type in zip(counts, types, strict=True))


def _cannot_meet(budget: Budget, limit: int, least: _Choice, by_default: int, costs: Costs) -> str:
    largest = max(least.saved, key=costs.bytes_of)
    what = f"from {source_line(largest.owner)}" if isinstance(largest.owner, Op) else "an input"
    fraction = math.ceil(1000 * least.bytes / by_default) / 1000
    return (
        f"budget={budget} allows {limit:,} saved bytes, but the least possible is {least.bytes:,} "
        f"(budget={fraction}). The largest value that has to be saved is {what}: {largest.type}"
    )


class _Search:
    def __init__(self, needed: Sequence[SSAValue], costs: Costs) -> None:
        self._costs, self._network = costs, Network(needed, costs.can_repeat)
        # Equal layers differ a little, so that they give way one at a time and evenly spread.
        self._work = {
            op: round(costs.of_repeating(op) * (100 + (index * _GOLDEN_RATIO) % 1))
            for index, op in enumerate(functions.ops_of(costs.block))
            if op in self._network.ops
        }
        self.smallest = self._cut(sum(self._work.values()) + 1, 1, None)

    def _cut(self, per_byte: int, per_work: int, between: tuple[Side, Side] | None) -> Side:
        def of_saving(value: SSAValue) -> int | None:
            cost = self._costs.of_holding(value)
            return None if cost is None else cost * per_byte

        return self._network.cut(of_saving, lambda op: self._work[op] * per_work, between)

    def choice(self, side: Side) -> _Choice:
        saved, repeated = self._network.walk(side)
        work = sum(map(self._work.__getitem__, repeated))
        return _Choice(saved, repeated, sum(map(self._costs.bytes_of, saved)), work)

    def just_within(self, limit: int) -> _Choice:
        fits, fitting = self.smallest, self.choice(self.smallest)
        # At this price, only checkpoint regions are worth their work.
        quick = self._cut(1, 1, (set(), fits))
        while (quickest := self.choice(quick)).bytes > limit:
            # The price at which the two choices cost the same. No choice lies outside of them.
            per_byte, per_work = fitting.work - quickest.work, quickest.bytes - fitting.bytes
            side = self._cut(per_byte, per_work, (quick, fits))
            found = self.choice(side)
            if not fitting.bytes < found.bytes < quickest.bytes:
                return fitting
            if found.bytes <= limit:
                fits, fitting = side, found
            else:
                quick = side
        return quickest

    def spend_the_rest(self, choice: _Choice, limit: int) -> _Choice:
        def size(op: Op) -> int:
            return sum(map(self._costs.bytes_of, op.results))

        def may_save(op: Op) -> bool:
            return all(self._costs.of_holding(x) == self._costs.bytes_of(x) for x in op.results)

        calls = [op for op in choice.repeated if not self._costs.fuses(op) and may_save(op)]
        for call in sorted(calls, key=lambda op: -self._work[op] / (size(op) + 1)):
            if size(call) <= limit - choice.bytes:
                other = self.choice(set(choice.repeated) - {call})
                if other.bytes <= limit:
                    choice = other
        return choice
