"""Makes a function of a loop's body, and calls it on each chunk."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import UnitAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block

from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import HALVES
from fulgurite.dialects.prim.views import broadcast_to, reshape_to
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.decompositions.base import compute_dtype, widen
from fulgurite.dialects.torch.library import LIBRARY_CALL, is_library_call
from fulgurite.dialects.torch.outlining import isolate
from fulgurite.ir import calls, functions, sizes
from fulgurite.ir.builder import Builder, Provenance, current_builder
from fulgurite.ir.op import Op, producer
from fulgurite.ir.sizes import Shape
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value
from fulgurite.passes.chunking.finding import Loop, Total
from fulgurite.passes.chunking.rows import Rows, aligned

# Fewer rows than these leave a device's matmuls inefficient.
_MIN_ROWS = {"cpu": 128}
_MIN_ROWS_ELSEWHERE = 1024
_USUAL_CHUNKS, _MAX_CHUNKS = 8, 64
_CONSTANTS = prim.full, prim.iota


def _count_chunks(rows: Rows, logits: Value) -> int:
    fewest = _MIN_ROWS.get(logits.device.type, _MIN_ROWS_ELSEWHERE)
    example, most = rows.shape_env.hint(rows.count), 4 * fewest
    if (count := max(2, math.ceil(example / fewest))) < _USUAL_CHUNKS:
        # A later call with far more rows is compiled again, with more chunks.
        rows.shape_env.at_most(rows.count, count * most)
        return count
    # In half precision, each chunk passes over a gradient of the weight that is twice as large.
    count = 0 if logits.dtype in HALVES else math.ceil(example / most)
    return min(max(count, _USUAL_CHUNKS), _MAX_CHUNKS)


class Emitter:
    """All chunks have one size. Rows of zeros fill the last, and the totals leave those out.

    `outside` gives what stands for a value that the loop takes, where the loop runs.
    """

    def __init__(self, loop: Loop, outside: Callable[[Value], Value] = lambda x: x) -> None:
        self._loop, self._rows, self._outside = loop, loop.consumers.rows, outside
        self._matmul, self._caller = loop.consumers.matmuls[0], current_builder()
        self._count = _count_chunks(self._rows, self._matmul.values[0])
        rows, count = self._rows.count, self._count
        self._size = sizes.quotient(rows, count) or sizes.call("floordiv", rows + count - 1, count)
        self._padding = sizes.normalize(count * self._size - rows)
        self._body = Block()
        # The body's value for one chunk of each value, and the chunks of each of its arguments.
        self._inside: dict[Value, Value] = {}
        self._given: list[list[Value]] = []

    def run(self) -> dict[Value, Value]:
        """What replaces each result of the loop. A total of half precision is still in f32."""
        totals, by_row = self._loop.totals, self._loop.row_results()
        with Builder(self._caller.module, self._body) as builder:
            summed = {total.terms for total in totals.values()}
            for op in self._loop.body:
                builder.provenance = Provenance.in_backward(op)
                y = self._copy(op)
                self._inside[op.values[0]] = self._masked(y) if op.values[0] in summed else y
            returned = {y: self._inside[y] for y in by_row}
            for op, total in totals.items():
                builder.provenance = Provenance.in_backward(op)
                returned[op.values[0]] = self._terms(total)
        func, shared = self._define(ends := list(dict.fromkeys(returned.values())))
        products = {
            op: _Product(op, total, self)
            for op, total in totals.items()
            if total.factor is not None
        }
        parts: dict[Value, list[Value]] = {y: [] for y in returned}
        for index in range(self._count):
            operands = [*shared, *(chunks[index] for chunks in self._given)]
            call = calls.call.emit(
                [calls.reference_to(func), operands], func.function_type.outputs.data
            )
            for y, inner in returned.items():
                parts[y].append(call.values[ends.index(inner)])
            # At once, so that the chunk's memory is free for the next.
            for op, product in products.items():
                product.add(parts[op.values[0]][-1], index)
        results = {y: self._joined(parts[y], y.shape) for y in by_row}
        for op in totals:
            y = op.values[0]
            results[y] = products[op].total if op in products else _sum(parts[y])
        return results

    def chunks_of(self, x: Value, shape: Shape) -> list[Value]:
        """`x` is a value of the caller that has the rows. `shape` is that of one row."""
        with self._caller:
            x = reshape_to(x, (self._rows.count, *shape))
            if self._padding != 0:
                x = prim.pad(x, 0, 0, self._padding, False)
            x = prim.reshape(x, (self._count, self._size, *shape))
            parts = (prim.slice(x, 0, index, index + 1) for index in range(self._count))
            return [prim.reshape(part, (self._size, *shape)) for part in parts]

    def outside(self, x: Value) -> Value:
        with self._caller:
            return self._outside(x)

    def _chunk_shape(self, shape: Shape, leading: int) -> Shape:
        """It keeps the rank, so that an op's dimensions keep their numbers."""
        return (self._size, *[1] * (leading - 1), *shape[leading:])

    def _argument(self, x: Value, leading: int) -> Value:
        chunks = self.chunks_of(x, x.shape[leading:])
        self._given.append(chunks)
        argument = Value(self._body.insert_arg(chunks[0].type, len(self._body.args)))
        return reshape_to(argument, self._chunk_shape(x.shape, leading))

    def _chunk(self, x: Value) -> Value:
        if x not in self._inside:
            self._inside[x] = self._argument(self.outside(x), self._rows.leading(x))
        return self._inside[x]

    def _whole(self, x: Value) -> Value:
        """A value that all chunks share. Views and constants are free only inside a kernel."""
        op = producer(x)
        if op is None or not (prim.kind_of(op) is prim.Kind.VIEW or op.operator in _CONSTANTS):
            return x
        arguments = op.substitute(lambda y: self._whole(Value(y)))
        return op.operator.emit(arguments, op.result_types).values[0]

    def _copy(self, op: Op) -> Value:
        y, positions = op.values[0], self._rows.taken_by(op) or ()
        leading = self._rows.leading(y)
        shape = self._chunk_shape(y.shape, leading)
        given = enumerate(map(Value, op.operands))
        operands = iter(
            [self._chunk(x) if n in positions else self._whole(self.outside(x)) for n, x in given]
        )
        arguments: list[Any] = op.substitute(lambda _: next(operands))
        if "shape" in op.operator.positions:
            arguments[op.operator.positions["shape"]] = shape
        if "index" in op.operator.positions and op.argument("index").ssa.owner in self._loop.body:
            arguments[2] = self._masked(arguments[2])  # In a row of zeros it may be out of range.
        if op.operator is prim.broadcast:
            repeated = aligned(Value(op.operands[0]), y)
            if not positions and set(repeated[:leading]) != {1}:
                # Only some rows are equal, as with one number for each sequence of a batch.
                with self._caller:
                    x = self._outside(Value(op.operands[0]))
                    spread = broadcast_to(x, (*y.shape[:leading], *repeated[leading:]))
                arguments[0] = self._argument(spread, leading)
            elif positions:
                arguments[0] = reshape_to(arguments[0], self._chunk_shape(repeated, leading))
        return op.operator.emit(arguments, [y.type.replace(shape=shape)]).values[0]

    @functools.cached_property
    def _is_real(self) -> Value:
        with self._caller:
            ones = prim.full(True, (self._rows.count,), torch.bool, self._matmul.values[0].device)
        return self._argument(ones, 1)

    def _masked(self, x: Value) -> Value:
        if self._padding == 0:
            return x
        is_real = reshape_to(self._is_real, (self._size, *[1] * (x.ndim - 1)))
        return prim.where(is_real, widen(x), 0).to(x.dtype)

    def _terms(self, total: Total) -> Value:
        x = self._inside[total.terms]
        return prim.sum(x, [0]) if total.factor is None else _multiplicand(x)

    def _define(self, results: Sequence[Value]) -> tuple[FuncOp, list[Value]]:
        """Also returns what all chunks share, which the function takes first."""
        self._body.add_op(ReturnOp(*(y.ssa for y in results)))
        functions.erase_dead_ops(self._body)
        shared = list(map(Value, isolate(self._body)))
        func = functions.add_function(self._caller.module, "chunk", self._body)
        func.attributes |= dict.fromkeys((calls.REPEATED, calls.NO_INLINE), UnitAttr())
        return func, shared

    def _joined(self, parts: Sequence[Value], shape: Shape) -> Value:
        whole = _cat(parts)
        if self._padding != 0:
            whole = prim.slice(whole, 0, 0, self._rows.count)
        return reshape_to(whole, shape)


