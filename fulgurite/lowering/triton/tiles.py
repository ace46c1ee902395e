"""Prints the scalars of a loop as operations on tiles."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import attrs
import torch

from fulgurite.analysis.indexing import Atom, Computed, Index, Quotient, Remainder
from fulgurite.ir import sizes
from fulgurite.ir.sizes import Size
from fulgurite.lowering.loops.form import Buffer, Scalar, Scope
from fulgurite.lowering.triton import table
from fulgurite.lowering.triton.writer import Writer


@attrs.frozen
class Axis:
    name: str
    # 0 for rows and 1 for columns.
    dim: int
    side: int
    # The name of the test that a position exists, unless all do.
    mask: str | None


@attrs.frozen
class Tile:
    """An expression, of size 1 along any other axis than these. With none, it is a scalar."""

    text: str
    axes: frozenset[Axis] = frozenset()


def _axes_of(tiles: Iterable[Tile]) -> frozenset[Axis]:
    return frozenset(axis for tile in tiles for axis in tile.axes)


def shape_of(axes: Iterable[Axis]) -> tuple[int, ...]:
    return tuple(math.prod(axis.side for axis in axes if axis.dim == dim) for dim in (0, 1))


def mask_of(axes: Iterable[Axis], tests: Sequence[Tile] = ()) -> str:
    """Empty if every position is wanted."""
    return " & ".join((*sorted(axis.mask for axis in axes if axis.mask), *(x.text for x in tests)))


class Memory:
    """The loads and stores of one program."""

    def __init__(self, writer: Writer, row: Axis) -> None:
        self._writer, self._row = writer, row
        self.loaded: set[Buffer] = set()
        # What was stored at each address, while it is still in registers.
        self.held: dict[tuple[Buffer, str], Tile] = {}
        self._unsynchronized: set[Buffer] = set()

    def _access(self, buffer: Buffer, offset: Tile, axes: frozenset[Axis]) -> str:
        terms = [] if offset.text == "0" else [offset.text]
        if buffer.scope is Scope.THREAD:
            terms.append(f"{self._row.name} * {self._writer.size(buffer.length)}")
        # A pointer has to have the shape of its mask and of its value.
        placed = self._placed(buffer, offset)
        if axes and (not placed or shape_of(placed) != shape_of(axes)):
            terms.append(table.constant(0, self._writer.index_dtype, shape_of(axes)))
        pointer, total = self._writer.pointer(buffer), " + ".join(terms)
        if not terms:
            return pointer
        return f"{pointer} + {total}" if total.isalnum() else f"{pointer} + ({total})"

    def _placed(self, buffer: Buffer, offset: Tile) -> frozenset[Axis]:
        """Where a CPU's thread has a buffer of its own, each row has one."""
        return offset.axes | ({self._row} if buffer.scope is Scope.THREAD else set())

    @contextmanager
    def sweep(self) -> Iterator[None]:
        """If it loads what other threads may have stored, a barrier goes ahead of its loop."""
        insert, earlier = self._writer.mark(), set(self._unsynchronized)
        yield
        if earlier & self.loaded:
            insert("tl.debug_barrier()")
            self._unsynchronized -= earlier

    def load(self, buffer: Buffer, offset: Tile, tests: Sequence[Tile]) -> Tile:
        if held := self.held.get((buffer, offset.text)):
            return held
        self.loaded.add(buffer)
        axes = self._placed(buffer, offset) | _axes_of(tests)
        arguments = filter(None, (self._access(buffer, offset, axes), mask_of(axes, tests)))
        test = " != 0" if buffer.dtype == torch.bool else ""
        return Tile(self._writer.name(f"tl.load({', '.join(arguments)}){test}"), axes)

    def store(self, buffer: Buffer, offset: Tile, value: Tile, axes: frozenset[Axis]) -> None:
        if 0 in buffer.shape:
            return
        self._unsynchronized.add(buffer)
        self.held[buffer, offset.text] = value
        text = f"{value.text}.to(tl.uint8)" if buffer.dtype == torch.bool else value.text
        arguments = filter(None, (self._access(buffer, offset, axes), text, mask_of(axes)))
        self._writer.line(f"tl.store({', '.join(arguments)})", stores=buffer)


