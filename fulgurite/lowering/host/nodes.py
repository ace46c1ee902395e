"""Describes a `torch.attach` op to the runtime."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fulgurite.dialects.torch import autograd
from fulgurite.dialects.torch.saving import is_snapshot
from fulgurite.ir import functions, sizes
from fulgurite.ir.op import Op, producer
from fulgurite.runtime.functions import Function
from fulgurite.runtime.nodes import Attach, TensorSpec
from fulgurite.runtime.staged_backward import StagedBackward


def link_attach(op: Op, backward: Function | StagedBackward, module: ModuleOp) -> Attach:
    _, outputs, inputs, saved, tape, offset = op.arguments
    first_input = sum(output is not None for output in outputs)
    first_saved = first_input + len(inputs)
    tensors = [x for x in saved if x.is_tensor]
    return Attach(
        backward=backward,
        results=[TensorSpec(y.dtype, y.device, sizes.evaluator(y.shape)) for y in op.values],
        input_count=len(inputs),
        tape_offset=None if tape is None else offset,
        without_data=[index for index, output in enumerate(outputs) if output is None],
        first_input=first_input,
        first_saved=first_saved,
        tensors=[index for index, x in enumerate(saved, first_saved) if x.is_tensor],
        scalars=[index for index, x in enumerate(saved) if not x.is_tensor],
        snapshots=[
            index for index, x in enumerate(tensors) if is_snapshot(_in_forward(x.ssa, module))
        ],
        rank_zero=[index for index, x in enumerate(tensors) if not x.shape],
        saved_dtypes=[x.dtype for x in tensors],
        saved_devices=[x.device for x in tensors],
        saved_shapes=sizes.evaluator([x.shape for x in tensors]),
    )


def _in_forward(value: SSAValue, module: ModuleOp) -> SSAValue:
    if (call := producer(value)) is None or call.operator is not autograd.call:
        return value
    return functions.returned(autograd.callee(call, module))[call.results.index(value)]  # pyright: ignore
