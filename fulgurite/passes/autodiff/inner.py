"""Replaces each `torch.grad` by the ops that compute it, which can be differentiated in turn."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, OpResult, SSAValue

from fulgurite.capture.formulas import Formulas
from fulgurite.dialects.torch import autograd, boundary, outlining
from fulgurite.dialects.torch.aten import Aten, zeros
from fulgurite.dialects.torch.grad import grad, requires_grad
from fulgurite.ir import functions
from fulgurite.ir.bodies import infer_grad
from fulgurite.ir.builder import Builder, Provenance
from fulgurite.ir.op import Op
from fulgurite.ir.types import has_grad
from fulgurite.ir.value import Value
from fulgurite.passes.attention.plain import write_out_attention
from fulgurite.passes.autodiff.rules import Rules, accumulated
from fulgurite.passes.cse import merge_equal_ops
from fulgurite.passes.expansion import expand_for_gradients


def has_inner_gradients(module: ModuleOp, besides: Collection[Op] = ()) -> bool:
    return any(op.operator is grad and op not in besides for op in functions.bodies(module))


def expand_inner_gradients(module: ModuleOp, keep: Collection[Op] = ()) -> None:
    if not has_inner_gradients(module):
        return
    if expands := has_inner_gradients(module, keep):
        outlining.inline(module)
    formulas = functools.cache(lambda create_graph: Formulas(create_graph=create_graph))
    for op in [op for op in functions.bodies(module) if op.operator is grad and op not in keep]:
        expand_for_gradients(module)  # An earlier gradient may have brought new ops.
        found = pull_back(module, op, *op.arguments, formulas=formulas(op.argument("create_graph")))
        with Builder(module, op):
            functions.replace_op(op, [x.ssa for x in map(as_stated, found, op.values)])
    for op in functions.bodies(module):
        is_mark = op.operator is requires_grad and has_grad(op.operands[0].type)
        if is_mark and not boundary.sites_of(op.results[0]):
            functions.replace_op(op, op.operands)
    for func in functions.functions(module):
        functions.erase_dead_ops(func.body.block)
        if expands and len(keep) < 2:  # Two that are kept must not come to share a history.
            merge_equal_ops(func.body.block, reached_outputs(func.body.block))


def reached_outputs(block: Block, *, by_gradients: bool = False) -> dict[Op, int]:
    """Two gradients of one output repeat ops, whose backward would then run twice.

    This gives, as bits, the outputs that each of ATen's ops with `grad` leads to. Between equal ops
    that lead to the same ones no caller can tell, unless it sees their own results.
    With `by_gradients`, a way through `detach` or a comparison is none.
    """
    reach, found = defaultdict[SSAValue, int](int), dict[Op, int]()
    bits, seen = (1 << position for position in itertools.count()), set[SSAValue]()
    for op in reversed(list(block.ops)):
        is_end = op is block.last_op or boundary.is_epilogue(op)
        is_aten = isinstance(op, Op) and isinstance(op.operator, Aten)
        ways = (y for y in op.results if has_grad(y.type) or not (by_gradients and is_aten))
        own = functools.reduce(operator.or_, (reach[y] for y in ways), 0)
        starts = is_end or (by_gradients and isinstance(op, grad.op_class))
        for x in op.operands:
            reach[x] |= next(bits) if starts else own
        if is_end:
            seen.update(map(functions.storage_root, op.operands))
        elif is_aten and isinstance(op, Op) and op.results:
            is_seen = functions.storage_root(op.results[0]) in seen
            if any(map(has_grad, op.result_types)) and not is_seen:
                found[op] = own
    return found


def as_stated(found: Value | None, stated: Value) -> Value:
    """Our rules may find a constant where PyTorch's formula has a history, or the reverse."""
    x = found or zeros(stated.type)
    return autograd.detach(x) if not stated.grad else x if x.grad else requires_grad(x)


def pull_back(
    module: ModuleOp,
    place: Operation,
    outputs: Sequence[Value],
    inputs: Sequence[Value],
    cotangents: Sequence[Value],
    create_graph: bool,
    *,
    formulas: Formulas | None = None,
) -> list[Value | None]:
    """Emit the gradient by each input before `place`. None stands for zeros."""
    if create_graph:
        new: dict[Value, Value] = {}
        for op in ops_between(inputs, outputs, place):
            new |= _twice_differentiable(op)
        outputs, inputs, cotangents = (
            [new.get(x, x) for x in values] for values in (outputs, inputs, cotangents)
        )
    ops = ops_between(inputs, outputs, place)
    wanted = {x.ssa for x in inputs} | {y for op in ops for y in op.results if has_grad(y.type)}

    @functools.cache
    def read(x: SSAValue) -> SSAValue:
        return x if create_graph else autograd.detach(Value(x)).ssa

    rules = Rules(formulas or Formulas(create_graph=create_graph), read, wanted.__contains__)
    totals: dict[SSAValue, Value] = {}
    with Builder(module, place) as builder:
        for y, cotangent in zip(outputs, cotangents, strict=True):
            totals[y.ssa] = accumulated(totals.get(y.ssa), Value(read(cotangent.ssa)))
        for op in reversed(ops):
            if not any(given := [totals.get(y) for y in op.results]):
                continue
            builder.provenance, before = Provenance.in_backward(op), place.prev_op
            partials = rules.partials(op, given)
            if create_graph:
                _infer_grads(before, place)
            for operand, partial in partials:
                totals[operand] = accumulated(totals.get(operand), _retyped(partial))
    return [totals.get(x.ssa) for x in inputs]


def ops_between(
    inputs: Collection[Value], outputs: Collection[Value], place: Operation
) -> list[Op]:
    """The ops through which a gradient goes from an output to an input, in their order."""
    assert place.parent is not None
    varying, following = {x.ssa for x in inputs}, list[Op]()
    for op in functions.ops_of(place.parent):
        if op is place:
            break
        if not varying.isdisjoint(op.operands) and any(map(has_grad, op.result_types)):
            varying.update(y for y in op.results if has_grad(y.type))
            following.append(op)
    needed, ops = {y.ssa for y in outputs}, list[Op]()
    for op in reversed(following):
        if not needed.isdisjoint(op.results):
            needed.update(op.operands)
            ops.append(op)
    return ops[::-1]


def _twice_differentiable(op: Op) -> dict[Value, Value]:
    """Make it so, and give what has replaced any of its results."""
    old, new = op.values[0], write_out_attention(op)
    return {} if new is None else {old: new}


def _infer_grads(before: Operation | None, place: Operation) -> None:
    """Rules and formulas state the types of their ops as if nothing had `grad`."""
    assert place.parent is not None
    op = place.parent.first_op if before is None else before.next_op
    while isinstance(op, Op) and op is not place:
        if op.operator not in (autograd.attach, requires_grad):
            infer_grad(op)
        op = op.next_op


def _retyped(x: Value) -> Value:
    """A result that gets another type is replaced by a new one."""
    return Value(x.ssa.op.results[x.ssa.index]) if isinstance(x.ssa, OpResult) else x
