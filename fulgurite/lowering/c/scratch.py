"""The matrices that a thread keeps for itself while it works on tiles."""

from typing import NamedTuple, Self

import torch
from xdsl.ir import SSAValue

from fulgurite.dialects import loop
from fulgurite.dialects.loop import COMBINERS, Affine
from fulgurite.ir import sizes
from fulgurite.ir.sizes import Size
from fulgurite.lowering.loops.writer import Writer

# In elements, at least a cache line.
LINE = 16


def parts_of(length: Size, part: int) -> Size:
    return sizes.call("floordiv", length + part - 1, part)


def padded(length: Size) -> Size:
    return sizes.normalize(parts_of(length, LINE) * LINE)


class Matrix(NamedTuple):
    """Its rows are `stride` apart. Where a row or a column is None, it is the first."""

    code: Writer
    buffer: SSAValue
    width: Size
    stride: Size

    @classmethod
    def new(cls, code: Writer, height: Size, width: Size, dtype: torch.dtype) -> Self:
        # Rows that are a power of two apart would evict each other from the cache.
        stride = sizes.normalize(padded(width) + LINE)
        return cls(code, code.alloc((sizes.normalize(height * stride),), dtype), width, stride)

    @property
    def dtype(self) -> torch.dtype:
        return loop.dtype_of(self.buffer)

    def at(self, row: SSAValue | None = None, column: SSAValue | None = None) -> Affine:
        return 0, *((x, n) for x, n in ((row, self.stride), (column, 1)) if x is not None)

    def load(self, row: SSAValue | None = None, column: SSAValue | None = None) -> SSAValue:
        return self.code.load(self.buffer, self.at(row, column))

    def store(self, row: SSAValue | None, column: SSAValue | None, value: SSAValue) -> None:
        converted = self.code.cast(value, self.dtype)
        self.code.op(loop.store, self.buffer, self.at(row, column), converted)

    def combine(
        self, row: SSAValue | None, column: SSAValue | None, reduction: str, term: SSAValue
    ) -> None:
        operands = self.load(row, column), self.code.cast(term, self.dtype)
        self.store(row, column, self.code.apply(COMBINERS[reduction], *operands))

    def fill(self, number: float) -> None:
        length = loop.length_of(self.buffer)
        with self.code.each(length, loop.parallel) as i:
            self.store(None, i, self.code.constant(number, self.dtype))
