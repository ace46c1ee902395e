"""Writes the calls that build one `FusionDefinition`, as lines of Python.

A tensor has a dimension only for each axis along which it varies. It is broadcast where it meets
a tensor with more.
"""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any, TypeAlias

import attrs
import torch

from fulgurite.analysis.indexing import Variable
from fulgurite.dialects.torch.decompositions.base import compute_dtype
from fulgurite.ir import sizes
from fulgurite.ir.sizes import Size
from fulgurite.lowering.loops.form import ScalarOperand
from fulgurite.lowering.nvfuser.groups import Axes
from fulgurite.lowering.nvfuser.views import View

DATA_TYPES = {
    torch.float64: "Double",
    torch.float32: "Float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.int64: "Int",
    torch.int32: "Int32",
    torch.bool: "Bool",
}
_SPELLED = DATA_TYPES | {torch.uint64: "UInt64"}

# What the host passes: a tensor, a scalar operand, or an expression of the symbols.
Input: TypeAlias = View | ScalarOperand | Size


@attrs.frozen
class Tensor:
    """A variable that holds a `TensorView`."""

    name: str
    dtype: torch.dtype
    axes: Axes


@attrs.frozen
class Scalar:
    """A variable, or an expression, that gives a scalar `Val`."""

    name: str


Number: TypeAlias = bool | int | float
# A plain number has the dtype of the tensors beside it.
Operand: TypeAlias = Tensor | Number


def spell(argument: Any) -> str:
    """Source for an argument. There is none for a string, so no text of a user can become code."""
    if isinstance(argument, Tensor | Scalar):
        return argument.name
    if isinstance(argument, torch.dtype):
        return f"DataType.{_SPELLED[argument]}"
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(spell, argument))}]"
    if isinstance(argument, float) and not math.isfinite(argument):
        return f'float("{argument}")'
    if argument is None or type(argument) in (bool, int, float):
        return repr(argument)
    raise TypeError(f"cannot write {argument!r} into a definition")


def _call(function: str, *arguments: Any, **named: Any) -> str:
    keywords = (f"{key}={spell(value)}" for key, value in named.items())
    return f"{function}({', '.join((*map(spell, arguments), *keywords))})"


def _stride_order(order: Sequence[int]) -> list[int]:
    """For each dimension its rank in memory, where the innermost has 0."""
    return [len(order) - 1 - order.index(dim) for dim in range(len(order))]


class Writer:
    def __init__(self, axes: Axes) -> None:
        self.axes = axes
        self.lines: list[str] = []
        self.inputs: list[Input] = []
        self._extents: dict[Variable, Scalar] = {}
        self._variables: dict[Hashable, str] = {}
        self._counts = Counter[str]()
        # For each cast, the variable at the start of its chain, which nvFuser may shorten.
        self._uncast: dict[str, str] = {}
        self._in_memory: set[tuple[str, torch.dtype]] = set()

    def _define(self, prefix: str, source: str, axes: Axes = (), passed: Any = None) -> str:
        """Equal calls share a variable, unless that would tell nvFuser that two axes are one."""
        if (key := (source, axes, passed)) not in self._variables:
            self._variables[key] = name = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
            self.lines.append(f"{name} = {source}")
            self.inputs += [] if passed is None else [passed]
        return self._variables[key]

    def op(self, name: str, *arguments: Any, dtype: torch.dtype, axes: Axes) -> Tensor:
        """The result of `fd.ops.<name>(...)`."""
        return Tensor(self._define("t", _call(f"fd.ops.{name}", *arguments), axes), dtype, axes)

    def output(self, x: Tensor, order: Sequence[int]) -> None:
        """Dense, with its dimensions in memory in `order`, and sharing that memory with nothing."""
        # nvFuser would return a view of the input or output that has the same values.
        while (identity := (self._uncast.get(x.name, x.name), x.dtype)) in self._in_memory:
            x = self.copy(x, x.axes)
        self._in_memory.add(identity)
        if len(order) > 1:  # `fd.ops.stride_order` would become a segment of its own.
            domain = ", ".join(f"{x.name}.axis({dim})" for dim in order)
            self.lines.append(f"{x.name}.set_allocation_domain([{domain}], True)")
        self.lines.append(f"fd.add_output({x.name})")

    def tensor_input(self, view: View, axes: Axes) -> Tensor:
        """`axes` name its dimensions."""
        shape = [-1 if sizes.is_symbolic(size) else size for size in view.shape]
        layout = {"contiguity": view.contiguity(), "stride_order": _stride_order(view.order)}
        source = _call("fd.define_tensor", shape=shape, dtype=view.buffer.dtype, **layout)
        name = self._define("t", source, axes, view)
        self._in_memory.add((name, view.buffer.dtype))
        for dim, axis in enumerate(() if view.is_table else axes):
            self._extents.setdefault(axis, Scalar(f"{name}.size({dim})"))
        return Tensor(name, view.buffer.dtype, axes)

    def scalar_input(self, passed: ScalarOperand | Size, dtype: torch.dtype) -> Scalar:
        return Scalar(self._define("v", _call("fd.define_scalar", None, dtype=dtype), (), passed))

    def constant(self, number: Number, dtype: torch.dtype) -> Scalar:
        held = torch.int64 if dtype == torch.uint64 else compute_dtype(dtype)
        number = float(number) if held.is_floating_point else number
        return Scalar(self._define("c", _call("fd.define_scalar", number, dtype=held)))

    def tensor(self, x: Operand | Scalar, dtype: torch.dtype) -> Tensor:
        """nvFuser computes with scalars on the host, in other precisions than a kernel does."""
        if isinstance(x, Tensor):
            return x
        scalar = x if isinstance(x, Scalar) else self.constant(x, dtype)
        return self.op("full", [], scalar, dtype, dtype=dtype, axes=())

    def size(self, size: Size) -> Operand:
        if not sizes.is_symbolic(size):
            return size
        return self.tensor(self.scalar_input(size, torch.int64), torch.int64)

    def positions(self, axis: Variable) -> Tensor:
        """Its length is read from an operand if one has it, which shows that they are equal."""
        length = axis.extent
        if sizes.is_symbolic(length):
            length = self._extents.get(axis) or self.scalar_input(length, torch.int64)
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
        self._uncast[result.name] = self._uncast.get(x.name, x.name)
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
