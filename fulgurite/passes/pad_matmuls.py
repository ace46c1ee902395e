from dataclasses import dataclass
from typing import Any, cast

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import HALVES
from fulgurite.dialects.torch import boundary
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.library import MATMULS
from fulgurite.ir import functions, sizes
from fulgurite.ir.builder import current_builder
from fulgurite.ir.op import Op, producer
from fulgurite.ir.remarks import remark
from fulgurite.ir.rewrite import apply_patterns
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Shape, Size
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.partition import Partitioned

# Tensor cores load 16 bytes at a time, which is this many elements.
_ALIGNMENT = 8
_LINEAR = aten("linear")


@dataclass(frozen=True)
class PadProducts(ModulePass):
    """Pad half-precision matmuls with zeros, until their rows start at aligned addresses.

    It takes matmuls on `device` whose three sizes are all at least `smallest`, since the copies
    of a thinner one cost more than they gain. Run it after `rematerialize`, so that backward pads
    a weight again instead of holding a padded copy, and before `fuse`.
    """

    name = "pad-products"

    device: str = "cuda"
    smallest: int = 512

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        partitioned = Partitioned.of(op)
        padder = _Padder(partitioned.forward if partitioned else None)

        def pad_matmul(matmul: Op, *arguments: Any) -> Value | None:
            return padder.rewrite(matmul) if self._takes(matmul, ShapeEnv(op)) else None

        apply_patterns(op, dict.fromkeys(MATMULS, (pad_matmul,)))

    def _takes(self, op: Op, shape_env: ShapeEnv) -> bool:
        out, (a, b) = op.values[0], (op.arguments[index] for index in MATMULS[op.operator][:2])
        if out.grad or out.dtype not in HALVES or out.device.type != self.device or b.ndim != 2:
            return False
        extents = (sizes.product(a.shape[:-1]), *b.shape)
        return min(map(shape_env.hint, extents)) >= max(self.smallest, 2)


def _aligned(size: Size) -> Size:
    return size if sizes.is_symbolic(size) else size + -size % _ALIGNMENT


def _untransposed(x: Value) -> Value | None:
    """The matrix of which `x` is the transpose."""
    op = producer(x)
    if op is None or x.ndim != 2:
        return None
    is_swap = op.operator is prim.permute and tuple(op.literals[1]) == (1, 0)
    return op.arguments[0] if is_swap or op.operator is aten("t") else None


class _Padder:
    """The matmuls of a block share the operands that they pad alike."""

    def __init__(self, forward: FuncOp | None) -> None:
        # What this function returns is saved for backward, and never seen by the caller.
        self._forward = forward
        self._made: dict[tuple[object, Value, Shape], Value] = {}

    def rewrite(self, op: Op) -> Value | None:
        arguments, out, is_linear = op.arguments, op.values[0], op.operator is _LINEAR
        first, second, added = MATMULS[op.operator]
        a, b = arguments[first], arguments[second]
        # Only a size along which some matrix is contiguous decides where its rows start.
        a_by_rows = _untransposed(a) is None
        b_by_rows = (_untransposed(b) is None) != is_linear
        rows = out.shape[:-1] if a_by_rows else (_aligned(out.shape[0]),)
        inner = _aligned(a.shape[-1]) if a_by_rows or not b_by_rows else a.shape[-1]
        columns = _aligned(out.shape[-1])
        shape = (*rows, columns)
        if (shape, inner) == (out.shape, a.shape[-1]):
            return None
        # Along `inner` zeros meet only zeros. Elsewhere they may meet infinity, but are cut off.
        arguments[first] = self._padded(a, (*rows, inner))
        arguments[second] = self._padded(b, (columns, inner) if is_linear else (inner, columns))
        if added is not None and (bias := arguments[added]) is not None:
            pairs = zip(bias.shape[::-1], out.shape[::-1], shape[::-1], strict=False)
            wanted = [new if size == old else size for size, old, new in pairs]
            arguments[added] = self._padded(bias, tuple(wanted[::-1]))
        value = op.operator.emit(arguments, [out.type.replace(shape=shape)]).values[0]
        for dim, size in enumerate(out.shape):
            if size != shape[dim]:
                value = prim.slice(value, dim, 0, size)
        if shape != out.shape and self._is_seen(out.ssa, has_gaps=columns != out.shape[-1]):
            # A pad of nothing is a copy, which the kernel that reads the matmul can write.
            value = prim.pad(value, 0, 0, 0, 0.0)
        remark(op, f"pads its sizes to multiples of {_ALIGNMENT}, for the tensor cores")
        return value

    def _padded(self, x: Value, shape: Shape) -> Value:
        if x.shape == shape:
            return x
        if (source := _untransposed(x)) is not None:
            return prim.permute(self._padded(source, shape[::-1]), (1, 0))
        key = cast(Op, current_builder().place).parent, x, shape
        if key not in self._made:
            padded = x
            for dim, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
                if old != new:
                    padded = prim.pad(padded, dim, 0, new - old, 0.0)
            self._made[key] = padded
        return self._made[key]

    def _is_seen(self, value: SSAValue, has_gaps: bool) -> bool:
        """Whether the caller would notice a slice in place of a tensor with its own memory."""
        for user in functions.users(value):
            if not isinstance(user, Op):
                seen = has_gaps and user.parent_op() is not self._forward
            elif user.operator.is_view:
                seen = any(self._is_seen(result, has_gaps) for result in user.results)
            else:
                seen = user.operator is boundary.result
            if seen:
                return True
        return False
