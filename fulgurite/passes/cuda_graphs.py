from collections.abc import Sequence
from dataclasses import dataclass

import torch
from xdsl.context import Context
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, StringAttr, i64
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute
from xdsl.passes import ModulePass

from fulgurite.dialects import fusion, mem, prim
from fulgurite.dialects.torch import autograd, boundary, constants, outlining
from fulgurite.dialects.torch.aten import Aten
from fulgurite.dialects.torch.library import Fact, facts_of, is_custom
from fulgurite.dialects.torch.updates import update_view
from fulgurite.ir import functions, sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.foreign import ForeignOp
from fulgurite.ir.literals import FunctionRef
from fulgurite.ir.op import Effect, Op
from fulgurite.ir.types import ScalarType, TapeType, TensorType, has_grad, is_static
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.partition import copy_forward
from fulgurite.passes.autodiff.steps import merge_step
from fulgurite.runtime.cuda_graphs.warm_up import synchronizes

# On a function that runs as CUDA graphs: how many of them it may keep.
RECORDINGS = "torch.recordings"
# On a function that cannot: the reason.
NOT_RECORDED = "torch.not_recorded"


@dataclass(frozen=True)
class CudaGraphs(ModulePass):
    """Record forward and each backward function as CUDA graphs, and replay those.

    A function keeps at most `recordings` of them, each with memory of its own. Run it last.
    """

    name = "cuda-graphs"

    recordings: int = 8

    def __post_init__(self) -> None:
        if self.recordings < 1:
            raise ValueError(f"cuda-graphs needs at least 1 recording, got {self.recordings}")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        main = functions.lookup(op, "main")
        merge_step(op)
        outlining.inline(op)
        if not _callees(op, main) and (reason := _outline(op, main)):
            main.attributes[NOT_RECORDED] = StringAttr(reason)
            return
        main.attributes.pop(NOT_RECORDED, None)
        for func in _callees(op, main):
            func.attributes.pop(NOT_RECORDED, None)
            func.attributes.pop(RECORDINGS, None)
            if reason := why_unsupported(func):
                func.attributes[NOT_RECORDED] = StringAttr(reason)
            else:
                func.attributes[RECORDINGS] = IntegerAttr(self.recordings, i64)


def _callees(module: ModuleOp, main: FuncOp) -> list[FuncOp]:
    ops = (op for op in functions.body(main) if op.operator in (autograd.call, autograd.attach))
    return [autograd.callee(op, module) for op in ops]


def _outline(module: ModuleOp, main: FuncOp) -> str | None:
    """Move what @main computes into @forward, apart from its writes and views. Or say why not."""
    ops = boundary.computation(main)
    if any(has_grad(type) for op in ops for type in op.result_types):
        return "autograd has to see its ops: run autodiff before cuda-graphs"
    outside = _updates(ops) if autograd.MERGED in main.attributes else set[Op]()
    ops = [op for op in ops if op not in outside]
    if outside and not any(map(_launches, ops)):
        return "all that it launches depends on a float that changes"
    if reason := why_unsupported(main, ops):
        return reason
    moved = set(ops) - (_on_both_sides(ops, outside) if outside else set())
    used_later = [
        result
        for op in ops
        for result in op.results
        if op in moved
        and not is_static(result.type)
        and not moved.issuperset(functions.users(result))
    ]
    block = copy_forward(main, ops, used_later)[0]
    arguments, stated = list(main.args), functions.argument_attributes(main)
    if outside:  # A replay would copy in the optimizer's state, and compare its numbers.
        functions.erase_dead_ops(block)
        for x in reversed(block.args):
            if x.first_use is None:
                del arguments[x.index], stated[x.index]
                block.erase_arg(x)
    forward = functions.add_function(module, "forward", block)
    functions.set_argument_attributes(forward, stated)
    with Builder(module, functions.body(main)[0]):
        given = [FunctionRef(forward.sym_name.data), list(map(Value, arguments))]
        call = autograd.call.emit(given, [value.type for value in used_later])
    for old, new in zip(used_later, call.results, strict=True):
        old.replace_all_uses_with(new)
    for op in reversed(ops):
        if all(result.first_use is None for result in op.results):
            main.body.block.erase_op(op)
    return None


