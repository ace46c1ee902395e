"""Splits each reduction across rows into one in registers, one for each thread, and a last one."""

from collections import defaultdict
from collections.abc import Sequence

from xdsl.ir import SSAValue

from fulgurite.dialects import loop, low
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.loop import COMBINERS, Affine, indices
from fulgurite.dialects.low import LowOp
from fulgurite.ir import functions
from fulgurite.ir.sizes import Size
from fulgurite.lowering.c.threads import per_thread, serialize
from fulgurite.lowering.loops.accesses import find, known_length, offset_of, separates, variable
from fulgurite.lowering.loops.emitter import Emitter, identity, loop_body, named


def split_reductions(kernel: Kernel) -> None:
    for spawn in find(low.implementation(kernel, loop.kernel), loop.spawn):
        by_buffer: defaultdict[SSAValue, list[LowOp]] = defaultdict(list)
        for op in find(spawn, loop.accumulate):
            _reduce_in_register(op)
            by_buffer[op.operands[0]].append(op)
        start, after = Emitter.at_start(spawn.body), Emitter.after(spawn)
        for ops in by_buffer.values():
            _reduce_in_memory(spawn, ops, start, after)


def _loops_around(op: LowOp) -> list[LowOp]:
    return list(filter(loop.is_loop, low.parents(op)))


def _reduce_in_register(op: LowOp) -> None:
    """If every iteration of the innermost loop adds to one element, that loop reduces."""
    _, index, value, reduction = op.args
    inner = next(iter(_loops_around(op)), None)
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


def _is_contended(ops: Sequence[LowOp]) -> bool:
    """Whether two threads may add to one element."""
    shared = {next(reversed(_loops_around(op)), None) for op in ops}
    if (outer := shared.pop()) is None or shared or outer.literals[0] == 1:
        return True
    row, offsets = variable(outer.body.args[0]), list(map(offset_of, ops))
    parts = {frozenset(x for x in offset.terms.items() if x[0] == row) for offset in offsets}
    is_alike = len(ops) == 1 or (len(parts) == 1 and row in offsets[0].terms)
    return not is_alike or not all(separates(offset, row) for offset in offsets)


def _reduce_in_memory(spawn: LowOp, ops: Sequence[LowOp], start: Emitter, after: Emitter) -> None:
    result, _, value, reduction = ops[0].args
    if any((op.args[2].type, op.args[3]) != (value.type, reduction) for op in ops):
        raise low.unsupported(ops[0], "different reductions into one buffer")
    length, dtype, own = known_length(result, ops[0]), loop.dtype_of(value), ()
    if _is_contended(ops):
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
        _serialize_collisions(op)
        _add(Emitter(op), running, (*op.args[1], *own), op.args[2], reduction)
        functions.replace_op(op, ())

    body, i = loop_body()
    inside = Emitter(body)
    total = inside.cast(inside.load(running, indices.of(i)), loop.dtype_of(result))
    inside.op(loop.store, result, indices.of(i), total)
    after.loop(loop.parallel, length, body)


def _serialize_collisions(op: LowOp) -> None:
    """A loop stays parallel only if its iterations add to different elements."""
    offset, loops = offset_of(op), _loops_around(op)
    offset += -offset.constant
    for around in reversed(loops):
        own = variable(around.body.args[0])
        is_linear = own in offset.terms and list(offset.atoms()).count(own) == 1
        if not (is_linear if around is loops[0] else separates(offset, own)):
            serialize(around)
        offset = offset.without(own)


def _add(place: Emitter, buffer: SSAValue, index: Affine, term: SSAValue, reduction: str) -> None:
    total = place.apply(COMBINERS[reduction], place.load(buffer, index), term)
    place.op(loop.store, buffer, index, total)


def _combine_threads(
    place: Emitter, spawn: LowOp, running: SSAValue, length: Size, stride: Size, reduction: str
) -> None:
    """Into the part of the first thread, in a fixed order."""
    team = spawn.operands[0].owner if spawn.operands else None
    if not isinstance(team, loop.team.op_class):
        raise low.unsupported(spawn, "a reduction across threads that no loop.team has counted")
    (threads, thread), (elements, i) = loop_body("thread"), loop_body()
    inside = Emitter(elements)
    term = inside.load(running, (*indices.of(i), (thread, stride)))
    _add(inside, running, indices.of(i), term, reduction)
    Emitter(threads).loop(loop.parallel, length, elements)
    place.loop(loop.for_, team.literals[0], threads, start=(1,), stops=[spawn.args[0]])
