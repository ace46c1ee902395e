"""The vector-Jacobian product, from function to function."""

from collections.abc import Collection
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from fulgurite.dialects.torch import autograd, boundary, outlining
from fulgurite.dialects.torch.aten import zeros
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import PassFailed
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.nodes import copy_block
from fulgurite.ir.op import location_of
from fulgurite.ir.types import has_grad, without_grad
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.custom_functions import why_only_once
from fulgurite.passes.autodiff.inner import expand_inner_gradients, pull_back
from fulgurite.passes.expansion import expand_for_gradients

# On the module: the position of each that `vjp` has added to @main, paired with that of its primal.
COTANGENTS, GRADIENTS = "torch.cotangents", "torch.gradients"


@dataclass(frozen=True)
class VJP(ModulePass):
    """Replace @main by its joint function, which also computes its gradients.

    That takes the arguments, and then a cotangent for each result with `grad`. It returns the
    results, and then a gradient for each argument with `grad`. With `create_graph`, the cotangents
    and gradients have `grad` too, so that `vjp` or `autodiff` can differentiate it again.
    """

    name = "vjp"

    create_graph: bool = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        outlining.inline(op)
        expand_inner_gradients(op)
        expand_for_gradients(op)
        main = functions.lookup(op, "main")
        joint = vjp(op, main, create_graph=self.create_graph)
        for name, added, primals in (
            (COTANGENTS, len(main.args), functions.returned(main)),
            (GRADIENTS, len(functions.returned(main)), main.args),
        ):
            positions = (index for index, x in enumerate(primals) if has_grad(x.type))
            op.attributes[name] = LiteralAttr.of(tuple(enumerate(positions, added)))
        functions.replace_main(op, joint)
        outlining.erase_unused_functions(op)


def vjp(
    module: ModuleOp, func: FuncOp, wrt: Collection[int] | None = None, *, create_graph: bool = True
) -> FuncOp:
    """Add the joint function of `func` to the module. It must hold no call.

    `wrt` has the positions of the arguments to give gradients for. By default, all with `grad`.
    """
    _require_differentiable(func, create_graph)
    block = copy_block(func.body.block)
    end, stated = functions.terminator(block), functions.argument_attributes(func)
    primals = [Value(x) for x in block.args if has_grad(x.type) and (wrt is None or x.index in wrt)]
    outputs = [Value(y) for y in end.operands if has_grad(y.type)]
    types = (y.type if create_graph else without_grad(y.type) for y in outputs)
    cotangents = [Value(block.insert_arg(type, len(block.args))) for type in types]
    for cotangent in cotangents:
        cotangent.ssa.name_hint = "cotangent"
    joint = functions.add_function(module, f"{func.sym_name.data}_vjp", block)
    functions.set_argument_attributes(joint, stated + [{} for _ in cotangents])
    found = pull_back(module, end, outputs, primals, cotangents, create_graph)
    with Builder(module, end):
        gradients = [(y or zeros(x.type)).ssa for x, y in zip(primals, found, strict=True)]
    functions.set_returned(joint, [*end.operands, *gradients])
    functions.erase_dead_ops(block)
    return joint


def _require_differentiable(func: FuncOp, create_graph: bool) -> None:
    for op in functions.body(func):
        if boundary.is_epilogue(op) or op.operator is autograd.call:
            reason = "it takes a function before autodiff, that neither writes nor returns a view"
        elif create_graph and op.operator is autograd.attach and op.argument("vjp") is None:
            reason = f"{why_only_once(autograd.callee(op))}, so it needs create-graph=false"
        else:
            continue
        raise PassFailed(f"vjp cannot differentiate {op.name}: {reason}", location_of(op))
