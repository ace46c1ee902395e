import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite import targets
from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import FLOATS, HALVES
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.decompositions.base import widen
from fulgurite.ir.builder import shape_env
from fulgurite.ir.op import Op
from fulgurite.ir.remarks import remark
from fulgurite.ir.rewrite import apply_patterns
from fulgurite.ir.value import Value

_SHORTEST_BLOCK, _LONGEST_BLOCK = 512, 8192


@dataclass(frozen=True)
class BlockSoftmax(ModulePass):
    """Read the rows of a wide log-softmax once, as cross entropy over a vocabulary needs.

    A row above `widest` elements does not fit on chip, so its maximum and its sum would each read
    it from memory. This takes both for each block of the row, and combines those. By default
    `target` sets `widest`. It acts only if that target serves `device`. Run it after `autodiff`.
    """

    name = "block-softmax"

    device: str = "cuda"
    widest: int | None = None
    target: str = "auto"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        def in_blocks(softmax: Op, x: Value, *_: object) -> Value | None:
            if not (block := self._block_length(softmax)):
                return None
            remark(softmax, f"reads each row once, in blocks of {block}")
            return _log_softmax(widen(x), block).to(softmax.values[0].dtype)

        apply_patterns(op, {aten("_log_softmax"): [in_blocks]})

    def _block_length(self, op: Op) -> int | None:
        x, dim, _ = op.arguments
        is_plain = x.ndim and dim % x.ndim == x.ndim - 1 and x.dtype in (*FLOATS, *HALVES)
        if not is_plain or x.grad:
            return None
        target = targets.choose(self.target, x.device)
        if isinstance(target, str) or target.device_type != self.device:
            return None
        if shape_env().is_empty(x.type):
            return None
        widest = target.longest_row(x.device) if self.widest is None else self.widest
        if not isinstance(width := x.shape[-1], int) or width <= widest:
            return None
        lengths = range(min(_LONGEST_BLOCK, widest), _SHORTEST_BLOCK - 1, -1)
        return next((length for length in lengths if width % length == 0), None)


def _log_softmax(x: Value, block: int) -> Value:
    *rows, width = x.shape
    blocks, last = prim.reshape(x, (*rows, width // block, block)), len(rows)
    peaks = prim.amax(blocks, [last + 1])
    # A block that is all masked adds nothing, rather than NaN.
    sums = prim.sum(prim.exp(blocks - prim.where(prim.eq(peaks, -math.inf), 0, peaks)), [last + 1])
    peaks, sums = (prim.reshape(part, blocks.shape[:-1]) for part in (peaks, sums))
    peak = prim.amax(peaks, [last])
    return x - peak - prim.log(prim.sum(sums * prim.exp(peaks - peak), [last]))
