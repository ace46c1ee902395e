from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, OpResult, SSAValue
from xdsl.passes import ModulePass

from fulgurite.analysis.aliasing import in_callee
from fulgurite.dialects.torch import autograd, boundary
from fulgurite.dialects.torch.autograd import undetached
from fulgurite.dialects.torch.library import LIBRARY_CALL
from fulgurite.dialects.torch.updates import VIEWS, update_view
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder, Provenance
from fulgurite.ir.op import Op, argument_for, producer
from fulgurite.ir.operator import Operator
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import is_static
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.partition import Partitioned
from fulgurite.passes.autodiff.steps import is_partitioned_step
from fulgurite.passes.memory.partial_writes import chain_to
from fulgurite.passes.memory.reuse import MIN_BYTES
from fulgurite.runtime import scatters

_VIEW_OF: dict[Operator, tuple[str, Operator]] = {
    scatter: (name, view) for name, (view, scatter) in VIEWS.items()
}
_WRITES = {*scatters.IN_PLACE, *(scatter.name for scatter in _VIEW_OF)}


@dataclass(frozen=True)
class UpdateSlices(ModulePass):
    """Let a write to a part of a large argument, such as `cache[:, i:j] = x`, cost only that part.

    The write becomes a `torch.update_view`, which no kernel takes, and which `bufferize` does in
    place. It moves out of a forward function that does not read its result. Run it after
    `autodiff`, and before `decompose`.
    """

    name = "update-slices"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for main in (func for func in functions.functions(op) if func.sym_name.data == "main"):
            for write in filter(boundary.is_plain_write, functions.body(main)):
                _rewrite(op, main, write)


def _computed(value: SSAValue) -> SSAValue:
    op = producer(value := in_callee(value))
    return _computed(op.operands[0]) if op and op.operator is boundary.result else value


def _rewrite(module: ModuleOp, main: FuncOp, write: Op) -> None:
    (target, new), size = write.operands, ShapeEnv(module).bytes_of
    chain = chain_to(_computed(new), _WRITES)
    if not chain or size(target.type) < MIN_BYTES or any(op.values[0].grad for op in chain):
        return
    start = undetached(chain[0].operands[0])
    if not isinstance(start, BlockArgument) or start.index != main.args.index(target):  # pyright: ignore
        return
    sliced = [op for op in chain if op.operator in _VIEW_OF]
    if 2 * sum(size(_innermost(op).type) for op in sliced) > size(target.type):
        return
    is_apart = start is not target and not is_partitioned_step(main)
    if is_apart and not all(op.results[0].has_one_use() for op in chain):
        return
    for op in sliced:
        _join_views(op)
    functions.erase_dead_ops(start.block)
    if is_apart and (partitioned := Partitioned.of(module)):
        _move_out_of_forward(partitioned, write)


def _innermost(scatter: Op) -> SSAValue:
    inner = producer(part := scatter.operands[1])
    return _innermost(inner) if inner and inner.operator in _VIEW_OF else part


def _inner_scatter(outer: Op) -> Op | None:
    """The op that gives what `outer` writes, if it only changes a part of what is there."""
    inner = producer(outer.operands[1])
    view = producer(inner.operands[0]) if inner and inner.operator in _VIEW_OF else None
    if view is None or view.operator is not _VIEW_OF[outer.operator][1]:
        return None
    is_same = undetached(view.operands[0]) is undetached(outer.operands[0])
    return inner if is_same and view.arguments[1:] == outer.arguments[2:] else None


def _join_views(outer: Op) -> None:
    nest = [outer]
    while inner := _inner_scatter(nest[-1]):
        nest.append(inner)
    views = [(_VIEW_OF[op.operator][0], *op.arguments[2:]) for op in nest]
    # It stands before every reader of the inner results, which become views of its own.
    with Builder.before(nest[-1]):
        base = Value(outer.operands[0])
        base = base if len(nest) == 1 else autograd.detach(Value(undetached(base.ssa)))
        op = update_view.emit([base, Value(nest[-1].operands[1]).to(base.dtype), views])
        op.attributes[LIBRARY_CALL] = UnitAttr()
        parts = [op.values[0]]
        for (name, *place), inner in zip(views, nest[1:], strict=False):
            parts += VIEWS[name][0].emit([parts[-1], *place], inner.result_types).values
    for old, part in zip(nest, parts, strict=True):
        functions.replace_op(old, [part.ssa])


def _move_out_of_forward(partitioned: Partitioned, write: Op) -> None:
    """Forward then returns the parts. Only @main may write to an argument."""
    (target, whole), call, forward = write.operands, partitioned.call, partitioned.forward
    chain = chain_to(_computed(whole), _WRITES)
    leaving = (whole, in_callee(whole), *(op.results[0] for op in chain))
    if not isinstance(whole, OpResult) or not all(y.has_one_use() for y in leaving):
        return
    given = (x for op in chain for x in op.operands[1:] if not is_static(x.type))
    parts, count = list(dict.fromkeys(given)), len(call.results)
    functions.set_returned(forward, [*functions.returned(forward), *parts])
    call.set_results(count, forward.function_type.outputs.data)
    outside = dict(zip(parts, call.values[count:], strict=True))
    assert write.parent is not None
    with Builder.before(next(filter(boundary.is_epilogue, write.parent.ops))) as builder:
        x = autograd.detach(Value(target))
        for op in chain:
            builder.provenance = Provenance.in_backward(op)
            arguments: Sequence[Any] = op.substitute(lambda y: outside.get(y) or argument_for(y))
            moved = op.operator.emit([x, *arguments[1:]], op.result_types)
            moved.attributes.update(op.attributes.items() & {(LIBRARY_CALL, UnitAttr())})
            (x,) = moved.values
        write.operands[1] = boundary.result(x).ssa
    partitioned.save([partitioned.saved_for(backward) for backward in partitioned.nodes])
    functions.erase_dead_ops(forward.body.block)
