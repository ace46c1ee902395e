"""Shares the loops of each nest among a team of threads."""

from xdsl.ir import SSAValue

from fulgurite.dialects import loop, low
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.loop import INDEX, indices
from fulgurite.dialects.low import LowOp
from fulgurite.ir import functions, sizes
from fulgurite.ir.sizes import Size
from fulgurite.lowering.loops.accesses import WRITES, find, known_length, loops_in, privatize
from fulgurite.lowering.loops.emitter import Emitter, loop_body, named
from fulgurite.lowering.loops.loop_fusion import PARALLEL_WORK


def distribute(kernel: Kernel) -> None:
    for nest in find(low.implementation(kernel, loop.kernel), loop.nest):
        _distribute(nest)


def _distribute(nest: LowOp) -> None:
    loops = loops_in(nest)
    for op in low.ops_in(nest.body):
        is_shared = op.operator is loop.parallel and not op.results and op.args[1:3] == [(0,), ()]
        if (op.regions or op.operator in WRITES) and not is_shared:
            raise low.unsupported(op, "other work in a nest than whole parallel loops")
    parts = sizes.normalize(sum(op.literals[0] for op in loops))
    work = sizes.normalize(sum(map(_iterations, loops)))
    team = named(_prologue(nest).value(loop.team, parts, work, PARALLEL_WORK, type=INDEX), "team")
    body, thread = loop_body("thread")
    spawn, inside = Emitter(nest).op(loop.spawn, indices.of(team), body=body), Emitter(body)
    for op in low.ops_in(nest.body):
        if op in loops:
            share = inside.op(loop.share, op.literals[0], thread, team, types=(INDEX, INDEX))
            op.update(start=indices.of(share.results[0]), stops=[indices.of(share.results[1])])
        inside.insert(op)
    functions.replace_op(nest, ())
    for alloc in find(spawn, loop.alloc):
        # The iterations of one thread take turns with its buffer.
        for around in list(filter(loop.is_loop, low.parents(alloc))):
            serialize(around)
        (private,) = alloc.results
        shared, stride = per_thread(spawn, known_length(private, alloc), private, "tmp")
        privatize(private, shared, thread, stride)


def _iterations(op: LowOp) -> Size:
    return op.literals[0] * (sum(map(_iterations, loops_in(op))) or 1)


def _prologue(op: LowOp) -> Emitter:
    """Before the kernel's first nest: an allocation that fails there has overwritten nothing."""
    assert op.parent is not None
    return Emitter(next(sibling for sibling in op.parent.ops if sibling.regions))


def per_thread(spawn: LowOp, length: Size, like: SSAValue, name: str) -> tuple[SSAValue, Size]:
    """A buffer with a part for each thread, and their stride. No two share a cache line."""
    stride = sizes.normalize(sizes.call("floordiv", length + 63, 64) * 64)
    constant, *terms = spawn.args[0]
    count = (
        sizes.normalize(constant * stride),
        *((x, sizes.normalize(n * stride)) for x, n in terms),
    )
    is_from_prologue = all(isinstance(x.owner, loop.team.op_class) for x in spawn.operands)
    place = _prologue(spawn) if is_from_prologue else Emitter(spawn)
    return place.alloc(count, loop.dtype_of(like), name), stride


def serialize(op: LowOp) -> None:
    """Make a loop run in order."""
    if op.operator is loop.parallel:
        body = op.regions[0].detach_block(0)
        serial = Emitter(op).op(loop.for_, *op.args[:4], types=op.result_types, body=body)
        functions.replace_op(op, serial.results)
