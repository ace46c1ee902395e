"""Statements that run over the same axes, and so can be one definition.

Views, reshapes and concatenations have all become index arithmetic here. Axes are split until
that arithmetic is linear wherever it can be, so that a load is a strided view of its buffer.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs
from xdsl.ir import SSAValue

from fulgurite.analysis import indexing
from fulgurite.analysis.indexing import ZERO, Index, Variable
from fulgurite.ir import sizes
from fulgurite.ir.sizes import Size
from fulgurite.lowering.loops.elements import Elements, Position
from fulgurite.lowering.loops.form import Buffer, Scalar, ScalarOperand, loads_in
from fulgurite.lowering.loops.loop_fusion import Statement

# Outermost first.
Axes: TypeAlias = tuple[Variable, ...]
Stored: TypeAlias = Mapping[SSAValue, Buffer | ScalarOperand]

# The reduction that gives the sum of squared deviations from the mean, in one pass.
SQUARES = "squares"

# nvFuser takes eight dimensions, and a lookup may add one.
_MAX_AXES = 7
_MAX_PARTS = 8
_SMALL = 1 << 15


@attrs.frozen
class Member:
    """A statement, with the axes that number its elements: all, or those that a reduction keeps."""

    statement: Statement
    axes: Axes

    def position(self) -> Position:
        shape, order = self.statement.shape, self.statement.order
        extents, wanted = tuple(x.extent for x in self.axes), tuple(shape[dim] for dim in order)
        found = indexing.reshaped(list(map(indexing.of, self.axes)), extents, wanted)
        by_dim = dict(zip(order, found, strict=True))
        return tuple(by_dim.get(dim, ZERO) for dim in range(len(shape)))


@attrs.frozen
class Output:
    """`value` goes to `offset` of the member's buffer, reduced over the axes that are not in it."""

    member: Member
    offset: Index
    value: Scalar

    @property
    def kept(self) -> Axes:
        return tuple(axis for axis in self.member.axes if axis in self.offset.terms)

    @property
    def reduced(self) -> Axes:
        return tuple(axis for axis in self.member.axes if axis not in self.offset.terms)


def elements_of(axes: Sequence[Variable]) -> Size:
    return sizes.product(axis.extent for axis in axes)


def is_linear(index: Index) -> bool:
    return all(isinstance(atom, Variable) for atom in index.terms)


class Group:
    """The axes of its first member are those of the group."""

    def __init__(self, members: Sequence[Member], stored: Stored) -> None:
        self.members, self.axes, self._stored = members, members[0].axes, stored
        self._elements = Elements(stored)
        self.outputs: dict[Buffer, Output] = {}
        for member in members:
            statement, position = member.statement, member.position()
            value = statement.element(self._elements, position)
            if statement.reduction == SQUARES:
                # Welford's method starts from a mean of 0, and would overflow far from it.
                first = tuple(
                    ZERO if dim in statement.reduced else i for dim, i in enumerate(position)
                )
                value = self._elements.difference(value, statement.element(self._elements, first))
            self.outputs[statement.buffer] = Output(member, statement.offset(position), value)
        # Each after its inputs.
        self.scalars = self._elements.scalars
        self.read = {buffer for buffer, _ in loads_in(self.scalars)}

    @staticmethod
    def of(statement: Statement, stored: Stored) -> "Group":
        """With as few axes as will do, or else one for each dimension."""
        unmerged = tuple(Variable(f"a{dim}", statement.shape[dim]) for dim in statement.order)
        flat = (Variable("a", statement.width(0)),) if unmerged else ()
        group = Group([Member(statement, flat)], stored).refined()
        return group if group.is_consistent else Group([Member(statement, unmerged)], stored)

    def joined(self, statement: Statement, axes: Axes) -> "Group":
        return Group([*self.members, Member(statement, axes)], self._stored).refined()

    @property
    def is_consistent(self) -> bool:
        """Whether each buffer is filled by a tensor over the axes, and read only as that."""
        loads = (scalar.detail for scalar in self.scalars if scalar.op == "load")
        return all(is_linear(output.offset) for output in self.outputs.values()) and all(
            self.outputs[buffer].offset == offset
            for buffer, offset in loads
            if buffer in self.outputs
        )

    @property
    def is_small(self) -> bool:
        """Whether it is pointwise work on a vector, which takes less time than its launch."""
        count = elements_of(self.axes)
        is_flat = len(self.axes) <= 1 and not any(
            member.statement.reduction for member in self.members
        )
        return is_flat and not sizes.is_symbolic(count) and count <= _SMALL

    def source_of(self, scalar: Scalar) -> Output | None:
        """The output of this group that a load reads."""
        return self.outputs.get(scalar.detail[0]) if scalar.op == "load" else None

    def fan_in(self, *values: Scalar, through_outputs: bool = False) -> set[Scalar]:
        """The scalars that `values` are computed from, themselves included."""
        found = set(values)
        for scalar in reversed(self.scalars):
            if scalar in found:
                found.update(scalar.inputs())
                if through_outputs and (source := self.source_of(scalar)):
                    found.add(source.value)
        return found

    @functools.cached_property
    def varying(self) -> dict[Scalar, set[Variable]]:
        """The axes along which each scalar may vary."""
        varying: dict[Scalar, set[Variable]] = {}
        for scalar in self.scalars:
            atoms = scalar.index.atoms() if scalar.index else ()
            own = {atom for atom in atoms if isinstance(atom, Variable)}
            varying[scalar] = own.union(*map(varying.__getitem__, scalar.inputs()))
        return varying

    def refined(self) -> "Group":
        if len(self.axes) >= _MAX_AXES or not (split := next(self._splits(), None)):
            return self
        old, *extents = split
        new = [Variable(f"{old.key}_{index}", extent) for index, extent in enumerate(extents)]
        members = [
            Member(
                m.statement, tuple(x for axis in m.axes for x in (new if axis == old else [axis]))
            )
            for m in self.members
        ]
        return Group(members, self._stored).refined()

    def _splits(self) -> Iterator[tuple[Variable, Size, Size]]:
        """Ways to remove a division, or to give each part of a `cat` one index of an axis."""
        offsets = [output.offset for output in self.outputs.values()]
        yield from indexing.periods(offsets + [x.index for x in self.scalars if x.index], self.axes)
        for index, bound in self._elements.open_tests:
            axis, cut = (index + -index.constant).sole_atom, sizes.normalize(bound - index.constant)
            if isinstance(axis, Variable) and isinstance(axis.extent, int) and isinstance(cut, int):
                part = math.gcd(axis.extent, cut)
                if 1 < part < axis.extent <= part * _MAX_PARTS:
                    yield axis, axis.extent // part, part
