"""Ops that earlier releases have printed. Only text can name them, and parsing replaces them."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.autograd import detach
from fulgurite.ir import functions, value
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op
from fulgurite.ir.operator import Operator, Rule, parameters_of
from fulgurite.ir.rewrite import replace
from fulgurite.ir.value import Value, is_tensor


def _fma(a: Any, b: Any, c: Any) -> Value:
    """Dynamo's form of an optimizer's `addcmul_`, which capture used to keep."""
    product = aten("mul.Tensor")(a, b) if is_tensor(a) else aten("mul.Tensor")(b, a)
    return aten("add.Tensor")(product, c)


def _linear_cross_entropy(
    x: Value,
    weight: Value,
    bias: Value | None,
    target: Value,
    reduction: int,
    ignore_index: int,
    gradients: Sequence[bool] = (False, False, False),
    grad: Value | None = None,
    unrounded: bool = False,
) -> list[Value]:
    """What `chunk-loss` used to make: the loss in at least f32, and some of its gradients."""
    wide = torch.promote_types(x.dtype, torch.float32)
    scores = aten("_log_softmax")(_cast(aten("linear")(x, weight, bias), wide), 1, False)
    options = target, None, reduction, ignore_index
    loss, count = aten("nll_loss_forward")(scores, *options)
    if not any(gradients):
        return [loss]
    x, weight, scores = map(detach, (x, weight, scores))
    grad = aten("ones_like")(detach(loss)) if grad is None else grad
    by_scores = aten("nll_loss_backward")(grad, scores, *options, count)
    slope = aten("_log_softmax_backward_data")(by_scores, scores, 1, wide)
    by_weight = aten("mm")(aten("t")(slope), _cast(x, wide))
    found = (
        aten("mm")(_cast(slope, x.dtype), weight),
        _cast(by_weight, wide if unrounded else x.dtype),
        _cast(aten("sum.dim_IntList")(slope, [0]), x.dtype),
    )
    return [loss, *itertools.compress(found, gradients)]


def _cast(x: Value, dtype: torch.dtype) -> Value:
    return x if x.dtype == dtype else aten("_to_copy")(x, dtype=dtype)


_EXPANSIONS: dict[str, Rule] = {
    "torch.prims.fma.default": _fma,
    "torch.linear_cross_entropy": _linear_cross_entropy,
}
OPERATORS = {name: Operator(name, parameters_of(rule), None) for name, rule in _EXPANSIONS.items()}
for _name in OPERATORS:
    del value.OPERATORS[_name]


def expand(module: ModuleOp) -> None:
    ops = (op for func in functions.all_functions(module) for op in functions.walk(func.body.block))
    for op in [op for op in ops if isinstance(op, Op) and op.name in OPERATORS]:
        with Builder.before(op):
            replace(op, _EXPANSIONS[op.name](*op.arguments))