def _updates(ops: Sequence[Op]) -> set[Op]:
    """The ops of a step that depend on a hyperparameter, which a recording would fix."""
    found, has_effect = set[Op](), False
    for op in ops:
        is_tainted = any(x.owner in found for x in op.operands)
        is_ordered = op.effect is not Effect.NONE
        types = (*op.operand_types, *op.result_types)
        if is_tainted or any(map(_is_changing_float, types)) or (is_ordered and has_effect):
            found.add(op)
            has_effect |= is_ordered
    return found


def _on_both_sides(ops: Sequence[Op], updates: set[Op]) -> set[Op]:
    """@main keeps its numbers, and the views by which an update sees what it overwrites."""
    found = set[Op]()
    for op in reversed(ops):
        users = (user for result in op.results for user in functions.users(result))
        is_needed = op.operator.is_view and any(x in updates or x in found for x in users)
        is_number = op.effect is Effect.NONE and not any(y.is_tensor for y in op.values)
        if is_needed or is_number:
            found.add(op)
    return found


def _is_changing_float(type: Attribute) -> bool:
    return isinstance(type, ScalarType) and type.dtype.is_floating_point and not is_static(type)


def devices_of(ops: Sequence[Op]) -> list[torch.device]:
    """The devices of the tensors that they compute with."""
    types = (type for op in ops for type in (*op.operand_types, *op.result_types))
    return list(dict.fromkeys(type.device for type in types if isinstance(type, TensorType)))


def why_unsupported(func: FuncOp, part: Sequence[Op] | None = None) -> str | None:
    """Why a replay of a function's launches would fail, or would not do what the function does."""
    ops = boundary.computation(func) if part is None else part
    devices = devices_of(ops)
    if other := next((device for device in devices if device.type != "cuda"), None):
        return f"it works with tensors on {other}"
    if len(devices) > 1:
        return f"it works on several devices: {' and '.join(map(str, devices))}"
    if any(sizes.depends_on_data(sizes.symbol(name)) for name in functions.symbols_of(func)):
        return "a size or number in it depends on the data in a tensor"
    if reason := next(filter(None, map(_why_not_recorded, ops)), None):
        return reason
    return None if any(map(_launches, ops)) else "it launches no kernel"


def _launches(op: Op) -> bool:
    is_free = (
        op.operator.is_view
        or op.operator in mem.BUFFERS
        or op.operator in (boundary.result, *constants.WRITTEN_OUT)
    )
    return not is_free and any(value.is_tensor for value in op.values)


def _why_not_recorded(op: Op) -> str | None:
    name = op.name.removeprefix("torch.")
    if any(isinstance(type, TapeType) for type in op.result_types):
        return f"{name} needs the state of a generator on the host"
    if not isinstance(op.operator, Aten):
        is_known = fusion.is_fused(op) or op.operator in (boundary.evaluate, mem.copy, update_view)
        is_plain = is_known or prim.kind_of(op) or not (_launches(op) or isinstance(op, ForeignOp))
        return None if is_plain else f"{name} may do work on the host"
    if is_custom(op):
        return f"{name} is a custom op, which may do work on the host"
    if Fact.HOST_SEED in facts_of(op.operator) and op.argument("dropout_p") != 0:
        return f"{name} keeps the seed of its dropout on the host"
    masks = (torch.bool, torch.uint8)
    if "indices" in op.operator.positions and isinstance(op.argument("indices"), tuple):
        uses_mask = any(x is not None and x.dtype in masks for x in op.argument("indices"))
        return f"{name} waits for the device, to count a mask" if uses_mask else None
    return f"{name} waits for the device" if synchronizes(op.operator.overload) else None
