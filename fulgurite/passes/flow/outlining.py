"""Moves the ops of each region into a function, on which later passes work as on any other."""

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue

from fulgurite.dialects.torch import autograd, flow
from fulgurite.ir import calls, functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op, producer
from fulgurite.ir.rewrite import Rewriter
from fulgurite.ir.types import has_grad, without_grad
from fulgurite.ir.value import Value
from fulgurite.passes.flow.pruning import drop_unused_results

_NAMES = {flow.cond: ("then", "otherwise"), flow.while_loop: ("condition", "body")}


def outline_regions(module: ModuleOp) -> None:
    """An op that has yet to be differentiated keeps its own."""
    waiting = functions.functions(module)
    for func in waiting:
        if not any(op.regions and flow.is_flow(op) for op in functions.body(func)):
            continue
        patterns = dict.fromkeys((flow.cond, flow.while_loop, flow.scan), (drop_unused_results,))
        Rewriter(module, patterns).settle(func.body.block)
        for op in filter(flow.is_flow, functions.body(func)):
            if not any(map(has_grad, op.operand_types)):
                names = _NAMES.get(op.operator, ("step",))
                pairs = zip(op.regions, names, strict=True)
                waiting += filter(None, (_outline(module, op, *pair) for pair in pairs))


def _outline(module: ModuleOp, op: Op, region: Region, name: str) -> FuncOp | None:
    old = region.block
    if any(map(calls.is_repeated, old.ops)):
        return None
    body, new = (Block(arg_types=map(without_grad, old.arg_types)) for _ in range(2))
    copies: dict[SSAValue, SSAValue] = dict(zip(old.args, body.args, strict=True))
    autograd.copy_without_gradients(functions.ops_of(old), body, copies)
    yielded = [copies[y] for y in functions.terminator(old).operands]
    # It returns each value once, and no argument, so that it has to copy none of those.
    body.add_op(ReturnOp(*(made := list(dict.fromkeys(filter(producer, yielded))))))
    func = functions.add_function(module, name, body)
    func.attributes |= dict.fromkeys((calls.REPEATED, calls.NO_INLINE), UnitAttr())
    functions.erase_dead_ops(body)
    outside: dict[SSAValue, SSAValue] = dict(zip(body.args, new.args, strict=True))
    for before, inner, outer in zip(old.args, body.args, new.args, strict=True):
        inner.name_hint = outer.name_hint = before.name_hint
        if inner.first_use is None:
            body.erase_arg(inner)
    func.update_function_type()
    with Builder(module, new) as builder:
        builder.provenance = builder.provenance._replace(location=op.location)
        given = [Value(outside[x]) for x in body.args]
        call = calls.call.emit([calls.reference_to(func), given], [y.type for y in made])
    outside.update(zip(made, call.results, strict=True))
    flow.end_block(new, map(outside.__getitem__, yielded))
    region.erase_block(old, safe_erase=False)
    region.add_block(new)
    return func
