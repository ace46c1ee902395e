"""Chooses the matmuls whose results are worth computing a chunk of rows at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.passes import ModulePass

from fulgurite.dialects import prim
from fulgurite.dialects.torch import flow
from fulgurite.dialects.torch.aten import Aten, aten, view
from fulgurite.dialects.torch.library import MATMULS, is_costly
from fulgurite.ir import functions, sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Effect, Op
from fulgurite.ir.rewrite import replace
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Shape
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.chunking import CHUNKED
from fulgurite.passes.chunking.rows import Rows
from fulgurite.passes.tiling.finding import is_shallow

_MIN_CLASSES, _MIN_ROWS = 1024, 32
# Without labels the matmul may be any layer, and only a large result repays the further kernels.
_MIN_BYTES_WITHOUT_LABELS = 1 << 22
_SLICE = aten("slice.Tensor")
_RESHAPES = tuple(map(aten, ("view", "_unsafe_view", "alias", "clone")))
_COPIES = tuple(map(aten, ("_to_copy", "detach")))


@dataclass(frozen=True)
class ChunkLoss(ModulePass):
    """Compute a large linear layer and the loss of its result a few rows at a time.

    It applies where each row of the logits is reduced by itself, and nothing needs them whole.
    This pass marks the matmul. `decompose` then moves it into a function of one chunk, with the
    `prim` ops that forward and backward run on its result. Run it before `autodiff`.
    """

    name = "chunk-loss"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        shape_env = ShapeEnv(op)
        for matmul in [x for x in functions.bodies(op) if x.operator in MATMULS]:
            if not flow.is_inside(matmul) and _is_worthwhile(matmul, shape_env):
                _without_dropped_rows(matmul).attributes[CHUNKED] = UnitAttr()


def _is_worthwhile(matmul: Op, shape_env: ShapeEnv) -> bool:
    x, weight = (matmul.arguments[position] for position in MATMULS[matmul.operator][:2])
    logits = matmul.values[0]
    if weight.ndim != 2 or logits.ndim < 2 or not logits.dtype.is_floating_point:
        return False
    if sizes.depends_on_data((x.shape, logits.shape)):  # The number of chunks takes a guard.
        return False
    classes, width = shape_env.hint(logits.shape[-1]), shape_env.hint(x.shape[-1])
    if classes < _MIN_CLASSES:
        return False
    rows = Rows.of(logits, shape_env)
    # With few rows, the logits are small beside the weight, and beside its gradient.
    # That of a half-precision weight is also summed in f32.
    fewest = width // 4 if not weight.grad else width if x.dtype.itemsize > 2 else 4 * width
    if shape_env.hint(rows.count) < max(_MIN_ROWS, fewest) or not (users := _users(logits, rows)):
        return False
    if any(y.is_tensor and y.dtype == torch.int64 for op in users for y in map(Value, op.operands)):
        return True
    # Tiles hold even less than chunks do, but `tile-scores` cannot look up a label.
    is_large = shape_env.bytes_of(logits.type) >= _MIN_BYTES_WITHOUT_LABELS and classes >= 4 * width
    is_tiled = matmul.operator is aten("mm") and is_shallow(logits.shape, x.shape[-1], shape_env)
    return is_large and not is_tiled


def _users(logits: Value, rows: Rows) -> list[Op] | None:
    """The ops on the logits and on what is as wide. None if one of them plainly needs them whole.

    This spares a model's other layers the exact analysis.
    """
    found, waiting = dict[Op, None](), [logits]
    while waiting:
        for op in functions.users(waiting.pop().ssa):
            if not isinstance(op, Op) or not isinstance(op.operator, Aten | prim.Prim):
                return None
            wide = list(filter(rows.is_wide, op.values))
            is_part = op.operator.is_view and not wide
            if is_part or is_costly(op.operator) or op.effect is not Effect.NONE:
                return None
            if op not in found:
                found[op] = None
                waiting += wide
    return list(found)


def _without_dropped_rows(matmul: Op) -> Op:
    """A slice of the logits' rows, as in `logits[:, :-1]`, becomes one of the matmul's input."""
    x, steps = matmul.values[0], list[tuple[Op, Value]]()
    while x.ssa.has_one_use() and isinstance(op := next(functions.users(x.ssa)), Op):
        y = op.values[0]
        if not y.is_tensor or y.shape[-1:] != x.shape[-1:]:
            break
        if op.operator is _SLICE and y.shape != x.shape:
            return _without_dropped_rows(_slice_first(op, matmul, steps))
        if _is_elementwise(op, x):
            steps.append((op, x))
        elif op.operator not in (*_RESHAPES, _SLICE):
            break
        x = y
    return matmul


def _is_elementwise(op: Op, x: Value) -> bool:
    """Whether it does the same to each row of `x`."""
    others = (y for y in map(Value, op.operands) if y.is_tensor and y != x)
    is_pointwise = isinstance(op.operator, Aten) and op.operator.is_pointwise
    is_alike = len(op.results) == 1 and op.values[0].shape == x.shape
    is_known = (is_pointwise and op.operator not in _RESHAPES) or op.operator in _COPIES
    return is_known and is_alike and all(y.ndim < 2 for y in others)


def _slice_first(cut: Op, matmul: Op, steps: Sequence[tuple[Op, Value]]) -> Op:
    """Returns the new matmul. `steps` has each op on the way to `cut`, with its operand."""
    (whole, *bounds), shape = cut.arguments, cut.values[0].shape
    arguments, position = matmul.arguments, MATMULS[matmul.operator][0]
    count, width = sizes.product(shape[:-1]), arguments[position].shape[-1]
    with Builder.before(matmul):
        kept = _SLICE(view(arguments[position], (*whole.shape[:-1], width)), *bounds)
        arguments[position] = view(kept, (count, width))
        new = _emit_like(matmul, arguments, (count, shape[-1]))
        x = view(new.values[0], shape)
    for op, old in steps:
        with Builder.before(op):
            given = [x if is_tensor(y) and y == old else y for y in op.arguments]
            (x,) = _emit_like(op, given, shape).values
    replace(cut, x)
    assert new.parent is not None
    functions.erase_dead_ops(new.parent)
    return new


def _emit_like(op: Op, arguments: Sequence[object], shape: Shape) -> Op:
    return op.operator.emit(arguments, [op.values[0].type.replace(shape=shape)])
