"""Moves the ops of each region into a function, on which later passes work as on any other."""

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue

from fulgurite.dialects.torch import flow
from fulgurite.dialects.torch.outlining import drop_grad
from fulgurite.ir import calls, functions
from fulgurite.ir.op import Op, producer
from fulgurite.ir.rewrite import Rewriter
from fulgurite.ir.types import has_grad
from fulgurite.ir.value import Value
from fulgurite.passes.flow.pruning import drop_unused_results, stack_each_row_once
from fulgurite.passes.flow.sums import sum_after_the_loop

_PATTERNS = {
    flow.cond: [drop_unused_results],
    flow.while_loop: [drop_unused_results],
    flow.scan: [drop_unused_results, sum_after_the_loop, stack_each_row_once],
}
_NAMES = {flow.cond: ("then", "otherwise"), flow.while_loop: ("condition", "body")}


def outline_regions(module: ModuleOp) -> None:
    """An op that has yet to be differentiated keeps its own."""
    waiting = functions.functions(module)
    for func in waiting:
        if not (ops := _waiting_in(func)):
            continue
        for region in (region for op in ops for region in op.regions):
            drop_grad(region)
        Rewriter(module, _PATTERNS).settle(func.body.block)
        for op in _waiting_in(func):
            for region, name in zip(op.regions, _NAMES.get(op.operator, ["step"]), strict=True):
                waiting.append(_outline(module, op, region, name))


def _waiting_in(func: FuncOp) -> list[Op]:
    return [
        op
        for op in functions.body(func)
        if op.regions and flow.is_flow(op) and not any(map(has_grad, op.operand_types))
        if not any(map(calls.is_repeated, op.regions[0].block.ops))
    ]


def _outline(module: ModuleOp, op: Op, region: Region, name: str) -> FuncOp:
    body = region.detach_block(0)
    region.add_block(block := Block(arg_types=body.arg_types))
    outside: dict[SSAValue, SSAValue] = dict(zip(body.args, block.args, strict=True))
    yielded = list((end := functions.terminator(body)).operands)
    # It returns each value once, and no argument, so that it has to copy none of those.
    made = list(dict.fromkeys(filter(producer, yielded)))
    body.erase_op(end)
    body.add_op(ReturnOp(*made))
    functions.erase_dead_ops(body)
    for arg in body.args:
        outside[arg].name_hint = arg.name_hint
        if arg.first_use is None:
            body.erase_arg(arg)
    func = functions.add_function(module, name, body)
    func.attributes |= dict.fromkeys((calls.REPEATED, calls.NO_INLINE), UnitAttr())
    given = [Value(outside[x]) for x in body.args]
    block.add_op(
        call := calls.call.create([calls.reference_to(func), given], [y.type for y in made])
    )
    call.location = op.location
    outside.update(zip(made, call.results, strict=True))
    flow.end_block(block, map(outside.__getitem__, yielded))
    return func
