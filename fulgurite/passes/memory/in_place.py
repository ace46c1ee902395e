"""Which ops may write straight into what their result replaces: an argument of @main, or a sum."""

from collections import Counter

from xdsl.dialects.func import FuncOp
from xdsl.ir import OpResult, SSAValue

from fulgurite.analysis.aliasing import memory_of
from fulgurite.dialects import fusion
from fulgurite.dialects.torch import boundary, scalars
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import functions, layouts
from fulgurite.ir.op import Op, producer
from fulgurite.ir.operator import Operator
from fulgurite.ir.value import Value
from fulgurite.runtime import scatters

# With the number of operands that each has if it scales nothing.
_ADDING: dict[Operator, int] = {aten("add.Tensor"): 2, aten("addmm"): 3}
_STARTING = aten("mm"), aten("mm.dtype")


def _handed_out(main: FuncOp) -> Counter[SSAValue]:
    """How often each memory leaves as a `torch.result`, or is returned without one."""
    leaving = [op.operands[0] for op in functions.body(main) if op.operator is boundary.result]
    return Counter(map(functions.storage_root, (*leaving, *functions.returned(main))))


def kernel_updates(main: FuncOp) -> set[SSAValue]:
    """Nothing may read the old contents afterwards, or fail: eager would have to run on them."""
    read_later: set[SSAValue] = set()
    updates: set[SSAValue] = set()
    handed_out, strides = _handed_out(main), functions.argument_strides(main)
    for op in reversed(functions.body(main)):
        is_kernel = fusion.is_fused(op) and not fusion.checks_values(op)
        is_free = op.operator.is_view or op.operator in (boundary.result, scalars.constant)
        if not (is_kernel or is_free or boundary.is_epilogue(op)):
            break
        read = list(map(memory_of, op.operands))
        for result, index in zip(op.results, fusion.overwrites(op), strict=False):
            if index is None or (target := op.operands[index]) not in main.args:
                continue
            is_last = target not in read_later and read.count(target) == 1
            replaces = handed_out[result] == 1 and boundary.destination_of(result) is target
            if is_last and replaces and _has_layout(result, strides[main.args.index(target)]):
                updates.add(result)
        if not boundary.is_epilogue(op):
            read_later.update(read)
    return updates


def _has_layout(result: OpResult, wanted: layouts.Strides | None) -> bool:
    strides = layouts.result_strides(result.op)[result.index]
    return None not in (strides, wanted) and layouts.same_layout(
        Value(result).shape, strides or (), wanted or ()
    )


def scatter_updates(main: FuncOp) -> list[Op]:
    """The ops that change a few elements of an argument which nothing else reads."""
    if any(value.grad for op in functions.body(main) for value in op.values):
        return []
    handed_out, found = _handed_out(main), list[Op]()
    for x, strides in zip(main.args, functions.argument_strides(main), strict=True):
        match [user for user in functions.users(x) if not boundary.is_plain_write(user)]:
            case [Op() as op] if op.name in scatters.IN_PLACE and op.operands[0] is x:
                shape, result = Value(x).shape, op.results[0]
                is_dense = layouts.same_layout(shape, strides or (), layouts.dense_strides(shape))
                if is_dense and boundary.destination_of(result) is x and handed_out[result] == 1:
                    found.append(op)
    return found


def accumulations(func: FuncOp) -> list[Op]:
    """The ops that add to a sum of matmuls, which is then dead and no one else's memory."""
    found: dict[Op, None] = {}
    for op in functions.body(func):
        if len(op.operands) != _ADDING.get(op.operator) or not op.operands[0].has_one_use():
            continue
        source, given = producer(op.operands[0]), list(map(Value, op.operands))
        is_total = source is not None and (source in found or source.operator in _STARTING)
        fits = given[0].ssa.type == op.results[0].type and not op.values[0].grad
        if is_total and fits and all(x.is_tensor for x in given):
            found[op] = None
    return list(found)
