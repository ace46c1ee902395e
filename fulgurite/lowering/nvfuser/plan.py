"""Cuts a kernel into groups, each of a form that one of nvFuser's schedulers is made for.

nvFuser can cut a fusion itself, but it then stores what we would recompute, and it compiles some
mixtures of shapes wrongly. So all outputs of a group have either all of its axes, or those that
one of its reductions keeps.
"""

import itertools
from collections.abc import Iterator, Sequence

import attrs
import torch
from xdsl.ir import SSAValue

from fulgurite.dialects import prim
from fulgurite.dialects.fusion import Kernel
from fulgurite.ir import functions, sizes
from fulgurite.ir.interfaces import made_by
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.ir.value import Value
from fulgurite.lowering.loops.description import TargetDescription
from fulgurite.lowering.loops.form import Buffer, ScalarOperand
from fulgurite.lowering.loops.loop_fusion import Statement
from fulgurite.lowering.loops.work import Work
from fulgurite.lowering.nvfuser.groups import SQUARES, Axes, Group, Output, Stored, elements_of

# How many elements of a row one block holds.
ROW_OF_A_BLOCK = 1 << 15

# Arithmetic is cheap here, next to traffic to memory and to launches.
_DESCRIPTION = TargetDescription(stored_if_shared=64, stored_if_repeated=24)
# How many reduced elements stay on chip until their total is known.
_ROW_OF_A_CLUSTER, _LONGEST_COLUMN = 1 << 18, 1024


@attrs.frozen
class Plan:
    operands: Sequence[Buffer | ScalarOperand]
    results: Sequence[Buffer]
    # Each after those whose buffers it loads.
    groups: Sequence[Group]
    # Buffers of indices, each with the size that they must be below.
    checks: Sequence[tuple[Buffer, Size]]
    shape_env: ShapeEnv


def longest_row(device: torch.device) -> int:
    """From Hopper on, a cluster of blocks can share a row."""
    is_present = device.type == "cuda" and torch.cuda.is_available()
    has_clusters = is_present and torch.cuda.get_device_capability(device) >= (9, 0)
    return _ROW_OF_A_CLUSTER if has_clusters else ROW_OF_A_BLOCK


def plan(kernel: Kernel) -> Plan:
    shape_env = kernel.shape_env
    work = Work(kernel, shape_env, _DESCRIPTION)
    checks = _checks(kernel, work)
    planner = _Planner(work, shape_env, longest_row(kernel.device))
    statements = [
        attrs.evolve(statement, order=work.order(statement.value)) for statement in work.statements
    ]
    for statement in _columns_last(statements, work.stored):
        planner.place(statement)
    return Plan(work.operands, work.results, planner.groups, checks, shape_env)


def _checks(kernel: Kernel, work: Work) -> list[tuple[Buffer, Size]]:
    """Adds a statement for the indices of each gather that are not in memory yet."""
    bounds: dict[tuple[SSAValue, Size], None] = {}
    for op in functions.ops_of(kernel.body):
        if op.operator is prim.gather:
            x, dim, index = op.arguments
            while inner := made_by(index, prim.broadcast, prim.reshape, prim.permute):
                index = inner[0]
            if not (made_by(index, prim.iota) and sizes.provably_le(index.numel, x.shape[dim])):
                bounds[index.ssa, x.shape[dim]] = None
    buffers = {value: place for value, place in work.stored.items() if isinstance(place, Buffer)}
    for index, _ in bounds:
        if index not in buffers:
            buffers[index] = work.temporary(index)
            work.statements.append(work.copy(index, buffers[index]))
    return [(buffers[index], size) for index, size in bounds]


def _columns_last(statements: Sequence[Statement], stored: Stored) -> list[Statement]:
    """A reduction of columns can join one of rows only when that has all of its readers."""
    ranks: dict[Buffer, int] = {}
    read = {statement: Group.of(statement, stored).read for statement in statements}
    for statement in statements:
        earlier = max((ranks.get(buffer, 0) for buffer in read[statement]), default=0)
        ranks[statement.buffer] = earlier + bool(
            statement.reduction and statement.order[-1] not in statement.reduced
        )
    awaited = set[Buffer]().union(*read.values())
    # What nothing waits for comes late too, and joins a group instead of attracting others to one.
    return sorted(
        statements, key=lambda t: (ranks[t.buffer], not (t.reduction or t.buffer in awaited))
    )


