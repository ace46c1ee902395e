"""Tiles a matmul into a loop over chunks of its rows, together with the ops that reduce them.

Autodiff has run by then, so a loss needs no gradient of its own here: the ops that backward runs on
the logits work row by row too, and join those of forward.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from fulgurite.dialects import prim
from fulgurite.dialects.torch.library import MATMULS
from fulgurite.ir import functions
from fulgurite.ir.builder import CHECKPOINT
from fulgurite.ir.op import Op, module_of
from fulgurite.ir.remarks import remark, remarks_by
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.partition import Partitioned
from fulgurite.passes.chunking.emitting import Emitter
from fulgurite.passes.chunking.finding import Consumers, Loop, Unchunkable
from fulgurite.passes.chunking.rows import Rows
from fulgurite.passes.chunking.scaling import Scaling
from fulgurite.passes.rematerialize.pinning import pin_compared_values
from fulgurite.passes.rematerialize.snapshots import Reads, rewrite_jointly

# On a matmul: `chunk-loss` has chosen it.
CHUNKED = "torch.chunked"


def chunk_marked_matmuls(module: ModuleOp) -> None:
    """It takes `prim` ops, and leaves for later a matmul that has yet to be differentiated."""
    for func in functions.functions(module):
        if _marked(func.body.block):
            partitioned = next((x for x in Partitioned.all_in(module) if x.forward is func), None)
            with remarks_by("chunk-loss"):
                if partitioned:
                    rewrite_jointly(partitioned, lambda joint: _chunk_all(joint.blocks))
                else:
                    _chunk_all([func.body.block])


def ops_on_logits(module: ModuleOp) -> list[Op]:
    """Those that have a value like the result of a marked matmul."""
    matmuls = [op for func in functions.functions(module) for op in _marked(func.body.block)]
    kinds = [(Rows.of(y, ShapeEnv(module)), y.shape[-1]) for op in matmuls for y in op.values]

    def is_alike(x: Value) -> bool:
        return x.is_tensor and any(
            x.shape[-1:] == (n,) and rows.are(x.shape[:-1]) for rows, n in kinds
        )

    ops = functions.bodies(module) if matmuls else []
    return [op for op in ops if any(map(is_alike, map(Value, (*op.operands, *op.results))))]


def _marked(block: Block) -> list[Op]:
    marked = (op for op in functions.ops_of(block) if CHUNKED in op.attributes)
    return [op for op in marked if op.operator in MATMULS and not op.values[0].grad]


def _chunk_all(blocks: Sequence[Block]) -> Reads:
    """`blocks` is a function's block, and then those of its pullbacks."""
    reads: Reads = []
    functions.erase_dead_ops(*blocks)
    # A loop may take in a later matmul, such as a teacher's.
    while matmuls := _marked(blocks[0]):
        try:
            reads += _chunk(matmuls[0], blocks)
        except Unchunkable as reason:
            remark(matmuls[0], f"not chunked: {reason}")
        del matmuls[0].attributes[CHUNKED]
        functions.erase_dead_ops(*blocks)
    return reads


def _chunk(matmul: Op, blocks: Sequence[Block]) -> Reads:
    shape_env = ShapeEnv(module_of(matmul))
    consumers = Consumers.of(matmul, blocks, lambda op: CHUNKED in op.attributes, shape_env)
    # Later passes cannot follow a compared value out of the loop.
    if pin_compared_values(blocks, consumers.is_left):
        consumers = Consumers(consumers.matmuls, blocks, shape_env)
    forward = consumers.loop(blocks[:1])
    backwards = [consumers.loop([block]) for block in blocks[1:] if consumers.readers_in([block])]
    # A checkpoint asks that forward save nothing, and a weight's gradient is no small thing.
    is_free = len(backwards) == 1 and CHECKPOINT not in matmul.attributes
    scaling = Scaling.of(consumers, blocks[0], backwards[0].block) if is_free else None
    if backwards and not scaling and not any(op.operator is prim.gather for op in forward.readers):
        raise Unchunkable("backward would have to repeat the matmul")
    classes = shape_env.hint(matmul.values[0].shape[-1])
    remark(matmul, f"computes the logits of {classes} classes a few rows at a time")
    reads: Reads = []
    if scaling:
        scaling.emit()
    else:
        for loop in backwards:
            made = _emit(loop)
            functions.erase_dead_ops(loop.block)
            reads += ((op, n) for op in made if op.parent for n in range(len(op.operands)))
        _emit(forward)
    return reads


def _emit(loop: Loop) -> list[Op]:
    """Returns the new ops."""
    before = set(loop.block.ops)
    with loop.builder_in(loop.block, loop.operands()):
        for old, new in Emitter(loop).run().items():
            old.ssa.replace_all_uses_with(new.to(old.dtype).ssa)
    return [op for op in functions.ops_of(loop.block) if op not in before]