class _Product:
    """A matmul that sums over the rows. Like eager's, it is rounded only once, after all chunks."""

    def __init__(self, op: Op, total: Total, emitter: Emitter) -> None:
        assert total.factor is not None
        self._type, self._is_factor_first = op.values[0].type, total.factor == 0
        self._builder = copy.copy(current_builder())
        self._builder.provenance = self._builder.provenance._replace(location=op.location)
        factor = _multiplicand(emitter.outside(Value(op.operands[total.factor])))
        factor = _transposed(factor) if self._is_factor_first else factor
        self._factors = emitter.chunks_of(factor, factor.shape[1:])
        self.total: Any = None

    def add(self, terms: Value, index: int) -> None:
        factor = self._factors[index]
        a, b = (factor, terms) if self._is_factor_first else (terms, factor)
        type = self._type.replace(dtype=compute_dtype(a.dtype))
        with self._builder:
            if a.dtype != type.dtype:
                # On some versions of torch, `addmm` takes no total that is wider than its factors.
                part = _emit("mm.dtype", type, _transposed(a), b, type.dtype)
                self.total = _emit("add.Tensor", type, self.total, part) if self.total else part
            elif self.total:
                self.total = _emit("addmm", type, self.total, _transposed(a), b)
            else:
                self.total = _emit("mm", type, _transposed(a), b)


def _multiplicand(x: Value) -> Value:
    """Only CUDA has a matmul of half precision with a result in f32."""
    return x if x.device.type == "cuda" else widen(x)


def _transposed(x: Value) -> Value:
    return prim.permute(x, (1, 0))


def _cat(parts: Sequence[Value]) -> Value:
    length = sizes.normalize(len(parts) * parts[0].shape[0])
    return _emit("cat", parts[0].type.replace(shape=(length, *parts[0].shape[1:])), parts)


def _sum(parts: Sequence[Value]) -> Value:
    """It is too little work for a kernel of its own."""
    return _emit("sum.dim_IntList", parts[0].type, _cat(parts), [0], True)


def _emit(name: str, type: TensorType, *arguments: Any) -> Value:
    op = aten(name).emit(aten(name).bind(arguments, {}), [type])
    if not is_library_call(op):
        # In a kernel, a sum of the chunks' matmuls would wait for all of them.
        op.attributes[LIBRARY_CALL] = UnitAttr()
    return op.values[0]
