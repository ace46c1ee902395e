"""Part of `decompose`: a pooling's indices pass through the narrowest integer that holds them.

`rematerialize` then saves that in place of the int64 tensor.
"""

import torch

from fulgurite import targets
from fulgurite.dialects import prim
from fulgurite.dialects.torch import autograd
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import calls, functions, sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op, module_of
from fulgurite.ir.value import Value

READS_INDICES = aten("max_pool2d_with_indices_backward")


def _is_residual(indices: Value, op: Op) -> bool:
    """Whether it is an argument of a backward function, which forward has to save."""
    nodes = (node for node in functions.bodies(module_of(op)) if node.operator is autograd.attach)
    return any(indices.ssa.owner is calls.callee(node).body.block for node in nodes)


def narrow_indices(op: Op, wanted: str | None) -> None:
    x, indices = op.argument("self"), op.argument("indices")
    target = None if wanted is None else targets.choose(wanted, x.device)
    count = sizes.product(x.shape[-2:])
    if isinstance(target, str) or sizes.is_symbolic(count) or not _is_residual(indices, op):
        return
    with Builder.before(op) as builder:
        if builder.facts.is_empty(indices.type):
            return
        for dtype in (torch.int16, torch.int32):
            # What the target refuses stays unused, and is erased.
            narrow = prim.cast.emit([indices, dtype])
            if count - 1 <= torch.iinfo(dtype).max and (not target or target.can_fuse(narrow)):
                op.operands[len(op.operands) - 1] = prim.cast(narrow.values[0], torch.int64).ssa
                return
