"""A column holds the values that play one part in each step of an unrolled loop."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import OpResult, SSAValue

from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import functions, layouts
from fulgurite.ir.builder import shape_env
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value
from fulgurite.passes.steps.batching import (
    AllSteps,
    can_batch,
    is_marked,
    is_matmul,
    share_a_checkpoint,
)

Column = tuple[SSAValue, ...]

# Bounds the search, which would otherwise follow a carry back through every step.
_MAX_DEPTH = 48
# Without `grad`, a loop holds only one step in memory. All steps together may take this much.
_MAX_BYTES = 64 << 20
# A matmul with more rows gains nothing from those of other steps.
_MAX_ROWS = 256
_SELECT, _UNBIND = aten("select.int"), aten("unbind.int")


class Slice(NamedTuple):
    whole: SSAValue
    dim: int
    position: int


def _as_slice(x: SSAValue) -> Slice | None:
    if not isinstance(x, OpResult) or not (op := producer(x)) or is_marked(op):
        return None
    if op.operator not in (_SELECT, _UNBIND):
        return None
    whole, dim, *rest = op.arguments
    index = rest[0] if rest else x.index
    if not isinstance(dim, int) or not isinstance(index, int) or index < 0:
        return None
    return Slice(whole.ssa, dim % whole.ndim, index)


def has_few_rows(matmul: Op) -> bool:
    out, hint = matmul.values[0], shape_env().hint
    return out.ndim > 0 and hint(out.numel) <= _MAX_ROWS * hint(out.shape[-1])


def takes_too_much(x: Value) -> bool:
    return not x.grad and shape_env().bytes_of(x.type) > _MAX_BYTES


class Columns(AllSteps):
    def __init__(
        self,
        count: int,
        reader: Op,
        histories: Mapping[Op, Hashable],
        slices: Mapping[SSAValue, Slice],
    ) -> None:
        """New ops go before `reader`. `slices` has values that equal a slice but are none.

        `histories` says which outputs an op with `grad` leads to, if it may be replaced.
        """
        super().__init__(count)
        self._reader, self._histories, self._slices = reader, histories, slices
        self._known: dict[tuple[Column, bool], Value | None] = {}
        # The matmuls that now run once for all steps, and the tensors whose slices were read.
        self.matmuls: list[Op] = []
        self.sources: set[SSAValue] = set()
        self.has_stacked = False

    def of(self, column: Column, *, is_only_reader: bool = False, depth: int = 0) -> Value | None:
        """One value for all steps. It lacks their dimension if they all have the same.

        For the only reader of a column, what cannot be batched is stacked.
        """
        if (key := (column, is_only_reader)) not in self._known:
            if len(set(column)) == 1:
                found = Value(column[0])
            elif depth == _MAX_DEPTH:
                found = None
            else:
                found = self._sliced(column, depth) or self._computed(column, is_only_reader, depth)
            if found is None and is_only_reader and depth:
                found = self._stacked(column)
            self._known[key] = found
        return self._known[key]

    def _sliced(self, column: Column, depth: int) -> Value | None:
        found = [self._slices.get(x) or _as_slice(x) for x in column]
        slices = [each for each in found if each is not None]
        if len(slices) < len(column) or not self._lead_to_the_same(column):
            return None
        _, dim, start = slices[0]
        if any(each[1:] != (dim, index) for index, each in enumerate(slices, start)):
            return None
        x = self.of(tuple(each.whole for each in slices), depth=depth + 1)
        if x is None or x in self.batch:
            return None
        self.sources.add(x.ssa)
        if x.shape[dim] != len(column):
            shape = (*x.shape[:dim], len(column), *x.shape[dim + 1 :])
            bounds = [x, dim, start, start + len(column), 1]
            (x,) = aten("slice.Tensor").emit(bounds, [x.type.replace(shape=shape)]).values
        # A view of its own, since the tensor may also be an operand that all steps share.
        return self.member(permuted(x, [dim, *(d for d in range(x.ndim) if d != dim)]))

    def _lead_to_the_same(self, column: Column) -> bool:
        """Otherwise one output's backward would run through steps that eager's leaves alone."""
        ops = (producer(x) for x in column if Value(x).grad and x not in self._slices)
        return len({self._histories[op] for op in ops if op and op in self._histories}) <= 1

    def _computed(self, column: Column, is_only_reader: bool, depth: int) -> Value | None:
        row = [op for op in map(producer, column) if op is not None]
        if len(set(row)) < len(column) or not self._are_alike(row):
            return None
        first, is_last_use = row[0], all(x.has_one_use() for x in column)
        if is_matmul(first) and depth and not is_last_use:
            return None
        operands: list[Value] = []
        for own in zip(*(op.operands for op in row), strict=True):
            x = self.of(own, is_only_reader=is_only_reader and is_last_use, depth=depth + 1)
            if x is None:
                return None
            operands.append(x)
        found = self.apply(first, operands)
        if found in self.batch and not first.operator.is_view and takes_too_much(found):  # pyright: ignore
            return None
        if found in self.batch and is_matmul(first) and has_few_rows(first):
            self.matmuls += [first] * (sum(x in self.batch for x in operands) == 1)
        return found

    def _are_alike(self, row: Sequence[Op]) -> bool:
        def kind(op: Op) -> Hashable:
            types = *op.operand_types, *op.result_types
            return op.operator, op.properties["args"], types, op.attributes.get(layouts.STRIDES)

        if not can_batch(row[0]) or len(set(map(kind, row))) > 1 or any(map(is_marked, row)):
            return False
        if not share_a_checkpoint([*row, self._reader]):
            return False
        if not row[0].values[0].grad:
            return True
        histories = {self._histories.get(op) for op in row}
        return len(histories) == 1 and None not in histories

    def _stacked(self, column: Column) -> Value | None:
        """Not the arguments: each may be a weight, whose write eager's backward would notice."""
        parts = list(map(Value, column))
        if len({x.type for x in column}) > 1 or not parts[0].is_tensor:
            return None
        type = parts[0].type.replace(shape=(len(parts), *parts[0].shape))
        if not all(producer(functions.storage_root(x)) for x in column):
            return None
        (stack,) = aten("stack").emit([parts, 0], [type]).values
        self.has_stacked = True
        return None if takes_too_much(stack) else self.member(stack)


def permuted(x: Value, dims: Sequence[int]) -> Value:
    type = x.type.replace(shape=[x.shape[dim] for dim in dims])
    return aten("permute").emit([x, list(dims)], [type]).values[0]
