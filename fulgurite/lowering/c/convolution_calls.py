"""Which convolutions `convolution.c` takes."""

import torch

from fulgurite import torch_internals as internals
from fulgurite.dialects.prim.base import HALVES
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import layouts
from fulgurite.ir.op import Op
from fulgurite.runtime.c import convolutions
from fulgurite.runtime.c.compiler import Compiler

_FORWARD, _BACKWARD = aten("convolution"), aten("convolution_backward")


def is_supported(op: Op) -> bool:
    """Of those that `lower` has put in channels-last order."""
    return may_be_supported(op) and any(layouts.result_strides(op))


def may_be_supported(op: Op) -> bool:
    if op.operator not in (_FORWARD, _BACKWARD):
        return False
    dtype = op.argument("weight").dtype
    return dtype == torch.float32 or (dtype in HALVES and not internals.onednn_multiplies(dtype))


def build(op: Op, compiler: Compiler, in_aten: convolutions.Call) -> convolutions.Call:
    gives_last = None
    if op.operator is _BACKWARD:
        gives_last = (stated := layouts.result_strides(op)[1]) is not None and stated[1] == 1
    return convolutions.build(compiler, in_aten, op.argument("weight").dtype, gives_last)
