"""Turns @main, at any level, into one block of ops on plain values."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, SSAValue
from xdsl.rewriter import Rewriter

from fulgurite.dialects import fusion
from fulgurite.dialects.torch import autograd, boundary, constants, flow, outlining, saving, updates
from fulgurite.dialects.torch.aten import aten, map_arguments, zeros
from fulgurite.ir import calls, foreign, functions, layouts
from fulgurite.ir.builder import Builder
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.op import Op
from fulgurite.ir.rewrite import replace
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value, tensor_type_of
from fulgurite.lowering.stablehlo import symbols
from fulgurite.lowering.stablehlo.refusals import refuse
from fulgurite.passes.autodiff.inner import expand_inner_gradients
from fulgurite.passes.expansion import expand, expand_associative_scans
from fulgurite.passes.memory.bufferize import unbufferize

# They talk to PyTorch's runtime, or keep alive a check of values, and an export has neither.
_DROPPED = (autograd.tape, boundary.evaluate, boundary.set_grad_enabled)


class Flat(NamedTuple):
    """Arguments of @main, by the positions that they had."""

    kept: list[int]
    # @main now returns their new values, last.
    written: list[int]


def flatten(module: ModuleOp, fixed: Mapping[str, Any]) -> Flat:
    """Only `torch.attach` still names a function. The symbols in `fixed` become numbers."""
    foreign.wrap_all(module)
    unbufferize(module)
    outlining.inline(module)
    expand_inner_gradients(module)
    expand_associative_scans(module)
    expand(module, lambda op: True, lambda new: True)
    main = functions.lookup(module, "main")
    for func in functions.functions(module):
        _splice_nested(func.body.block)
    if left := [op for op in functions.bodies(module) if isinstance(op, foreign.ForeignOp)]:
        raise refuse([(op, "it is of another dialect, and has no expansion") for op in left])
    kept = symbols.drop_scalar_arguments(main, fixed)
    for func in functions.functions(module):
        retype(func, lambda leaf: symbols.substitute(leaf, fixed))
        move_to(func, torch.device("cpu"))
    return Flat(kept, [kept[index] for index in _replace_boundary(main)])


def _splice_nested(block: Block) -> None:
    waiting = functions.ops_of(block)
    while waiting:
        op = waiting.pop()
        op.attributes.pop(layouts.STRIDES, None)
        op.attributes.pop(layouts.RESULT_STRIDES, None)
        if fusion.is_fused(op):
            waiting += outlining.splice(op, fusion.own_body(op), None)
        elif op.operator is constants.derive:
            waiting += outlining.splice(op, op.regions[0].block, None)
        elif op.operator is updates.update_view:
            with Builder.before(op):
                replace(op, updates.as_scatters(*op.arguments))
        elif op.operator in (autograd.call, calls.call):
            waiting += outlining.splice(op, calls.callee(op).body.block, None)
        elif flow.is_flow(op):
            for region in op.regions:
                waiting += functions.ops_of(outlining.drop_grad(region))
        elif op.operator is boundary.evaluate and flow.is_inside(op):
            functions.replace_op(op, ())


def retype(func: FuncOp, convert: Callable[[Any], Any]) -> None:
    """Convert each size and device in the types of a function, and each constant argument."""

    def nested(literal: Any) -> Any:
        return tuple(map(nested, literal)) if type(literal) is tuple else convert(literal)

    values: list[SSAValue] = [value for block in functions.blocks(func) for value in block.args]
    for op in (op for block in functions.blocks(func) for op in functions.ops_of(block)):
        values += op.results
        if (literals := nested(op.literals)) != op.literals:
            op.properties["args"] = LiteralAttr.of(literals)
    for value in values:
        if isinstance(old := value.type, TensorType):
            new = old.replace(shape=map_arguments(convert, old.shape), device=convert(old.device))
            if new != old:
                Rewriter.replace_value_with_new_type(value, new)
    func.update_function_type()


def move_to(func: FuncOp, device: torch.device) -> None:
    retype(func, lambda leaf: device if isinstance(leaf, torch.device) else leaf)


def _replace_boundary(main: FuncOp) -> list[int]:
    block, written = main.body.block, list[int]()
    end = functions.terminator(block)
    for op in functions.body(main):
        with Builder.before(op):
            if op.operator is boundary.write_back:
                target, new, tracked, _ = op.arguments
                written.append(target.ssa.index)
                end.operands = [*end.operands, new.ssa]
                kept = autograd.with_data(target, new) if target.grad and not tracked else new
                functions.replace_op(op, [kept.ssa])
            elif op.operator is boundary.alias:
                replace(op, _view(op))
            elif op.operator is autograd.attach:
                functions.replace_op(op, _without_tape(op).results)
            elif op.operator in (autograd.history, saving.snapshot):
                functions.replace_op(op, op.operands[:1])
    for op in functions.body(main):
        if op.operator in _DROPPED:
            block.erase_op(op)
    main.update_function_type()
    return written


def _view(op: Op) -> Value:
    base, name, arguments, item, _, _ = op.arguments
    if (view := aten(name.removeprefix("aten."))) is aten("as_strided"):
        raise refuse([(op, "as_strided depends on the layout of its base, and StableHLO has none")])
    base = base if op.values[0].grad else autograd.detach(base)
    return view.emit(view.bind([base, *arguments], {})).values[item or 0]


def _without_tape(op: Op) -> Op:
    backward, outputs, inputs, saved, *_ = op.arguments
    # An output that is None only carries gradients, so nothing reads its zeros.
    pairs = zip(outputs, op.results, strict=True)
    outputs = [output or zeros(tensor_type_of(result)) for output, result in pairs]
    arguments = autograd.attach.bind([backward, outputs, inputs, saved], {})
    return autograd.attach.emit(arguments, op.result_types)
