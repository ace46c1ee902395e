"""Splits each reduction across rows into one in registers, one for each thread, and a last one."""

from collections import defaultdict
from collections.abc import Sequence

from xdsl.ir import SSAValue

from fulgurite.dialects import loop, low
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.loop import indices
from fulgurite.dialects.low import LowOp
from fulgurite.ir import functions
from fulgurite.ir.sizes import Size
from fulgurite.lowering.c.collisions import (
    add_in_memory,
    is_contended,
    loops_around,
    serialize_collisions,
    team_of,
)
from fulgurite.lowering.c.scatters import share_scatters
from fulgurite.lowering.c.threads import per_thread
from fulgurite.lowering.loops.accesses import find, known_length, offset_of
from fulgurite.lowering.loops.emitter import Emitter, identity, loop_body, named


def split_reductions(kernel: Kernel) -> None:
    for spawn in find(low.implementation(kernel, loop.kernel), loop.spawn):
        share_scatters(spawn, kernel.shape_env)
        by_buffer: defaultdict[SSAValue, list[LowOp]] = defaultdict(list)
        for op in find(spawn, loop.accumulate):
            _reduce_in_register(op)
            by_buffer[op.operands[0]].append(op)
        start, after = Emitter.at_start(spawn.body), Emitter.after(spawn)
        for ops in by_buffer.values():
            _reduce_in_memory(spawn, ops, start, after)


def _reduce_in_register(op: LowOp) -> None:
    """If every iteration of the innermost loop adds to one element, that loop reduces."""
    _, index, value, reduction = op.args
    inner = next(iter(loops_around(op)), None)
    if inner is None or any(map(inner.is_ancestor, (x.owner for x in indices.values_in(index)))):
        return
    given, body = loop.yielded(inner), inner.regions[0].detach_block(0)
    if given:
        body.erase_op(functions.terminator(body))
    arguments = dict(zip((p.name for p in inner.operator.parameters), inner.args, strict=True))
    arguments["reductions"] += (reduction,)
    wider = Emitter(inner).loop(inner.operator, body=body, given=[*given, value], **arguments)
    functions.replace_op(inner, wider.results[:-1])
    Emitter.after(wider).insert(op).update(value=named(wider.results[-1], "total"))


def _reduce_in_memory(spawn: LowOp, ops: Sequence[LowOp], start: Emitter, after: Emitter) -> None:
    result, _, value, reduction = ops[0].args
    if any((op.args[2].type, op.args[3]) != (value.type, reduction) for op in ops):
        raise low.unsupported(ops[0], "different reductions into one buffer")
    length, dtype, own = known_length(result, ops[0]), loop.dtype_of(value), ()
    if is_contended(ops, list(map(offset_of, ops))):
        running, stride = per_thread(spawn, length, value, "running")
        own = ((spawn.body.args[0], stride),)
        _combine_threads(after, spawn, running, length, stride, reduction)
    else:
        start = Emitter(spawn)
        running = start.alloc((length,), dtype, "running")

    body, i = loop_body()
    first = Emitter(body).constant(identity(reduction, dtype), dtype)
    Emitter(body).op(loop.store, running, (*indices.of(i), *own), first)
    start.loop(loop.parallel, length, body)

    for op in ops:
        serialize_collisions(op, offset_of(op))
        add_in_memory(Emitter(op), running, (*op.args[1], *own), op.args[2], reduction)
        functions.replace_op(op, ())

    body, i = loop_body()
    inside = Emitter(body)
    total = inside.cast(inside.load(running, indices.of(i)), loop.dtype_of(result))
    inside.op(loop.store, result, indices.of(i), total)
    after.loop(loop.parallel, length, body)


def _combine_threads(
    place: Emitter, spawn: LowOp, running: SSAValue, length: Size, stride: Size, reduction: str
) -> None:
    """Into the part of the first thread, in a fixed order."""
    (threads, thread), (elements, i) = loop_body("thread"), loop_body()
    inside = Emitter(elements)
    term = inside.load(running, (*indices.of(i), (thread, stride)))
    add_in_memory(inside, running, indices.of(i), term, reduction)
    Emitter(threads).loop(loop.parallel, length, elements)
    place.loop(loop.for_, team_of(spawn).literals[0], threads, start=(1,), stops=[spawn.args[0]])
