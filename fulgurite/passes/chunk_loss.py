from dataclasses import dataclass
from typing import Any

import torch
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite.dialects.torch import head_loss
from fulgurite.dialects.torch.aten import aten, view
from fulgurite.dialects.torch.library import is_costly
from fulgurite.ir.builder import shape_env
from fulgurite.ir.op import Op, producer
from fulgurite.ir.remarks import remark
from fulgurite.ir.rewrite import apply_patterns
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.inner import has_inner_gradients

_MIN_CLASSES = 1024
# A layer's input with any leading dimensions, its weight and its bias.
Head = tuple[Value, Value, Value | None]


@dataclass(frozen=True)
class ChunkLoss(ModulePass):
    """Compute a large linear layer and its cross entropy a few rows at a time.

    It applies where nothing else uses the logits. Run it before `autodiff`.
    """

    name = "chunk-loss"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not has_inner_gradients(op):
            apply_patterns(op, {aten("nll_loss_forward"): [_chunk]})


def _chunk(
    loss: Op, scores: Value, target: Value, class_weights: Any, reduction: int, ignored: Any
) -> tuple[Value, None] | None:
    if loss.results[1].first_use is not None:
        return None
    softmax = _sole_source(scores)
    if class_weights is not None or scores.ndim != 2 or target.dtype != torch.int64:
        return None
    if not softmax or softmax.operator is not aten("_log_softmax"):
        return None
    if softmax.argument("dim") not in (1, -1):
        return None
    if (head := _head(softmax.arguments[0])) is None:
        return None
    x, weight, bias = head
    rows, classes, width = map(shape_env().hint, (*scores.shape, x.shape[1]))
    # With few rows, the logits are small beside the weight, and beside its gradient.
    # That of a half-precision weight is also summed in f32.
    fewest = width // 4 if not weight.grad else width if x.dtype.itemsize > 2 else 4 * width
    if classes < _MIN_CLASSES or rows < max(32, fewest):
        return None
    if scores.dtype == torch.float64 and x.dtype != torch.float64:
        return None
    # Gradients that forward computes take no second matmul, but know no scale for the loss.
    early = reduction != head_loss.NONE and x.dtype != torch.float16
    gradients = [early and part is not None and part.grad for part in head]
    unrounded = gradients[1] and x.dtype.itemsize < 4
    arguments = [x, weight, bias, target, reduction, ignored, gradients, None, unrounded]
    if loss.values[0].grad != any(part is not None and part.grad for part in head):
        return None
    joined = head_loss.linear_cross_entropy.emit(arguments)
    # Nearly all of its work is the layer's.
    joined.location, value = _layer_before(softmax).location, joined.values[0]
    if value.dtype != scores.dtype:
        value = aten("_to_copy")(value, dtype=scores.dtype)
    remark(loss, f"computes the logits of {classes} classes a few rows at a time")
    return value, None


def _layer_before(op: Any) -> Op:
    while not is_costly(op.operator):
        op = producer(op.operands[0])
    return op


def _sole_source(value: Value) -> Any:
    """The op that makes a value which has just one use."""
    return producer(value) if value.ssa.has_one_use() else None


def _head(logits: Value) -> Head | None:
    """Views of the leading dimensions of the logits become views of the layer's input."""
    op = _sole_source(logits)
    operator = op and op.operator
    arguments: Any = op.arguments if op else []
    if operator is aten("linear") and (
        arguments[2] is None or arguments[2].shape == logits.shape[-1:]
    ):
        return tuple(arguments) if arguments[1].ndim == 2 else None
    if operator is aten("mm"):
        return arguments[0], aten("t")(arguments[1]), None
    if (
        operator is aten("addmm")
        and arguments[3:] == [1, 1]
        and arguments[0].shape == logits.shape[-1:]
    ):
        return arguments[1], aten("t")(arguments[2]), arguments[0]
    if operator not in map(aten, ("view", "clone", "_to_copy", "slice.Tensor")):
        return None
    whole: Value = arguments[0]
    is_exact = logits.dtype == torch.promote_types(whole.dtype, logits.dtype)
    same_rows = whole.shape[-1:] == logits.shape[-1:] and whole.device == logits.device
    if not (is_exact and same_rows and whole.dtype.is_floating_point) or not (head := _head(whole)):
        return None
    x, weight, bias = head
    if operator is aten("view") and logits.shape != whole.shape:
        x = view(x, (*logits.shape[:-1], x.shape[-1]))
    elif operator is aten("slice.Tensor") and logits.shape != whole.shape:
        x = aten("slice.Tensor")(x, *arguments[1:])
    return x, weight, bias