class Tiles:
    """The value of each scalar in one loop. `axes` has the axis of each variable, by name."""

    def __init__(self, writer: Writer, memory: Memory, axes: Mapping[str, Axis]) -> None:
        self._writer, self._memory, self._axes = writer, memory, axes
        self._tiles: dict[Scalar, Tile] = {}

    def compute(self, scalars: Iterable[Scalar]) -> None:
        for scalar in scalars:
            # Most constants are only converted, which happens before printing.
            if scalar.op != "constant":
                self.of(scalar)

    def of(self, scalar: Scalar) -> Tile:
        if scalar not in self._tiles:
            tile = self._expression(scalar)
            self._tiles[scalar] = Tile(self._writer.name(tile.text), tile.axes)
        return self._tiles[scalar]

    def index(self, index: Index) -> Tile:
        terms = [self._term(atom, factor) for atom, factor in index.terms.items()]
        texts = sorted((term.text for term in terms), reverse=True)
        if index.constant != 0 or not terms:
            texts.append(self._writer.size(index.constant))
        return Tile(" + ".join(texts).replace("+ -", "- "), _axes_of(terms))

    def _term(self, atom: Atom, factor: Size) -> Tile:
        if isinstance(atom, Quotient | Remainder):
            inner, operator = self.index(atom.of), "//" if isinstance(atom, Quotient) else "%"
            dividend = inner.text if inner.text.isidentifier() else f"({inner.text})"
            text, axes = f"{dividend} {operator} {self._writer.size(atom.by)}", inner.axes
        elif isinstance(atom, Computed):
            chosen = self.of(atom.scalar)
            text = table.convert(chosen.text, torch.int64, self._writer.index_dtype)
            axes = chosen.axes
        else:
            text, axes = self._axes[atom.key].name, frozenset([self._axes[atom.key]])
        name = self._writer.name(text, "at")
        return Tile(name if factor == 1 else f"{name} * {self._writer.size(factor)}", axes)

    def _expression(self, scalar: Scalar) -> Tile:
        dtype = scalar.dtype
        if scalar.op == "cast" and scalar.operands[0].op == "constant":
            return Tile(table.constant(scalar.operands[0].detail, dtype))
        operands = list(map(self.of, scalar.operands))
        match scalar.op:
            case "constant":
                return Tile(table.constant(scalar.detail, dtype))
            case "operand" | "size":
                return Tile(self._writer.number(scalar.detail, dtype))
            case "index":
                index = self.index(scalar.detail)
                return Tile(f"tl.cast({index.text}, tl.int64)", index.axes)
            case "load":
                buffer, offset = scalar.detail
                return self._memory.load(
                    buffer, self.index(offset), operands + self._guards(offset)
                )
            case "check":
                return self._check(scalar, *operands)
            case "cast":
                text = table.convert(operands[0].text, scalar.operands[0].dtype, dtype)
            case _:
                text = table.apply(scalar.op, dtype, *(operand.text for operand in operands))
        return Tile(text, _axes_of(operands))

    def _guards(self, offset: Index) -> list[Tile]:
        """A bad index is replaced by 0, but an empty tensor lacks that element too."""
        chosen = (atom for atom in offset.atoms() if isinstance(atom, Computed))
        return [self.of(x.scalar.operands[1]) for x in chosen if not sizes.provably_le(0, x.high)]

    def _check(self, check: Scalar, value: Tile, holds: Tile, *tests: Tile) -> Tile:
        if check.operands[1].op == "ne":
            return value  # It is a divisor, and eager finds a zero one only on the CPU.
        wanted = mask_of(_axes_of((holds, *tests)), tests)
        condition = f"{holds.text} | ~({wanted})" if wanted else holds.text
        self._writer.line(f'tl.device_assert({condition}, "index out of bounds")')
        return Tile(f"tl.where({holds.text}, {value.text}, 0)", value.axes | holds.axes)
