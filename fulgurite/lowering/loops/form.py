"""Buffers and scalar expressions, in which a conversion tries out ways to compute a kernel."""

import enum
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import torch
from xdsl.ir import SSAValue

from fulgurite.analysis.indexing import Computed, Index
from fulgurite.dialects.fusion import Kernel
from fulgurite.ir.layouts import Strides
from fulgurite.ir.sizes import Shape, Size
from fulgurite.ir.value import Value


class Scope(enum.Enum):
    OPERAND = enum.auto()
    RESULT = enum.auto()
    # Passes a whole tensor from one nest to another.
    KERNEL = enum.auto()
    # Each row has its own.
    ROW = enum.auto()


@attrs.define(eq=False)
class Buffer:
    name: str
    dtype: torch.dtype
    shape: Shape
    strides: Strides
    scope: Scope
    # In elements. That of one row, if each has its own.
    length: Size


@attrs.frozen
class ScalarOperand:
    name: str
    dtype: torch.dtype


@attrs.define(eq=False)
class Scalar:
    """One computed number. Equal ones in a loop are one object.

    `op` is the name of a pointwise `prim` op, or one of these, with `detail`:

        constant   a Python number          operand  a `ScalarOperand`
        size       a `Size`                 index    an `Index`
        load       a `Buffer` and `Index`   uniform  (takes a seed and an element's number)
        check      its first operand, or 0 after reporting a failure unless the second holds

    A load or a check may have a mask as its last operand. Where that is false, it reads or
    reports nothing.
    """

    op: str
    dtype: torch.dtype
    operands: tuple["Scalar", ...]
    detail: Any
    number: int

    @property
    def index(self) -> Index | None:
        if self.op == "load":
            return self.detail[1]
        return self.detail if self.op == "index" else None

    def inputs(self) -> Iterator["Scalar"]:
        yield from self.operands
        if (index := self.index) is not None:
            yield from (atom.scalar for atom in index.atoms() if isinstance(atom, Computed))


def loads_in(scalars: Iterable[Scalar]) -> list[tuple[Buffer, Index]]:
    """The buffer and the offset of each load."""
    return [scalar.detail for scalar in scalars if scalar.op == "load"]


def buffer_for(name: str, value: SSAValue, strides: Strides, scope: Scope) -> Buffer:
    tensor = Value(value)
    return Buffer(name, tensor.dtype, tensor.shape, strides, scope, tensor.numel)


def interface_of(kernel: Kernel) -> tuple[list[Buffer | ScalarOperand], list[Buffer]]:
    """Its operands and its results."""
    operands = [
        ScalarOperand(f"in{position}", Value(x).dtype)
        if strides is None
        else buffer_for(f"in{position}", x, strides, Scope.OPERAND)
        for position, (x, strides) in enumerate(zip(kernel.body.args, kernel.strides, strict=True))
    ]
    results = enumerate(zip(kernel.results, kernel.result_strides, strict=True))
    return operands, [buffer_for(f"out{position}", *y, Scope.RESULT) for position, y in results]
