"""What a program asks of autograd itself: `torch.autograd.grad` and `requires_grad_()`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from fulgurite.ir.errors import require
from fulgurite.ir.op import Op, Parameter
from fulgurite.ir.op_verifier import require_types, verifier
from fulgurite.ir.operator import Operator, gradient, operator
from fulgurite.ir.transforms import batched_alike, linear
from fulgurite.ir.types import TensorType, can_have_grad, has_grad, without_grad
from fulgurite.ir.value import Value, is_tensor
from fulgurite.runtime import links


@operator("torch.requires_grad", links.requiring_grad, is_view=True, has_identity=True)
def requires_grad(x: Value) -> TensorType:
    """`x` with `grad`, as a value that no rewrite looks through. It is a leaf if `x` has none."""
    require(is_tensor(x) and can_have_grad(x.dtype), f"needs a tensor of floats, got {x}")
    return x.type.replace(grad=True)


@gradient(requires_grad)
def _(grad: Value, out: Value, x: Value) -> Value:
    return grad


linear(requires_grad)
batched_alike(requires_grad)


@verifier(requires_grad)
def _(op: Op, module: ModuleOp) -> None:
    """It alone gives `grad` without reading any."""


def _grad(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    create_graph: bool,
) -> Tensor | Sequence[Tensor]:
    found: Sequence[Tensor] = torch.autograd.grad(
        outputs, inputs, cotangents, True, create_graph, materialize_grads=True
    )
    return found[0] if len(found) == 1 else found


# The gradient of `outputs` by each of `inputs`, given a cotangent for each output. With
# `create_graph` it may have `grad` itself. `autodiff` replaces it by the ops that compute it.
grad = Operator(
    "torch.grad",
    (*map(Parameter, ("outputs", "inputs", "cotangents")), Parameter("create_graph", False)),
    None,
    _grad,
)


@verifier(grad)
def _(op: Op, module: ModuleOp) -> None:
    *lists, create_graph = op.arguments
    are_tensors = all(isinstance(xs, tuple) and xs and all(map(is_tensor, xs)) for xs in lists)
    require(are_tensors, "torch.grad needs lists of tensors: outputs, inputs and cotangents")
    outputs, inputs, cotangents = ([x.type for x in xs] for xs in lists)
    require(all(map(has_grad, outputs + inputs)), "torch.grad needs outputs and inputs with grad")
    for verb, types, primals in (
        ("takes", cotangents, outputs),
        ("gives", op.result_types, inputs),
    ):
        require_types(f"torch.grad {verb}", *([*map(without_grad, xs)] for xs in (types, primals)))
    has_history = any(map(has_grad, op.result_types))
    require(create_graph or not has_history, "torch.grad gives grad only with create_graph")
