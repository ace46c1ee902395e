"""Splits each reduction that several programs share.

Each program stores a partial result, and a further nest combines those in a fixed order. So no
atomics are needed.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from xdsl.ir import Block, SSAValue

from fulgurite.analysis import indexing
from fulgurite.dialects import loop, low
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.loop import INDEX, indices
from fulgurite.dialects.low import LowOp
from fulgurite.ir import functions, sizes
from fulgurite.ir.sizes import Size
from fulgurite.lowering.loops.accesses import find, known_length, offset_of, variable
from fulgurite.lowering.loops.emitter import Emitter, loop_body, named
from fulgurite.lowering.triton.tiling import Kept, is_divisible, kept_by, levels, tile_nest


class _Split(NamedTuple):
    parts: SSAValue
    result: SSAValue
    reduction: str


def split_reductions(kernel: Kernel) -> None:
    for nest in find(low.implementation(kernel, loop.kernel), loop.nest):
        if nest.parent is None:  # A combining nest has taken over its work.
            continue
        alike: defaultdict[tuple[Size, Size], list[_Split]] = defaultdict(list)
        for op in find(nest, loop.accumulate):
            loops = _reduced_loops(op, nest)
            if (count := sizes.product(map(_programs, loops))) != 1:
                length = known_length(op.operands[0], op)
                alike[count, length].append(_store_parts(op, nest, loops, count, length))
        following = nest.next_op if isinstance(nest.next_op, LowOp) else None
        shapes = (x for x in alike if following and _goes_on_with(following, alike[x], x[1]))
        joined, after = next(shapes, None), Emitter.after(nest)
        for shape in sorted(alike, key=lambda shape: shape == joined):
            rows = _combine(*shape, alike[shape])
            combining = after.op(loop.nest, body=Block([rows]))
            if following and shape == joined:
                _absorb(following, rows)
            tile_nest(combining, kernel.shape_env)


def _programs(op: LowOp) -> Size:
    if (programs := op.arg("programs")) is None:
        raise low.unsupported(op, "a loop that states no tile and programs")
    return programs


def _reduced_loops(op: LowOp, nest: LowOp) -> list[LowOp]:
    """Outermost first."""
    rows, _ = levels(nest)
    kept, around = kept_by(op, rows), list(filter(loop.is_loop, low.parents(op)))[::-1]
    return {Kept.ROWS: around[1:], Kept.COLUMNS: around[:1], Kept.NEITHER: around}[kept]


def _store_parts(
    op: LowOp, nest: LowOp, loops: Sequence[LowOp], count: Size, length: Size
) -> _Split:
    result, index, _, reduction = op.args
    parts = Emitter(nest).alloc((sizes.product((count, length)),), loop.dtype_of(result), "parts")
    owner = Emitter(op).value(loop.owner, [around.body.args[0] for around in loops], type=INDEX)
    op.update(buffer=parts, index=(index[0], (owner, length), *index[1:]))
    return _Split(parts, result, reduction)


def _combine(count: Size, length: Size, splits: Sequence[_Split]) -> LowOp:
    (outer, row), (inner, part) = loop_body("row"), loop_body()
    own = ((row, 1),) if length != 1 else ()
    terms = [Emitter(inner).load(x.parts, (0, (part, length), *own)) for x in splits]
    reductions = [split.reduction for split in splits]
    totals = Emitter(outer).loop(loop.parallel, count, inner, terms, reductions=reductions)
    for split, total in zip(splits, totals.results, strict=True):
        Emitter(outer).op(loop.store, split.result, (0, *own), named(total, "total"))
    return loop.parallel.build(length, body=outer)


def _goes_on_with(nest: LowOp, splits: Collection[_Split], length: Size) -> bool:
    """Whether each element of `nest` needs only the same element of each result, as a cast does."""
    if nest.operator is not loop.nest or find(nest, loop.accumulate):
        return False
    rows, columns = levels(nest)
    (elements,) = columns[:1] or [rows]
    if rows.literals[0] != 1 or not is_divisible(rows) or elements.literals[0] != length:
        return False
    results, own = {split.result for split in splits}, indexing.of(variable(elements.body.args[0]))
    return all(offset_of(x) == own for x in find(nest, loop.load) if x.operands[0] in results)


def _absorb(nest: LowOp, into: LowOp) -> None:
    rows, columns = levels(nest)
    end = Emitter(into.body)
    if rows.body.args[0].first_use is not None:
        rows.body.args[0].replace_all_uses_with(end.index(indices.ZERO))
    for column in columns:
        column.body.args[0].replace_all_uses_with(into.body.args[0])
    for op in low.walk(rows):
        if not op.regions:
            end.insert(op)
    functions.replace_op(nest, ())
