"""What becomes of memory at the calls of a repeated function."""

from collections.abc import Iterator, Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fulgurite.analysis.aliasing import memory_of
from fulgurite.analysis.liveness import last_uses
from fulgurite.dialects.torch import constants, flow
from fulgurite.dialects.torch.outlining import is_known_everywhere, relocator
from fulgurite.ir import calls, functions
from fulgurite.ir.op import Op, producer


def given_up(
    caller: FuncOp, saved: Mapping[SSAValue, SSAValue]
) -> Iterator[tuple[FuncOp, dict[SSAValue, SSAValue]]]:
    """Each repeated callee, with the memory that it is the last to read, by its arguments.

    `saved` has the memory of the caller's own arguments. One call in the middle stands for all.
    """

    def memory(x: SSAValue) -> SSAValue:
        return saved.get(own := memory_of(x), own)

    def is_ours(x: SSAValue) -> bool:
        return producer(memory(x)) is not None and not constants.is_constant(memory(x))

    if not (found := calls.by_callee(filter(calls.is_repeated, calls.calls_in(caller.body.block)))):
        return
    last_use = last_uses(caller.body.block.ops, memory)
    for func, own in found.items():
        middle = own[len(own) // 2]
        dying: dict[SSAValue, SSAValue] = {
            arg: memory(x)
            for arg, x in zip(func.args, middle.operands, strict=True)
            if last_use[memory(x)] is middle and all(is_ours(op.operands[arg.index]) for op in own)
        }
        yield func, dying


def hoist_views(module: ModuleOp) -> None:
    """Let each repeated function return whole tensors of its own, once each, and no argument.

    Its callers then make the views, and so know of all memory that is shared.
    """
    for func, own in (calls.repeated_calls(module) | flow.calls_in_regions(module)).items():
        returned = functions.returned(func)
        roots = list(dict.fromkeys(x for x in map(_viewed, returned) if producer(x)))
        if roots == list(returned):
            continue
        old = [op.results for op in own]
        views = _views_for(returned)
        functions.set_returned(func, roots)
        relocate = relocator(func)
        for op, results in zip(own, old, strict=True):
            calls.redirect(op, func, op.operands, 0)
            outside = dict(zip((*func.args, *roots), (*op.operands, *op.results), strict=True))
            copies = [view.clone(outside) for view in views]
            relocate(copies, op)
            assert op.parent is not None
            op.parent.insert_ops_after(copies, op)
            for result, x in zip(results, returned, strict=True):
                result.replace_all_uses_with(outside[x])
        functions.erase_dead_ops(func.body.block)


def _view_of(x: SSAValue) -> Op | None:
    op = producer(x)
    is_view = op and op.operator.is_view and all(map(is_known_everywhere, op.operands[1:]))
    return op if is_view else None


def _viewed(x: SSAValue) -> SSAValue:
    return _viewed(op.operands[0]) if (op := _view_of(x)) else x


def _views_for(values: Sequence[SSAValue]) -> list[Op]:
    """The views and constants from which the values follow, each after its operands."""
    found: dict[Op, None] = {}
    for x in values:
        if op := _view_of(x):
            found |= dict.fromkeys(_views_for([op.operands[0]]))
            found |= dict.fromkeys((*filter(None, map(producer, op.operands[1:])), op))
    return list(found)