def _deviating(statement: Statement) -> Value | None:
    """The `x` of a statement that is `sum((x - sum(x) / count) ** 2)`."""
    factors = made_by(Value(statement.value), prim.mul)
    terms = factors and factors[0] == factors[1] and made_by(factors[0], prim.sub)
    spread = terms and made_by(terms[1], prim.broadcast)
    fraction = spread and made_by(spread[0], prim.div)
    total = fraction and made_by(fraction[0], prim.sum)
    if statement.reduction != "sum" or not (terms and fraction and total):
        return None
    x, dims = total
    count = sizes.product(statement.shape[dim] for dim in statement.reduced)
    is_mean = fraction[1] == count and set(dims) == set(statement.reduced)
    return x if is_mean and x == terms[0] and x.dtype.is_floating_point else None


class _Planner:
    def __init__(self, work: Work, shape_env: ShapeEnv, longest_row: int) -> None:
        self._work, self._shape_env, self._longest_row = work, shape_env, longest_row
        self.groups: list[Group] = []

    def place(self, statement: Statement) -> None:
        """In the first group that can take it, or else in a new one."""
        alone = Group.of(statement, self._work.stored)
        x = _deviating(statement)
        if x is not None and not self._stays_on_chip(
            alone, alone.outputs[statement.buffer].reduced
        ):
            statement = attrs.evolve(statement, value=x.ssa, reduction=SQUARES)
            alone = Group.of(statement, self._work.stored)
        feeders = (
            number for number, group in enumerate(self.groups) if alone.read & group.outputs.keys()
        )
        ready = range(max(feeders, default=0), len(self.groups))
        for attempt, number in itertools.product((self._sharing, self._beside), ready):
            if joined := attempt(self.groups[number], statement, alone):
                self.groups[number] = joined
                return
        self.groups.append(alone)

    def _sharing(self, group: Group, statement: Statement, alone: Group) -> Group | None:
        """With the statement, if that saves reading or writing a tensor."""
        for axes in _places(group, statement) if alone.read & {*group.outputs, *group.read} else ():
            joined = group.joined(statement, axes)
            if joined.is_consistent and _is_linked(joined) and self._is_schedulable(joined):
                return joined
        return None

    def _beside(self, group: Group, statement: Statement, alone: Group) -> Group | None:
        """With the statement, if that at least saves a launch, as for a model's step counts."""
        if group.is_small and alone.is_small and elements_of(group.axes) == statement.width(0):
            joined = group.joined(statement, group.axes)
            return joined if joined.is_consistent and joined.is_small else None
        return None

    def _stays_on_chip(self, group: Group, reduced: Axes) -> bool:
        most = self._longest_row if group.axes[-1] in reduced else _LONGEST_COLUMN
        return self._shape_env.hint(elements_of(reduced)) <= most

    def _is_schedulable(self, group: Group) -> bool:
        whole = [output for output in group.outputs.values() if output.member.axes == group.axes]
        kinds = {output.reduced for output in whole} - {()}
        # The axes of the totals that are spread over the reduced elements again.
        awaited = {
            tuple(axis for axis in group.axes if axis not in source.kept)
            for source in _sources(group, *whole)
        } - {()}
        if len(kinds) < 2:
            return all(self._stays_on_chip(group, reduced) for reduced in awaited)
        outer, inner = sorted(kinds, key=lambda reduced: group.axes[0] not in reduced)[:2]
        fits = self._shape_env.hint(elements_of(inner)) <= ROW_OF_A_BLOCK
        return len(kinds) == 2 and (*outer, *inner) == group.axes and awaited == {inner} and fits


def _places(group: Group, statement: Statement) -> Iterator[Axes]:
    """The axes that `statement` could run over."""
    kept = () if statement.reduction else (output.kept for output in group.outputs.values())
    for axes in dict.fromkeys((group.axes, *kept)):
        if elements_of(axes) == statement.width(0):
            yield axes


def _sources(group: Group, *readers: Output) -> list[Output]:
    fan_in = group.fan_in(*(reader.value for reader in readers))
    return [source for scalar in fan_in if (source := group.source_of(scalar))]


def _is_linked(group: Group) -> bool:
    """Whether the last member shares with the others a tensor that has all of its axes."""
    *others, last = group.outputs.values()
    axes = last.member.axes
    if any(source.kept == axes for source in _sources(group, last)):
        return True
    shared = group.fan_in(last.value) & group.fan_in(*(other.value for other in others))
    return axes == group.axes and any(group.varying[scalar] == set(axes) for scalar in shared)
