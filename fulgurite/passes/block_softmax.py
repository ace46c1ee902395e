"""Gives a wide softmax the online reduction of `tile-scores`, with no matmul before it."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from fulgurite import targets
from fulgurite.analysis.tiles import TILED, Sink, shifted_exp, sink_of
from fulgurite.dialects import prim
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op
from fulgurite.ir.remarks import remark
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.passes.decompose import decompose_op
from fulgurite.passes.tiling.online import make_online
from fulgurite.passes.tiling.outlining import Outliner

_SOFTMAXES = aten("_log_softmax"), aten("_softmax")


@dataclass(frozen=True)
class BlockSoftmax(ModulePass):
    """Read the rows of a wide softmax once for its maximum and its sum, as cross entropy needs.

    A row above `widest` elements does not fit on chip, so the two would each read it from memory.
    This makes them one tiled region, which rescales the sum whenever the maximum so far rises. By
    default `target` sets `widest`. It acts only if that target serves `device`. Run it after
    `autodiff`.
    """

    name = "block-softmax"

    device: str = "cuda"
    widest: int | None = None
    target: str = "auto"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        shape_env = ShapeEnv(op)
        for func in functions.functions(op):
            for softmax in functions.body(func):
                if softmax.operator in _SOFTMAXES and self._is_wide(softmax, shape_env):
                    decompose_op(op, softmax, None)
            maxima = [x for x in functions.body(func) if x.operator is prim.amax]
            if maxima := [
                x for x in maxima if self._is_wide(x, shape_env) and not _has_ties(op, x)
            ]:
                for maximum in maxima:
                    _tile(maximum, func.body.block)
                functions.erase_dead_ops(func.body.block)

    def _is_wide(self, op: Op, shape_env: ShapeEnv) -> bool:
        x, dims = op.arguments[:2]
        last = x.ndim - 1
        if x.ndim < 2 or x.grad or dims not in (-1, last, (last,)):
            return False
        target = targets.choose(self.target, x.device)
        if isinstance(target, str) or target.device_type != self.device:
            return False
        widest = target.longest_row(x.device) if self.widest is None else self.widest
        is_wide = shape_env.hint(x.shape[-1]) > widest
        return is_wide and not isinstance(targets.choose(self.target, x.device, tiles=True), str)


def _has_ties(module: ModuleOp, maximum: Op) -> bool:
    """Whether something may look for the maximum, as its gradient does, in a second evaluation."""
    row = maximum.operands[0].type
    pairs = (op for op in functions.bodies(module) if tuple(op.operand_types) == (row, row))
    return any(y.dtype == torch.bool for op in pairs for y in op.values)


def _tile(op: Op, block: Block) -> None:
    x = op.arguments[0]
    if (maximum := sink_of(op, [x.ssa])) is None:
        return
    made = (y for other in functions.ops_of(block) for y in other.values)
    exps = [y.ssa for y in made if (shifted := shifted_exp(y)) and shifted[0] == x]
    scores = dict.fromkeys((x.ssa, *exps), frozenset([op]))
    if not (online := make_online([maximum, *_sums(block, exps)], scores)):
        return
    remark(op, "reads each row once, for its maximum and its sum")
    op.attributes[TILED] = UnitAttr()
    # What is returned or saved is in memory anyway.
    ends = {*functions.terminator(block).operands}
    with Builder.before(op) as builder:
        region, results = Outliner([maximum, *_sums(block, online)], ends, online, online).build()
        builder.insert(region)
    for old, new in results.items():
        old.replace_all_uses_with(new)


def _sums(block: Block, terms: Collection[SSAValue]) -> list[Sink]:
    found = (sink_of(op, terms) for op in functions.ops_of(block) if op.operator is prim.sum)
    return [sink for sink in found if sink]
