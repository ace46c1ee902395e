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
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op
from fulgurite.ir.value import Value

_SHORTEST_BLOCK, _LONGEST_BLOCK = 512, 8192


@dataclass(frozen=True)
class BlockSoftmax(ModulePass):
    """Read the rows of a wide log-softmax once, as cross entropy over a vocabulary needs.

    A row above `widest` elements does not fit on chip, so its maximum and its sum would each read
    it. Blocks of it fit, and their maxima and sums combine. By default `target` says what fits.
    Run it after `autodiff`.
    """

    name = "block-softmax"

    device: str = "cuda"
    widest: int | None = None
    target: str = "auto"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in functions.functions(op):
            for each in functions.body(func):
                if each.operator is aten("_log_softmax") and (block := self._block_length(each)):
                    with Builder(op, each):
                        y = _log_softmax(widen(each.arguments[0]), block).to(each.values[0].dtype)
                    functions.replace_op(each, [y.ssa])

    def _block_length(self, op: Op) -> int | None:
        x, dim, _ = op.arguments
        is_plain = x.ndim and dim % x.ndim == x.ndim - 1 and x.dtype in (*FLOATS, *HALVES)
        if not is_plain or x.grad or x.device.type != self.device:
            return None
        target = targets.choose(self.target, x.device)
        if isinstance(target, str) or Builder.before(op).facts.is_empty(x.type):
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
    peaks, sums = (prim.reshape(each, blocks.shape[:-1]) for each in (peaks, sums))
    peak = prim.amax(peaks, [last])
    return x - peak - prim.log(prim.sum(sums * prim.exp(peaks - peak), [last]))
