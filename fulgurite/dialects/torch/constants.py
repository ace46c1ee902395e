"""Tensors that are made once, and not at each call."""

import base64
import re

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fulgurite import torch_internals as internals
from fulgurite.dialects.torch import control, scalars
from fulgurite.ir import foreign, sizes
from fulgurite.ir.errors import require
from fulgurite.ir.op import Op, Parameter, producer
from fulgurite.ir.op_verifier import require_types, verifier
from fulgurite.ir.operator import Operator, operator
from fulgurite.ir.sizes import Shape
from fulgurite.ir.types import TensorType, tensor_type, without_grad
from fulgurite.ir.value import Value

_BASE64 = re.compile(r"[A-Za-z0-9+/]*={0,2}")
# A constant of more elements is not written out as numbers.
_MOST_PRINTED = 16
_PRINTED = (torch.float64, torch.float32, torch.int64, torch.int32, torch.bool)


def encode(x: torch.Tensor) -> str:
    flat = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x.detach()).view(-1)
    return base64.b64encode(flat.view(torch.uint8).numpy().data).decode()


def _decode(data: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    x = torch.empty(shape, dtype=dtype, device="cpu")
    if data:
        raw = torch.frombuffer(bytearray(base64.b64decode(data)), dtype=torch.uint8)
        x.view(-1).view(torch.uint8).copy_(raw)
    return x.to(device)


@operator("torch.tensor", _decode)
def tensor(data: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> TensorType:
    """A constant. `data` has its elements in row-major order, little-endian, in base64."""
    require(not any(map(sizes.is_symbolic, shape)), "needs a shape without symbols")
    is_encoded = isinstance(data, str) and len(data) % 4 == 0 and _BASE64.fullmatch(data)
    require(is_encoded, "needs its data as a string in base64")
    given, wanted = len(data) // 4 * 3 - data[-2:].count("="), sizes.product(shape) * dtype.itemsize
    require(given == wanted, f"needs {wanted} bytes of data, got {given}")
    return tensor_type(shape, dtype, device)


def written_out(x: torch.Tensor) -> Value:
    """Emit a copy of a real tensor."""
    with internals.on_real_tensors():
        is_short = x.numel() <= _MOST_PRINTED and x.dtype in _PRINTED
        data = x.reshape(-1).tolist() if is_short else encode(x)
    return (scalars.literal if is_short else tensor)(data, tuple(x.shape), x.dtype, x.device)


# What its region computes from `weights`, without grad. It runs again only when one has changed.
derive = Operator("torch.derive", (Parameter("weights"),), None, variadic=True, regions=1)


@verifier(derive)
def _(op: Op, module: ModuleOp) -> None:
    block = op.regions[0].block
    end = block.last_op
    ends_well = isinstance(end, Op) and end.operator is control.yield_
    require(ends_well, "the region of torch.derive must end in torch.yield")
    are_tensors = all(isinstance(x.type, TensorType) for x in (*op.operands, *op.results))
    require(op.operands and are_tensors, "torch.derive takes and gives tensors")
    taken = list(map(without_grad, op.operand_types))
    require_types("the region of torch.derive takes", block.arg_types, taken)
    require_types("the region of torch.derive yields", end.operand_types, op.result_types)  # pyright: ignore
    is_pure = all(map(foreign.is_pure, block.ops))
    require(is_pure, "torch.derive cannot hold a random op, or one with an effect")


# Their arguments are all that they need, so they are made when the module is loaded.
WRITTEN_OUT = (scalars.literal, tensor)


def is_constant(value: SSAValue | None) -> bool:
    """Whether many calls read this same tensor, so that nothing may write to it or give it away."""
    return (op := producer(value)) is not None and op.operator in (*WRITTEN_OUT, derive)
