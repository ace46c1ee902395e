"""Builds the ops of one `nvfuser.definition`.

A tensor has a dimension only for each axis along which it varies. It is broadcast where it meets
a tensor with more.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import torch
from xdsl.ir import Attribute, Block, SSAValue

from fulgurite.analysis.indexing import Variable
from fulgurite.dialects import nvfuser
from fulgurite.dialects.low import LowOp, LowOperator
from fulgurite.dialects.nvfuser import val_type
from fulgurite.dialects.torch.decompositions.base import compute_dtype
from fulgurite.ir import sizes
from fulgurite.ir.literals import literal_key
from fulgurite.ir.sizes import Size
from fulgurite.lowering.loops.form import Buffer, ScalarOperand
from fulgurite.lowering.nvfuser.groups import Axes
from fulgurite.lowering.nvfuser.views import View


@attrs.frozen
class Tensor:
    """A `TensorView`, with the axis that each of its dimensions stands for."""

    value: SSAValue
    dtype: torch.dtype
    axes: Axes


Number: TypeAlias = bool | int | float
# A plain number has the dtype of the tensors beside it.
Operand: TypeAlias = Tensor | Number


class Builder:
    """`host` has the value of each operand, and of each buffer that earlier definitions fill."""

    def __init__(self, axes: Axes, host: Mapping[Buffer | ScalarOperand, SSAValue]) -> None:
        self.axes, self.block, self._host = axes, Block(), host
        # For each axis, an input and its dimension that have that length.
        self._extents: dict[Variable, tuple[SSAValue, int]] = {}
        self._made: dict[Hashable, LowOp] = {}
        # For each cast, the value at the start of its chain, which nvFuser may shorten.
        self._uncast: dict[SSAValue, SSAValue] = {}
        self._in_memory: set[tuple[SSAValue, torch.dtype]] = set()

    def _emit(
        self, operator: LowOperator, arguments: Sequence[Any], types: list[Attribute], use: Any = ()
    ) -> Sequence[SSAValue]:
        """Equal calls share an op, unless that would tell nvFuser that two axes are one."""
        if (key := (operator, literal_key(arguments), use)) not in self._made:
            self._made[key] = operator.build(*arguments, types=types)
            self.block.add_op(self._made[key])
        return self._made[key].results

    def op(
        self, name: str, *arguments: Any, dtype: torch.dtype, axes: Axes, use: str = ""
    ) -> Tensor:
        """The result of `fd.ops.<name>(...)`. For `welford`, the sum of squared deviations.

        Calls for different uses are never shared.
        """
        types: list[Attribute] = [val_type(dtype, len(axes))]
        if name == "welford":
            types += [types[0], val_type(torch.int64, len(axes))]
        values = [x.value if isinstance(x, Tensor) else x for x in arguments]
        results = self._emit(nvfuser.OPS[name], values, types, (axes, use))
        return Tensor(results[len(results) // 2], dtype, axes)

    def output(self, x: Tensor, view: View | None = None) -> None:
        """Dense, in the order of `view`, and sharing its memory with nothing."""
        # nvFuser would return a view of the input or output that has the same values.
        while (identity := (self._uncast.get(x.value, x.value), x.dtype)) in self._in_memory:
            x = self.copy(x, x.axes)
        self._in_memory.add(identity)
        if len(x.axes) > 1:  # `fd.ops.stride_order` would become a segment of its own.
            order = view.order if view else tuple(range(len(x.axes)))
            self.block.add_op(nvfuser.set_allocation_domain.build(x.value, order))
        place = (view.shape, view.strides) if view else ()
        self.block.add_op(nvfuser.add_output.build(x.value, *place))

    def tensor_input(self, view: View, axes: Axes) -> Tensor:
        """`axes` name its dimensions."""
        arguments = self._host[view.buffer], view.shape, view.strides, view.start, view.order
        dtype, use = view.buffer.dtype, (axes, view.is_table)
        (value,) = self._emit(nvfuser.define_tensor, arguments, [val_type(dtype, len(axes))], use)
        self._in_memory.add((value, dtype))
        for dim, axis in enumerate(() if view.is_table else axes):
            self._extents.setdefault(axis, (value, dim))
        return Tensor(value, dtype, axes)

    def scalar(self, given: ScalarOperand | Size | Number, dtype: torch.dtype) -> SSAValue:
        value = self._host[given] if isinstance(given, ScalarOperand) else given
        return self._emit(nvfuser.define_scalar, (value, dtype), [val_type(dtype)])[0]

    def constant(self, number: Number, dtype: torch.dtype) -> SSAValue:
        held = torch.int64 if dtype == torch.uint64 else compute_dtype(dtype)
        return self.scalar(float(number) if held.is_floating_point else number, held)

    def tensor(self, x: Operand | SSAValue, dtype: torch.dtype) -> Tensor:
        """nvFuser computes with scalars on the host, in other precisions than a kernel does."""
        if isinstance(x, Tensor):
            return x
        scalar = x if isinstance(x, SSAValue) else self.constant(x, dtype)
        return self.op("full", [], scalar, dtype, dtype=dtype, axes=())

    def size(self, size: Size) -> Operand:
        if not sizes.is_symbolic(size):
            return size
        return self.tensor(self.scalar(size, torch.int64), torch.int64)

    def positions(self, axis: Variable) -> Tensor:
        """Its length is read from an operand if one has it, which shows that they are equal."""
        length = axis.extent
        if sizes.is_symbolic(length) and axis in self._extents:
            (length,) = self._emit(nvfuser.size, self._extents[axis], [val_type(torch.int64)])
        elif sizes.is_symbolic(length):
            length = self.scalar(length, torch.int64)
        return self.op("iota", length, 0, 1, torch.int64, dtype=torch.int64, axes=(axis,))

    def in_order(self, axes: Collection[Variable]) -> Axes:
        return tuple(axis for axis in self.axes if axis in axes)

    def broadcast(self, x: Tensor, axes: Axes) -> Tensor:
        if x.axes == axes:
            return x
        return self.op("broadcast", x, [a not in x.axes for a in axes], dtype=x.dtype, axes=axes)

    def pointwise(self, name: str, *operands: Operand, dtype: torch.dtype | None = None) -> Tensor:
        """Numbers take the dtype of the last tensor. So does the result, unless it has `dtype`."""
        tensors = [x for x in operands if isinstance(x, Tensor)]
        axes, like = self.in_order({axis for x in tensors for axis in x.axes}), tensors[-1].dtype
        arguments = [
            self.broadcast(x, axes) if isinstance(x, Tensor) else self.constant(x, like)
            for x in operands
        ]
        return self.op(name, *arguments, dtype=dtype or like, axes=axes)

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if x.dtype == dtype:
            return x
        result = self.op("cast", x, dtype, dtype=dtype, axes=x.axes)
        self._uncast[result.value] = self._uncast.get(x.value, x.value)
        return result

    def where(self, test: Tensor, a: Operand, b: Operand, dtype: torch.dtype) -> Tensor:
        wide = compute_dtype(dtype)
        b = b if isinstance(a, Tensor) else self.tensor(b, dtype)
        branches = (self.cast(x, wide) if isinstance(x, Tensor) else x for x in (a, b))
        return self.cast(self.pointwise("where", test, *branches), dtype)

    def copy(self, x: Tensor, axes: Axes) -> Tensor:
        """`x` repeated along all of `axes`, by an op that no pass of nvFuser looks through."""
        test = self.tensor(True, torch.bool)
        for axis in (axis for axis in axes if axis not in x.axes):
            everywhere = self.pointwise("ge", self.positions(axis), 0, dtype=torch.bool)
            test = self.pointwise("logical_and", test, everywhere) if test.axes else everywhere
        return self.where(test, x, x, x.dtype)
