"""Describes the `torch.attach` of a custom Function to the runtime."""

from collections.abc import Callable

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fulgurite.dialects.torch import autograd
from fulgurite.ir import functions
from fulgurite.ir.op import Op
from fulgurite.lowering.host.nodes import link_stages
from fulgurite.runtime.custom_functions import CustomFunction
from fulgurite.runtime.functions import Function
from fulgurite.runtime.staged_backward import StagedBackward


def is_custom_function(op: Op, backward: FuncOp) -> bool:
    """Whether a `torch.attach` is known to be one. Any other has only a first derivative."""
    is_marked = not {functions.REFERENCE, autograd.ONCE_DIFFERENTIABLE}.isdisjoint(
        backward.attributes
    )
    return op.argument("tape") is None and (is_marked or op.argument("vjp") is not None)


def link_custom_function(
    op: Op, module: ModuleOp, write: Callable[[FuncOp], Function]
) -> CustomFunction:
    func, name = autograd.callee(op, module), op.argument("vjp")
    backward, count = link_stages(op, func, write(func)), len(op.results)
    return CustomFunction(
        backward.at_once if isinstance(backward, StagedBackward) else backward,
        name and write(functions.lookup(module, name.name)),
        op.argument("own_results"),
        autograd.ONCE_DIFFERENTIABLE in func.attributes,
        first_input=count,
        first_saved=count + len(op.argument("inputs")),
    )
