"""Which of the caller's tensors eager's backward would save.

The caller may overwrite any other argument or result, so backward must not share its memory.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

from xdsl.dialects.builtin import UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, SSAValue

from fulgurite.dialects.torch import boundary
from fulgurite.dialects.torch.saving import is_packed, is_snapshot, snapshot
from fulgurite.ir import calls, functions
from fulgurite.ir.builder import CHECKPOINT, Builder
from fulgurite.ir.functions import storage_root
from fulgurite.ir.op import Op, producer
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.partition import Partitioned

_COPIES = ("torch.aten._to_copy.default", "torch.aten.clone.default")


def mark_what_eager_saves(partitioned: Partitioned, main: FuncOp) -> None:
    forward = partitioned.forward
    ops, returned = functions.body(forward), functions.returned(forward)
    saved = {
        storage_root(value)
        for backward in partitioned.nodes
        for value in partitioned.saved_for(backward)
    }
    saved |= _entering_checkpoints(forward)
    for op in ops:
        if CHECKPOINT not in op.attributes and _is_cross_entropy(op) and op.results[0] in saved:
            saved.add(_uncopied(op.operands[0]))

    writes = (op for op in functions.body(main) if op.operator is boundary.write_back)
    overwritten = {op.operands[0] for op in writes}
    attributes = functions.argument_attributes(forward)
    for outer, arg, stated in zip(main.args, forward.args, attributes, strict=True):
        # Eager saves what a quantized weight unpacks to. We recompute that from a snapshot.
        is_saved = arg in saved or (functions.PARAMETER in stated and is_packed(arg))
        if is_saved and outer not in overwritten and isinstance(arg.type, TensorType):
            stated[functions.SAVED] = UnitAttr()
    functions.set_argument_attributes(forward, attributes)
    # What is only copied into an argument never reaches the caller.
    escaping = {
        inner
        for inner, outer in zip(returned, partitioned.call.results, strict=True)
        if any(user.name != boundary.write_back.name for user in functions.users(outer))
    }
    for op in ops:
        escapes = op.operator is boundary.result and op.results[0] in escaping
        if escapes and storage_root(op.operands[0]) in saved:
            x, strides, _, inference = op.arguments
            with Builder(partitioned.module, op):
                functions.replace_op(op, [boundary.result(x, strides, True, inference).ssa])
    mark_shared(partitioned)


def _entering_checkpoints(func: FuncOp) -> set[SSAValue]:
    ops = [op for op in functions.body(func) if CHECKPOINT in op.attributes]
    found = {x for op in ops for x in map(storage_root, op.operands) if enters_checkpoint(x, op)}
    for callee, own in calls.by_callee(calls.calls_in(func.body.block)).items():
        entering = _entering_checkpoints(callee).intersection(callee.args)
        found |= {storage_root(op.operands[arg.index]) for op in own for arg in entering}  # pyright: ignore
    return found


def callers_tensors(forward: FuncOp) -> dict[SSAValue, bool]:
    """For each tensor whose memory the caller sees, whether eager saves it for backward."""
    stated = zip(forward.args, functions.argument_attributes(forward), strict=True)
    found: dict[SSAValue, bool] = {x: functions.SAVED in attributes for x, attributes in stated}
    for op in functions.body(forward):
        if op.operator is boundary.result:
            found.setdefault(storage_root(op.operands[0]), op.argument("saved"))
    return found


def watched_tensors(
    given: Mapping[Block, Sequence[SSAValue]], is_watched: Callable[[SSAValue], bool]
) -> dict[Block, list[SSAValue]]:
    """Of what each pullback was given, the tensors at whose overwriting eager's would raise."""
    return {
        block: list(filter(is_watched, map(storage_root, live)))
        for block, values in given.items()
        if (live := [value for value in values if not is_snapshot(value)])
    }


def _saved_in_callers_memory(
    partitioned: Partitioned,
) -> Iterator[tuple[FuncOp, list[tuple[int, int]]]]:
    """For each backward, their positions among its arguments and among forward's results."""
    saved, returned = callers_tensors(partitioned.forward), functions.returned(partitioned.forward)
    for backward in partitioned.nodes:
        yield (
            backward,
            [
                (index, position)
                for index, position in enumerate(partitioned.positions_saved_for(backward))
                if saved.get(storage_root(returned[position]))
                and not is_snapshot(returned[position])
            ],
        )


def mark_shared(partitioned: Partitioned) -> None:
    """Note where backward is meant to read the caller's own tensor."""
    for backward, places in _saved_in_callers_memory(partitioned):
        attributes = functions.argument_attributes(backward)
        for index, _ in places:
            attributes[index][functions.SHARED] = UnitAttr()
        functions.set_argument_attributes(backward, attributes)


def snapshot_unshared(partitioned: Partitioned) -> None:
    """Eager saves `w * 1.0` in memory of its own. Folded to `w`, it needs a snapshot instead."""
    end = functions.terminator(partitioned.forward.body.block)
    for backward, places in _saved_in_callers_memory(partitioned):
        attributes = functions.argument_attributes(backward)
        for index, position in places:
            if functions.SHARED not in attributes[index] and not is_snapshot(
                end.operands[position]
            ):
                with Builder(partitioned.module, end):
                    end.operands[position] = snapshot(Value(end.operands[position])).ssa


def enters_checkpoint(value: SSAValue, op: Op) -> bool:
    """Whether `op` is in a checkpoint region, and the value comes from outside of it."""
    source, region = producer(value), op.attributes.get(CHECKPOINT)
    return region is not None and (source is None or source.attributes.get(CHECKPOINT) != region)


def _is_cross_entropy(op: Op) -> bool:
    """Eager saves the log-softmax, which doubles the logits. We recompute it from a snapshot."""
    return op.name == "torch.aten._log_softmax.default" and any(
        user.name == "torch.aten.nll_loss_forward.default"
        for user in functions.users(op.results[0])
    )


def _uncopied(value: SSAValue) -> SSAValue:
    root = storage_root(value)
    source = producer(root)
    return _uncopied(source.operands[0]) if source and source.name in _COPIES else root
