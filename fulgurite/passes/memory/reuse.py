import functools
from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fulgurite import targets
from fulgurite.analysis.aliasing import memory_of
from fulgurite.analysis.liveness import last_uses
from fulgurite.dialects import fusion
from fulgurite.dialects.torch import boundary
from fulgurite.dialects.torch.autograd import undetached
from fulgurite.ir import functions
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.op import Op, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.passes.autodiff.partition import Partitioned
from fulgurite.passes.memory.calls import given_up

# A smaller buffer is quicker to allocate than to reuse.
MIN_BYTES = 1 << 16


@dataclass(frozen=True)
class Reuse(ModulePass):
    """Let each kernel write its results over operands that nothing reads afterwards.

    This only marks the operands, and `bufferize` gives the buffers. An operand is spared if a
    retained graph or a hook still holds it. An updated argument is written in place.
    """

    name = "reuse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        # The memory of each argument that its function may be the last to hold.
        saved: dict[SSAValue, SSAValue] = {}
        if partitioned := Partitioned.of(op):
            for backward in partitioned.nodes:
                pairs = zip(backward.args, partitioned.saved_for(backward), strict=False)
                saved |= {arg: memory_of(x) for arg, x in pairs if producer(memory_of(x))}
        for func in functions.functions(op):
            saved |= {arg: x for _, dying in given_up(func, saved) for arg, x in dying.items()}
        overwritable = functools.cache(targets.overwritable)
        for func in functions.functions(op):
            _offer_dying_operands(func, saved.keys(), ShapeEnv(op), overwritable)


def _offer_dying_operands(
    func: FuncOp,
    saved: Set[SSAValue],
    shape_env: ShapeEnv,
    overwritable: Callable[[fusion.Kernel], Sequence[Collection[int]]],
) -> None:
    last_use = last_uses(func.body.block.ops, memory_of)
    for op in functions.body(func):
        if op.operator is not fusion.launch:
            continue
        roots = list(map(memory_of, op.operands))
        dying = [
            index
            for index, root in enumerate(roots)
            if (producer(root) or root in saved)
            and last_use[root] is op
            and roots.count(root) == 1
            and shape_env.bytes_of(root.type) == shape_env.bytes_of(op.operands[index].type)
            and _is_large(root, shape_env)
        ]
        op.attributes.pop(fusion.OVERWRITES, None)
        replaced = [_replaced_operand(op, result, shape_env) for result in op.results]
        if dying or any(index is not None for index in replaced):
            _assign(op, overwritable(fusion.kernel_of(op)), dying, replaced)


def _replaced_operand(region: Op, result: SSAValue, shape_env: ShapeEnv) -> int | None:
    """The position of the large argument that `result` is written back to."""
    argument = boundary.destination_of(result)
    if argument is None or not _is_large(argument, shape_env):
        return None
    return next((at for at, x in enumerate(region.operands) if undetached(x) is argument), None)


def _is_large(value: SSAValue, shape_env: ShapeEnv) -> bool:
    return shape_env.bytes_of(value.type) >= MIN_BYTES


def _assign(
    region: Op, choices: Sequence[Collection[int]], dying: list[int], replaced: list[int | None]
) -> None:
    chosen: list[int | None] = []
    for allowed, own in zip(choices, replaced, strict=True):
        free = (index for index in (own, *dying) if index in allowed and index not in chosen)
        chosen.append(next(free, None))
    if any(index is not None for index in chosen):
        region.attributes[fusion.OVERWRITES] = LiteralAttr.of(tuple(chosen))
