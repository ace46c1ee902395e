"""Lets threads share a `loop.scatter` without atomics, so that every run gives the same bits.

| The threads                                 | Where                                       |
|---------------------------------------------|---------------------------------------------|
| reduce straight into the result             | their rows cannot meet, or there is one     |
| each reduce into a copy, and add those up   | the result is small next to the work        |
| each take the rows that go to their part    | one index selects a whole row               |
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from xdsl.ir import Operation, SSAValue

from fulgurite.analysis.indexing import Index
from fulgurite.analysis.lookups import DENSE_UPDATES
from fulgurite.dialects import loop, low
from fulgurite.dialects.loop import INDEX, indices
from fulgurite.dialects.low import LowOp
from fulgurite.ir import functions, sizes
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.lowering.c.collisions import (
    add_in_memory,
    is_contended,
    serialize_collisions,
    team_of,
)
from fulgurite.lowering.c.threads import per_thread
from fulgurite.lowering.loops.accesses import (
    WRITES,
    buffers_of,
    find,
    known_length,
    loops_in,
    offset_of,
    variable,
)
from fulgurite.lowering.loops.cleanup import merge_equal_ops_in
from fulgurite.lowering.loops.emitter import Emitter, identity, loop_body
from fulgurite.lowering.loops.hoisting import hoist_in

# In elements: copies of a larger result would not stay in cache.
_LARGEST_COPY = 1 << 21
# Each thread reads the index of every row, which has to be little next to a row's work.
_SHORTEST_OWNED_ROW = 16


def share_scatters(spawn: LowOp, shape_env: ShapeEnv) -> None:
    by_buffer: defaultdict[SSAValue, list[LowOp]] = defaultdict(list)
    for op in (scatters := find(spawn, loop.scatter)):
        by_buffer[op.operands[0]].append(op)
    contended = [ops for ops in by_buffer.values() if is_contended(ops, list(map(_rest, ops)))]
    for ops in _to_copy(spawn, contended, shape_env) if contended else ():
        _give_each_thread_a_copy(spawn, ops)
    for op in scatters:
        serialize_collisions(op, _rest(op))
        buffer, index, value, reduction, *_, mask = op.args
        if mask is not None:
            raise low.unsupported(op, "a mask")
        add_in_memory(Emitter(op), buffer, index, value, reduction)
        functions.replace_op(op, ())


def _rest(op: LowOp) -> Index:
    """The offset without the term that data chooses."""
    return offset_of(op).without(variable(op.arg("chosen")))


def _to_copy(
    spawn: LowOp, contended: Sequence[list[LowOp]], shape_env: ShapeEnv
) -> Sequence[list[LowOp]]:
    """Chooses the way, and gives the scatters whose result each thread then needs a copy of."""
    team, hint = team_of(spawn), shape_env.hint
    parts, work, least_work = team.args
    if sizes.provably_le(work + 1, least_work) or parts == 1:
        return ()
    length = sizes.normalize(sum(known_length(ops[0].operands[0], ops[0]) for ops in contended))
    is_dense = hint(work) * len(contended) >= DENSE_UPDATES * hint(length)
    has_long_rows = hint(work) >= _SHORTEST_OWNED_ROW * hint(parts)
    prefers_owners = has_long_rows and not (is_dense and hint(length) <= _LARGEST_COPY)
    if prefers_owners and _leave_rows_to_owners(spawn, [op for ops in contended for op in ops]):
        return ()
    if not is_dense:
        team.update(parts=1)
        return ()
    # A further thread has to save more work than it takes to clear its copy and to add it.
    team.update(least_work=sizes.normalize(least_work + 2 * length))
    return contended


def _give_each_thread_a_copy(spawn: LowOp, ops: Sequence[LowOp]) -> None:
    result, _, value, reduction, *_ = ops[0].args
    length, dtype, (team,) = known_length(result, ops[0]), loop.dtype_of(value), spawn.operands
    copies, stride = per_thread(spawn, length, value, "running")
    own = spawn.body.args[0], stride
    for op in ops:
        op.update(buffer=copies, index=(*op.args[1], own))

    body, i = loop_body()
    # Adding -0.0 changes no number, where adding 0.0 would change -0.0.
    first = -0.0 if reduction == "sum" and dtype.is_floating_point else identity(reduction, dtype)
    Emitter(body).op(
        loop.store, copies, (*indices.of(i), own), Emitter(body).constant(first, dtype)
    )
    Emitter.at_start(spawn.body).loop(loop.parallel, length, body)

    (outer, thread), (middle, copy), (inner, i) = loop_body("thread"), loop_body(), loop_body()
    term = Emitter(inner).load(copies, (*indices.of(i), (copy, stride)))
    add_in_memory(Emitter(inner), result, indices.of(i), term, reduction)
    start, stop = Emitter(outer).op(loop.share, length, thread, team, types=(INDEX, INDEX)).results
    Emitter(middle).loop(
        loop.parallel, length, inner, start=indices.of(start), stops=[indices.of(stop)]
    )
    Emitter(outer).loop(loop.for_, team_of(spawn).literals[0], middle, stops=[indices.of(team)])
    Emitter.after(spawn).op(loop.spawn, indices.of(team), body=outer)


def _leave_rows_to_owners(spawn: LowOp, ops: Sequence[LowOp]) -> bool:
    """Every thread passes over all rows, and skips those that go outside of its part."""
    if len(loops := loops_in(spawn)) != 1:
        return False
    hoist_in(spawn)
    merge_equal_ops_in(spawn.body)
    (rows,), targets = loops, {(op.arg("chosen"), op.arg("extent")) for op in ops}
    chosen, extent = targets.pop()
    if targets or (ahead := _ops_behind(chosen, rows)) is None:
        return False
    (thread,), (team,), before = spawn.body.args, spawn.operands, Emitter(rows)
    share = before.op(loop.share, extent, thread, team, types=(INDEX, INDEX))
    start, stop = (before.index(indices.of(bound), torch.int64) for bound in share.results)
    body, _ = loop_body()
    for op in low.ops_in(rows.body):
        if op not in ahead:
            Emitter(body).insert(op)
    row = Emitter(rows.body)
    tests = (
        row.apply(name, chosen, x, dtype=torch.bool) for name, x in (("ge", start), ("lt", stop))
    )
    is_own = row.cast(row.apply("and", *tests), torch.int64)
    row.loop(loop.for_, 1, body, stops=[indices.of(is_own)])
    rows.update(start=indices.ZERO, stops=())
    return True


def _ops_behind(value: SSAValue, rows: LowOp) -> set[Operation] | None:
    """Those of a row that a value takes. None if it takes a loop, or what the row has stored."""
    found, waiting, written = set[Operation](), [value], buffers_of(find(rows, *WRITES))
    while waiting:
        op = waiting.pop().owner
        if op is rows.body or op in found or not rows.is_ancestor(op):
            continue
        if not isinstance(op, LowOp) or op.parent is not rows.body or op.regions:
            return None
        if not written.isdisjoint(op.operands):
            return None
        found.add(op)
        waiting += op.operands
    return found
