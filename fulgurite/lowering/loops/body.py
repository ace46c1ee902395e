"""Emits the scalar expressions of one loop body as `loop` ops."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from xdsl.ir import Block, SSAValue

from fulgurite.analysis.indexing import Atom, Computed, Index
from fulgurite.dialects import loop
from fulgurite.dialects.loop import Affine, value_type
from fulgurite.ir import sizes
from fulgurite.lowering.loops.accesses import encoded
from fulgurite.lowering.loops.description import TargetDescription
from fulgurite.lowering.loops.emitter import Emitter
from fulgurite.lowering.loops.form import Scalar


class Body(Emitter):
    """`values` has each buffer, scalar operand and loop variable."""

    def __init__(
        self, block: Block, values: Mapping[Any, SSAValue], description: TargetDescription
    ) -> None:
        super().__init__(block)
        self._values, self._description = values, description
        self.computed: dict[Scalar, SSAValue] = {}

    def compute(self, scalars: Sequence[Scalar], wanted: Iterable[Scalar]) -> None:
        """`scalars` has each after its inputs. Only checks and what `wanted` needs are emitted."""
        live = {*wanted, *(scalar for scalar in scalars if scalar.op == "check")}
        for scalar in reversed(scalars):
            if scalar in live and not _converts_a_constant(scalar):
                live.update(scalar.inputs())
        for scalar in filter(live.__contains__, scalars):
            self.computed[scalar] = self._emit(scalar)

    def scatter(
        self,
        buffer: SSAValue,
        offset: Index,
        value: SSAValue,
        reduction: str,
        chosen: Scalar,
        extent: sizes.Size,
    ) -> None:
        index, mask = self.affine(offset), self.all_of(self._guards(offset))
        self.op(loop.scatter, buffer, index, value, reduction, self.computed[chosen], extent, mask)

    def affine(self, index: Index) -> Affine:
        return encoded(index, self._atom)

    def _atom(self, atom: Atom) -> SSAValue:
        return self.computed[atom.scalar] if isinstance(atom, Computed) else self._values[atom]

    def _emit(self, scalar: Scalar) -> SSAValue:
        dtype, type = scalar.dtype, value_type(scalar.dtype)
        if _converts_a_constant(scalar):
            return self.constant(scalar.operands[0].detail, dtype)
        operands = [self.computed[operand] for operand in scalar.operands]
        match scalar.op:
            case "constant":
                return self.constant(scalar.detail, dtype)
            case "operand":
                return self._values[scalar.detail]
            case "size":
                return self.value(loop.size, scalar.detail, type=type)
            case "index":
                return self.index(self.affine(scalar.detail), dtype)
            case "load":
                buffer, offset = scalar.detail
                mask = self.all_of(operands + self._guards(offset))
                return self.load(self._values[buffer], self.affine(offset), mask)
            case "check" if self._description.is_gpu and scalar.operands[1].op == "ne":
                return operands[0]  # It is a divisor, and eager finds a zero one only on the CPU.
            case "check" | "uniform" | "cast":
                return self.value(getattr(loop, scalar.op), *operands, type=type)
        return self.apply(scalar.op, *operands, dtype=dtype)

    def _guards(self, offset: Index) -> list[SSAValue]:
        """A bad index is replaced by 0, but an empty tensor lacks that element too."""
        chosen = (x for x in offset.atoms() if self._description.is_gpu and isinstance(x, Computed))
        doubtful = (x.scalar for x in chosen if not sizes.provably_le(0, x.high))
        return [self.computed[check.operands[1]] for check in doubtful]


def _converts_a_constant(scalar: Scalar) -> bool:
    return scalar.op == "cast" and scalar.operands[0].op == "constant"
