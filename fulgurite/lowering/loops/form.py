"""The loop-nest form of a kernel.

A kernel is a sequence of nests. A nest shares its rows among threads, and passes over each row
in one or more sweeps while the row is in cache.
"""

import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch

from fulgurite.analysis.indexing import Computed, Index, Variable
from fulgurite.ir.layouts import Strides
from fulgurite.ir.sizes import Shape, Size


class Scope(enum.Enum):
    OPERAND = enum.auto()
    RESULT = enum.auto()
    # Passes a whole tensor from one nest to another.
    KERNEL = enum.auto()
    # Each thread has its own.
    THREAD = enum.auto()


@attrs.define(eq=False)
class Buffer:
    name: str
    dtype: torch.dtype
    shape: Shape
    strides: Strides
    scope: Scope
    # In elements. A thread's buffer may hold just one row.
    length: Size


@attrs.frozen
class ScalarOperand:
    name: str
    dtype: torch.dtype


@attrs.frozen(eq=False)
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


@attrs.frozen(eq=False)
class Total:
    """A reduction over one row, held in a register and stored when the sweep ends."""

    reduction: str
    dtype: torch.dtype
    buffer: Buffer
    offset: Index


@attrs.frozen(eq=False)
class Partials:
    """A reduction across rows. It accumulates in `running`, and fills `result` after the nest."""

    reduction: str
    running: Buffer
    result: Buffer


@attrs.frozen
class Write:
    """Stores `value` in a buffer, or adds it to a reduction."""

    target: Buffer | Total | Partials
    offset: Index
    value: Scalar


@attrs.frozen
class Loop:
    """Nested loops, outermost first. Iterations of the innermost are independent."""

    variables: Sequence[Variable]
    # Each after its inputs.
    scalars: Sequence[Scalar]
    writes: Sequence[Write]


@attrs.frozen
class Sweep:
    """One pass over a row, cut into a loop for each part that a `cat` or `pad` selects."""

    loops: Sequence[Loop]
    totals: Sequence[Total]


@attrs.frozen
class Nest:
    row: Variable
    sweeps: Sequence[Sweep]
    partials: Sequence[Partials]
    # How many elements it visits.
    work: Size
    # With one long row, threads share the outermost variable of each loop instead.
    splits_row: bool


@attrs.frozen
class LoopKernel:
    name: str
    operands: Sequence[Buffer | ScalarOperand]
    results: Sequence[Buffer]
    temporaries: Sequence[Buffer]
    nests: Sequence[Nest]

    @property
    def shared(self) -> list[Buffer]:
        """The temporaries that all threads share. The caller provides them."""
        return [buffer for buffer in self.temporaries if buffer.scope is Scope.KERNEL]
