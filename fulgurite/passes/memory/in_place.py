"""Which ops may write straight into what their result replaces: an argument of @main, or a sum."""

import itertools
from collections import Counter
from typing import NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, OpResult, SSAValue

from fulgurite.analysis.aliasing import memory_of, memory_read_by
from fulgurite.analysis.failures import can_raise
from fulgurite.dialects import fusion, mem
from fulgurite.dialects.torch import boundary, scalars
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.autograd import undetached
from fulgurite.ir import functions, layouts
from fulgurite.ir.op import Op, module_of, producer
from fulgurite.ir.operator import Operator
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value
from fulgurite.passes.memory.reuse import MIN_BYTES

# With the number of operands that each has if it scales nothing.
_ADDING: dict[Operator, int] = {aten("add.Tensor"): 2, aten("addmm"): 3}
_STARTING = aten("mm"), aten("mm.dtype")


def _handed_out(main: FuncOp) -> Counter[SSAValue]:
    """How often each memory leaves as a `torch.result`, or is returned without one."""
    leaving = [op.operands[0] for op in functions.body(main) if op.operator is boundary.result]
    return Counter(map(functions.storage_root, (*leaving, *functions.returned(main))))


class Updates(NamedTuple):
    # The results that their kernels write straight into the argument.
    direct: set[SSAValue]
    # Any other large ones, by their ops, if the function has more to compute.
    stored: dict[Op, list[SSAValue]]


def kernel_updates(main: FuncOp) -> Updates:
    """Nothing may read the old contents afterwards, or fail: eager would have to run on them."""
    returned = filter(producer, functions.returned(main))
    read_later = {memory_of(y) for y in returned if not boundary.is_epilogue(y.owner)}  # pyright: ignore
    found, is_last, shape_env = Updates(set(), {}), True, ShapeEnv(module_of(main))
    handed_out, strides = _handed_out(main), functions.argument_strides(main)
    for op in reversed(boundary.computation(main) if _writes(main) else ()):
        if can_raise(op):
            break
        if op.operator.is_view:
            continue
        read = memory_read_by(op)
        for y, index in itertools.zip_longest(op.results, fusion.overwrites(op)):
            target = None if mem.IN_PLACE in op.attributes else boundary.destination_of(y)
            if target is None or target in read_later:
                continue
            assert isinstance(target, BlockArgument)
            overwrites = index is not None and undetached(op.operands[index]) is target
            is_alone = handed_out[y] == read.count(target) == 1
            if overwrites and is_alone and _has_layout(y, strides[target.index]):
                found.direct.add(y)
            elif not is_last and shape_env.bytes_of(y.type) >= MIN_BYTES:
                found.stored.setdefault(op, []).append(y)
        read_later.update(read)
        is_last &= op.operator in (boundary.result, scalars.constant)
    return found


def _writes(main: FuncOp) -> bool:
    return any(map(boundary.is_plain_write, main.body.block.ops))


def _has_layout(result: OpResult, wanted: layouts.Strides | None) -> bool:
    strides = layouts.result_strides(result.op)[result.index]
    return None not in (strides, wanted) and layouts.same_layout(
        Value(result).shape, strides or (), wanted or ()
    )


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
