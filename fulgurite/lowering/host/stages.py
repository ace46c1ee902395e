"""Cuts a backward function into stages, each of which hands over the gradients that are done.

Autograd accumulates those and runs their hooks before the next stage starts. So communication
overlaps backward, and accumulating gradients never holds a second copy of them all.
"""

from collections import defaultdict
from collections.abc import Sequence

import attrs
from torch import distributed
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fulgurite.dialects.torch import autograd, random
from fulgurite.dialects.torch.collectives import communicates
from fulgurite.ir import functions
from fulgurite.ir.functions import storage_root
from fulgurite.ir.op import Op, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value

MAX_STAGES = 16
# In one process, a smaller stage would not repay its autograd node.
MIN_BYTES = 1 << 20


@attrs.frozen
class Stage:
    """A stage of a `StagedBackward`, with its ops."""

    ops: Sequence[Op]
    gradients: Sequence[int]
    saved: Sequence[int]


def stages_of(node: Op, module: ModuleOp) -> list[Stage]:
    """The stages of the function that a `torch.attach` op names."""
    backward, shape_env = autograd.callee(node, module), ShapeEnv(module)
    ops, saved = _views_first(backward), backward.args[: len(node.argument("saved"))]
    weights = [shape_env.bytes_of(gradient.type) for gradient in functions.returned(backward)]
    has_peers = distributed.is_available() and distributed.is_initialized()
    least = max(sum(weights) / MAX_STAGES, 1 if has_peers else MIN_BYTES)

    def stage(ops: Sequence[Op], gradients: Sequence[int]) -> Stage:
        read = {storage_root(operand) for op in ops for operand in op.operands}
        return Stage(ops, gradients, [x.index for x in saved if x in read and Value(x).is_tensor])

    done_after: defaultdict[int, list[int]] = defaultdict(list)
    for gradient, count in enumerate(_ops_until_done(ops, node, module)):
        done_after[count].append(gradient)
    stages: list[Stage] = []
    start, waiting, pauses = 0, [], _pauses(ops)
    *earlier, last = sorted(done_after) or [0]
    for count in earlier:
        waiting += done_after[count]
        if count in pauses and sum(weights[index] for index in waiting) >= least:
            stages.append(stage(ops[start:count], waiting))
            start, waiting = count, []
    return [*stages, stage(ops[start:], waiting + done_after[last])]


def _views_first(backward: FuncOp) -> list[Op]:
    """The ops, with each view of a gradient just after what it views, instead of at the end."""
    gradients = set(map(storage_root, functions.returned(backward)))
    ops, places = functions.body(backward), dict[Op | None, int]({None: -1})
    for index, op in enumerate(ops):
        is_view = op.operator.is_view and storage_root(op.operands[0]) in gradients
        places[op] = max(places[producer(x)] for x in op.operands) if is_view else index
    return sorted(ops, key=places.__getitem__)


def _pauses(ops: Sequence[Op]) -> set[int]:
    """The numbers of ops after which hooks may run."""
    pauses: set[int] = set()
    is_resampling = False
    for count, op in enumerate(ops, 1):
        if op.operator is random.set_generator:
            is_resampling = not is_resampling
        if communicates(op):
            # A rank with other sizes would cut elsewhere, and a hook's collective would move.
            pauses.clear()
        elif not is_resampling:
            pauses.add(count)
    return pauses


def _ops_until_done(ops: Sequence[Op], node: Op, module: ModuleOp) -> list[int]:
    """For each gradient, how many ops run before neither it nor its input is touched again.

    A hook may overwrite both, as an optimizer does that steps during backward.
    """
    backward, saved = autograd.callee(node, module), node.argument("saved")
    roots = list(map(storage_root, functions.returned(backward)))
    touched: defaultdict[SSAValue, int] = defaultdict(int)
    for count, op in enumerate(ops, 1):
        touched.update(dict.fromkeys(map(storage_root, (*op.operands, *op.results)), count))
    read: defaultdict[SSAValue, int] = defaultdict(int)
    for value, argument in zip(saved, backward.args, strict=False):
        if argument in roots:
            touched[argument] = len(ops)
        memory = _memory_in_main(value.ssa, module)
        read[memory] = max(read[memory], touched[argument])
    # Gradients that share memory go out together, since all but one may have to be copied.
    for x, root in zip(node.argument("inputs"), roots, strict=True):
        touched[root] = max(touched[root], read[storage_root(x.ssa)])
    return [touched[root] for root in roots]


def _memory_in_main(value: SSAValue, module: ModuleOp) -> SSAValue:
    """Like `storage_root`, but also through a forward function that returns an argument."""
    call = producer(root := storage_root(value))
    if call is None or call.operator is not autograd.call:
        return root
    forward = autograd.callee(call, module)
    returned = dict[SSAValue, SSAValue](zip(call.results, functions.returned(forward), strict=True))
    given = dict[SSAValue, SSAValue](zip(forward.args, call.operands, strict=True))
    return given.get(storage_root(returned[root]), root)
