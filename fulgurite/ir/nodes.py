"""xDSL's operations and values, with the same behaviour at a fraction of the cost.

Passes spend much of their time on reading operands, hashing values and `isinstance`. In xDSL each
of those is a call of a Python function, and here it is not. Only this file knows xDSL's fields.
"""

# pyright: reportIncompatibleMethodOverride=false, reportAttributeAccessIssue=false
# pyright: reportAssignmentType=false

from abc import ABCMeta
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, TypeGuard

from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr
from xdsl.ir import (
    Attribute,
    Block,
    BlockArgument,
    Operation,
    OpResult,
    Region,
    SSAValue,
    SSAValues,
    Use,
)

_NOTHING: Mapping[str, Attribute] = MappingProxyType({})
_TYPE = attrgetter("type")


class Concrete(ABCMeta):
    """For a class of xDSL's hierarchy whose only subclasses are those that inherit from it."""

    __instancecheck__ = type.__instancecheck__


is_ssa: Callable[[object], TypeGuard[SSAValue]] = type.__instancecheck__.__get__(SSAValue)


class _Result(OpResult):
    __hash__, __eq__ = object.__hash__, object.__eq__
    type, owner = property(attrgetter("_type")), property(attrgetter("op"))

    def erase(self, safe_erase: bool = True) -> None:
        if self.first_use is not None:
            super().erase(safe_erase)


class _Values(SSAValues):
    __getitem__ = tuple.__getitem__


class _Operands(_Values):
    """Assigning to an item changes the op, which then has a new tuple."""

    op: "Node"

    def __setitem__(self, index: int, value: SSAValue) -> None:
        values, use = list(self.op.operands), self.op._operand_uses[index]
        values[index].remove_use(use)
        value.add_use(use)
        values[index] = value
        self.op._hold(values)


class Node(Operation, metaclass=Concrete):
    """The base of `Op`."""

    def _hold(self, values: Iterable[SSAValue]) -> None:
        self._operands = _Operands(values)
        self._operands.op = self

    def _set_operands(self, values: Iterable[SSAValue]) -> None:
        old = self._operands
        self._hold(values)
        for value, use in zip(old, self._operand_uses, strict=False):
            value.remove_use(use)
        uses = []
        for index, value in enumerate(self._operands):
            uses.append(use := Use(self, index))
            value.add_use(use)
        self._operand_uses = tuple(uses)

    if not TYPE_CHECKING:
        __hash__, __eq__ = object.__hash__, object.__eq__
        operands = property(attrgetter("_operands"), _set_operands)
        next_op, prev_op = property(attrgetter("_next_op")), property(attrgetter("_prev_op"))

    @classmethod
    def create(
        cls,
        *,
        operands: Sequence[SSAValue] = (),
        result_types: Sequence[Attribute] = (),
        properties: Mapping[str, Attribute] = _NOTHING,
        attributes: Mapping[str, Attribute] = _NOTHING,
        location: LocationAttr | None = None,
        successors: Sequence[Block] = (),
        regions: Sequence[Region] = (),
    ) -> Self:
        op = cls.__new__(cls)
        op.parent = op._next_op = op._prev_op = None
        op._set_operands(operands)
        op.results = _Values([_Result(type, op, at) for at, type in enumerate(result_types)])
        op.properties, op.attributes = dict(properties), dict(attributes) if attributes else {}
        op.location, op.regions = UNKNOWN_LOC if location is None else location, ()
        if successors:
            op.successors = successors
        for region in regions:
            op.add_region(region)
        return op

    def set_results(self, kept: int, types: Sequence[Attribute]) -> None:
        """Its first `kept` results stay, and the others are new."""
        new = (_Result(type, self, at) for at, type in enumerate(types[kept:], kept))
        self.results = _Values([*self.results[:kept], *new])

    @property
    def result_types(self) -> Sequence[Attribute]:
        return tuple(map(_TYPE, self.results))

    @property
    def operand_types(self) -> Sequence[Attribute]:
        return tuple(map(_TYPE, self._operands))

    def parent_op(self) -> Operation | None:
        region = self.parent and self.parent.parent
        return region and region.parent

    def get_toplevel_object(self) -> Operation | Block | Region:
        node: Any = self
        while node.parent is not None:
            node = node.parent
        return node

    def is_ancestor(self, op: Operation | Block | Region) -> bool:
        return super().is_ancestor(op) if self.regions else op is self

    def clone(
        self,
        value_mapper: dict[SSAValue, SSAValue] | None = None,
        block_mapper: dict[Block, Block] | None = None,
        *,
        clone_name_hints: bool = True,
        clone_operands: bool = True,
    ) -> Self:
        if self.regions or self._successors or value_mapper is None:
            options = {"clone_name_hints": clone_name_hints, "clone_operands": clone_operands}
            return super().clone(value_mapper, block_mapper, **options)
        copy = self.create(
            operands=[value_mapper.get(x, x) for x in self._operands] if clone_operands else (),
            result_types=self.result_types,
            properties=self.properties,
            attributes=self.attributes,
            location=self.location,
        )
        for old, new in zip(self.results, copy.results, strict=True):
            value_mapper[old] = new
            if clone_name_hints and (name := old.name_hint) is not None:
                new.name_hint = name
        return copy


def listed(block: Block) -> list[Operation]:
    """The ops of a block."""
    ops, op = [], block.first_op
    while op is not None:
        ops.append(op)
        op = op._next_op
    return ops


def prepend_arguments(block: Block, like: Iterable[SSAValue]) -> list[BlockArgument]:
    """With the types and names of `like`. One by one, thousands would take quadratic time."""
    new = []
    for x in like:
        new.append(arg := BlockArgument(x.type, block, 0))
        arg.name_hint = x.name_hint
    set_arguments(block, (*new, *block.args))
    return new


def replace_arguments(block: Block, values: Mapping[SSAValue, SSAValue]) -> None:
    """Erase some of its arguments, and use these values in their place."""
    for arg, value in values.items():
        arg.replace_all_uses_with(value)
    set_arguments(block, [arg for arg in block.args if arg not in values])


def set_arguments(block: Block, args: Iterable[BlockArgument]) -> None:
    """Its own, in another order or without some that are unused."""
    block._args = tuple(args)
    for index, arg in enumerate(block.args):
        arg.index = index


def copy_block(block: Block, copies: dict[SSAValue, SSAValue] | None = None) -> Block:
    """A block in no region. `copies` gets the copy of each value."""
    copies, new = {} if copies is None else copies, Block()
    copies.update(zip(block.args, prepend_arguments(new, block.args), strict=True))
    new.add_ops(op.clone(copies) for op in listed(block))
    return new


def state_of(op: Operation) -> list[object]:
    """All that an op and its regions hold. It compares unequal after any change but of a location.

    A value never changes its type, and an attribute never changes at all.
    """
    state: list[object] = []
    waiting = [op]
    for op in waiting:
        state += op, op.parent, op._operands, op.results, op._successors, op.regions
        state += op.properties.copy(), op.attributes.copy()
        for region in op.regions:
            for block in region.blocks:
                state += block, block.args
                waiting += listed(block)
    return state
