"""Finds the values that need a copy before they leave a function.

Passes treat tensors as values, so they may turn a copy into an alias or merge equal results.
Whatever they did, the caller's tensors must share memory only where eager's do.
"""

from collections import Counter
from typing import Any

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, BlockArgument, OpResult, SSAValue

from fulgurite.dialects import fusion
from fulgurite.dialects.torch import autograd, boundary, scalars
from fulgurite.ir import functions, layouts
from fulgurite.ir.functions import storage_root
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value


def _outlives_the_call(root: SSAValue) -> bool:
    op = producer(root)
    return op is None or op.operator in (scalars.literal, boundary.result)


def _memory_of(value: SSAValue) -> SSAValue:
    """Like `storage_root`, but also through the nodes of custom Functions."""
    root = storage_root(value)
    op = producer(root)
    if op is not None and op.operator is autograd.attach:
        output = op.argument("outputs")[op.results.index(root)]  # pyright: ignore
        return root if output is None else _memory_of(output.ssa)
    return root


def shared_results(block: Block) -> set[Op]:
    """The `torch.result` ops whose operands cannot be handed out as they are."""
    saved = {_memory_of(value) for value in functions.terminator(block).operands}
    claimed: set[SSAValue] = set()
    shared: set[Op] = set()
    for op in functions.ops_of(block):
        if op.operator is boundary.result:
            root = _memory_of(op.operands[0])
            is_held = root in saved and not op.argument("saved")
            is_part = Value(root).numel != op.values[0].numel
            if _outlives_the_call(root) or root in claimed or is_held or is_part:
                shared.add(op)
            else:
                claimed.add(root)
    return shared


def unsafe_to_save(forward: FuncOp) -> set[int]:
    """The positions at which forward returns the memory of an argument that may be overwritten."""
    exposed, returned = functions.unsaved_arguments(forward), enumerate(functions.returned(forward))
    return {index for index, value in returned if storage_root(value) in exposed}


def shared_returns(block: Block, passed_through: int = 0) -> set[int]:
    """The positions at which a block returns memory that is not its to give away.

    Its last `passed_through` arguments are gradients. Like eager's nodes, backward may hand one
    on, or return one tensor twice: the engine sees that, but not two views of one memory.
    """
    first_free = len(block.args) - passed_through
    owners: dict[SSAValue, SSAValue] = {}
    shared: set[int] = set()
    for index, value in enumerate(functions.terminator(block).operands):
        root = storage_root(value)
        is_gradient = isinstance(root, BlockArgument) and root.index >= first_free
        is_second = root in owners and not (passed_through and owners[root] is value)
        if is_second or (_outlives_the_call(root) and not is_gradient):
            shared.add(index)
        owners.setdefault(root, value)
    return shared


def updates_in_place(block: Block) -> set[SSAValue]:
    """The results of kernels that may go straight into the argument that they replace.

    Nothing may read its old contents afterwards, or fail: eager would then have to run on them.
    """
    read_later: set[SSAValue] = set()
    updates: set[SSAValue] = set()
    ops = functions.ops_of(block)
    handed_out = Counter(
        storage_root(op.operands[0]) for op in ops if op.operator is boundary.result
    )
    func = block.parent_op()
    strides = functions.argument_strides(func) if isinstance(func, FuncOp) else ()
    layout_of: dict[Any, Any] = dict(zip(block.args, strides, strict=False))
    for op in reversed(ops):
        is_kernel = fusion.is_fused(op) and not fusion.checks_values(op)
        is_free = op.operator.is_view or op.operator in (boundary.result, scalars.constant)
        if not (is_kernel or is_free or boundary.is_epilogue(op)):
            break
        roots = list(map(storage_root, op.operands))
        for result, index in zip(op.results, fusion.overwrites(op), strict=False):
            target = None if index is None else op.operands[index]
            is_last = target not in read_later and roots.count(target) == 1  # pyright: ignore
            replaces = (
                handed_out[result] == 1 and target and boundary.destination_of(result) is target
            )
            if is_last and replaces and _has_layout(result, layout_of[target]):
                updates.add(result)
        if not boundary.is_epilogue(op):
            read_later.update(roots)
    return updates


def saved_and_overwritten(block: Block) -> list[SSAValue]:
    """Before `autodiff`: the arguments that PyTorch's autograd may save ahead of their write."""
    ops = functions.ops_of(block)
    computed = [op for op in ops if not boundary.is_epilogue(op)]
    if any(op.operator is autograd.call for op in computed):
        return []
    if not any(value.grad for op in computed for value in op.values):
        return []
    return [op.operands[0] for op in ops if op.operator is boundary.write_back]


def _has_layout(result: OpResult, wanted: layouts.Strides) -> bool:
    strides = layouts.result_strides(result.op)[result.index]
    return strides is not None and layouts.same_layout(Value(result).shape, strides, wanted)
