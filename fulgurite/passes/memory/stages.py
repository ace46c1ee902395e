"""Cuts a backward function into stages, each of which hands over the gradients that are done.

Autograd accumulates those and runs their hooks before the next stage starts. So communication
overlaps backward, and accumulating gradients never holds a second copy of them all.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fulgurite.analysis.aliasing import memory_of
from fulgurite.dialects.torch import autograd, random
from fulgurite.dialects.torch.collectives import communicates
from fulgurite.ir import functions
from fulgurite.ir.op import Op, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.torch_internals.distributed import has_peers

MAX_STAGES = 16
# In one process, a smaller stage would not repay its autograd node.
MIN_BYTES = 1 << 20


class Stage(NamedTuple):
    ops: Sequence[Op]
    # The positions of the gradients that it hands over, among the function's results.
    gradients: Sequence[int]


def stages_of(node: Op, module: ModuleOp) -> list[Stage]:
    """The stages of the function that a `torch.attach` op names."""
    backward, shape_env = autograd.callee(node, module), ShapeEnv(module)
    ops = _views_first(backward)
    weights = [shape_env.bytes_of(gradient.type) for gradient in functions.returned(backward)]
    least = max(sum(weights) / MAX_STAGES, 1 if has_peers() else MIN_BYTES)

    done_after: defaultdict[int, list[int]] = defaultdict(list)
    for gradient, count in enumerate(_ops_until_done(ops, node, module)):
        done_after[count].append(gradient)
    stages: list[Stage] = []
    start, waiting, pauses = 0, [], _pauses(ops)
    *earlier, last = sorted(done_after) or [0]
    for count in earlier:
        waiting += done_after[count]
        if count in pauses and sum(weights[index] for index in waiting) >= least:
            stages.append(Stage(ops[start:count], waiting))
            start, waiting = count, []
    return [*stages, Stage(ops[start:], waiting + done_after[last])]


def _views_first(backward: FuncOp) -> list[Op]:
    """The ops, with each view of a gradient just after what it views, instead of at the end."""
    gradients = set(map(memory_of, functions.returned(backward)))
    ops, places = functions.body(backward), dict[Op | None, int]({None: -1})
    for index, op in enumerate(ops):
        is_view = op.operator.is_view and memory_of(op.operands[0]) in gradients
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
    roots = list(map(memory_of, functions.returned(backward)))
    touched: defaultdict[SSAValue, int] = defaultdict(int)
    for count, op in enumerate(ops, 1):
        touched.update(dict.fromkeys(map(memory_of, (*op.operands, *op.results)), count))
    read: defaultdict[SSAValue, int] = defaultdict(int)
    returned = set(roots)
    for value, argument in zip(saved, backward.args, strict=False):
        if argument in returned:
            touched[argument] = len(ops)
        memory = memory_of(value.ssa)
        read[memory] = max(read[memory], touched[argument])
    # Gradients that share memory go out together, since all but one may have to be copied.
    for x, root in zip(node.argument("inputs"), roots, strict=True):
        touched[root] = max(touched[root], read[memory_of(x.ssa)])
    return [touched[root] for root in roots]
