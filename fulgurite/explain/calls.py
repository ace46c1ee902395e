"""What each kernel and library call of a graph costs, and how long it took."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
from xdsl.dialects.builtin import ModuleOp

from fulgurite.analysis.costs import Cost, costs_inside, does_work
from fulgurite.analysis.roles import Direction, directions
from fulgurite.explain.labels import name_of
from fulgurite.explain.locations import locations_of
from fulgurite.ir import functions
from fulgurite.ir.errors import Location
from fulgurite.ir.op import Op
from fulgurite.ir.shape_env import ShapeEnv


class Lap(NamedTuple):
    """All the runs of an op in one step: the symbols' values in each, and their total time."""

    symbols: Sequence[Mapping[str, Any]]
    seconds: float


@attrs.frozen
class Call:
    """One launch of a kernel, library call, other op or copy in a graph's host code.

    If it was measured, its figures are for all its `runs` in a step, at the sizes of those.
    Otherwise they are for one run at the sizes that the graph was compiled for.
    """

    name: str
    direction: Direction
    places: tuple[Location, ...]
    # By the path of each `nn.Module` whose own ops are in it.
    costs: Mapping[str, Cost] = attrs.field(hash=False)
    seconds: float | None = None
    runs: int = 0

    @property
    def modules(self) -> tuple[str, ...]:
        """The one that moves the most bytes comes first."""
        return tuple(sorted(self.costs, key=lambda path: -self.costs[path].bytes))

    @property
    def flops(self) -> int:
        return sum(cost.flops for cost in self.costs.values())

    @property
    def bytes(self) -> int:
        return sum(cost.bytes for cost in self.costs.values())

    def seconds_of(self, module: str) -> float:
        """A module's share of the time, which is its share of the bytes."""
        share = self.costs[module].bytes / self.bytes if self.bytes else 1 / len(self.costs)
        return share * (self.seconds or 0)


def calls_of(module: ModuleOp, laps: Mapping[Op, Lap]) -> dict[Op, Call]:
    """In the order of the module."""
    shape_env = ShapeEnv(module)
    return {
        op: _call(op, direction, shape_env, laps.get(op))
        for func, direction in directions(module).items()
        for op in filter(does_work, functions.body(func))
    }


def _call(op: Op, direction: Direction, shape_env: ShapeEnv, lap: Lap | None) -> Call:
    parts, costs = costs_inside(op, shape_env), defaultdict[str, Cost](Cost)
    runs: Iterable[Any] = lap.symbols if lap else [shape_env]
    for symbols in runs:
        for part, cost in parts.items():
            costs[part.module] += cost.at(symbols)
    call = Call(name_of(op), direction, locations_of(parts), dict(costs))
    return attrs.evolve(call, seconds=lap.seconds, runs=len(lap.symbols)) if lap else call
