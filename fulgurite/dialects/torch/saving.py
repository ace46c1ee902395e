"""Ops that change no value, and say how a tensor is kept."""

import torch
from xdsl.ir import SSAValue

from fulgurite.ir.errors import require
from fulgurite.ir.functions import storage_root, users
from fulgurite.ir.op import producer
from fulgurite.ir.operator import operator
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value, is_tensor
from fulgurite.runtime import ops


def _same_type(x: Value) -> TensorType:
    require(is_tensor(x) and not x.grad, f"needs a tensor without grad, got {x}")
    return x.type


@operator("torch.pin", ops.first, is_view=True)
def pin(x: Value) -> TensorType:
    """`x` in memory. No kernel and no backward computes it again, so all readers see equal bits."""
    return _same_type(x)


@operator("torch.snapshot", ops.first, is_view=True)
def snapshot(x: Value, movable: bool = False) -> TensorType:
    """Saved for backward, it keeps its value whatever the caller writes to the memory of `x`.

    If `movable`, even a weight is copied only at a write, which then gives the weight new memory.
    """
    return _same_type(x)


# Backward takes their results as they are, and never makes those again.
AS_SAVED = (pin, snapshot)


def is_snapshot(value: SSAValue) -> bool:
    return (op := producer(value)) is not None and op.operator is snapshot


def is_packed(value: SSAValue) -> bool:
    """Whether it is an argument of bytes, as a quantized weight is."""
    x = Value(root := storage_root(value))
    return (
        producer(root) is None and x.is_tensor and x.dtype.itemsize == 1 and x.dtype != torch.bool
    )


def is_offloaded(value: SSAValue) -> bool:
    """Whether it is a device's tensor that is pinned on the CPU, where it counts as no memory."""
    op = producer(root := storage_root(value))
    if op is None or op.name != "torch.aten._to_copy.default":
        return False
    leaves_device = Value(op.operands[0]).device.type != "cpu" == Value(root).device.type
    return leaves_device and any(user.name == pin.name for user in users(root))
