"""As much of StableHLO as it takes to build it. xDSL prints it in MLIR's generic form."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from xdsl.dialects import builtin
from xdsl.ir import Attribute, BuiltinAttribute, Operation, OpTraits, ParametrizedAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.printer import Printer

from fulgurite import torch_internals as internals
from fulgurite.ir import sizes
from fulgurite.ir.sizes import Shape

ELEMENT_TYPES: dict[torch.dtype, Attribute] = {
    torch.float64: builtin.f64,
    torch.float32: builtin.f32,
    torch.float16: builtin.f16,
    torch.bfloat16: builtin.bf16,
    torch.int64: builtin.i64,
    torch.int32: builtin.i32,
    torch.int16: builtin.i16,
    torch.int8: builtin.i8,
    torch.uint8: builtin.IntegerType(8, builtin.Signedness.UNSIGNED),
    torch.bool: builtin.i1,
}


@functools.cache
def op_class(name: str) -> type[Operation]:
    return type(name, (Operation,), {"name": f"stablehlo.{name}", "traits": OpTraits(lambda: ())})


@functools.lru_cache(maxsize=1 << 12)
def tensor_type(shape: Shape, dtype: torch.dtype) -> builtin.TensorType[Any]:
    extents = [builtin.DYNAMIC_INDEX if sizes.is_symbolic(size) else size for size in shape]
    return builtin.TensorType(ELEMENT_TYPES[dtype], extents)


@functools.cache
def _attribute_class(name: str) -> type[builtin.UnregisteredAttr]:
    return builtin.UnregisteredAttr.with_name_and_type(name, is_type=False)


def _opaque(name: str, text: str) -> Attribute:
    return _attribute_class(name)(name, False, False, text)


def enum(kind: str, case: str) -> Attribute:
    return _opaque("stablehlo", f"{kind} {case}")


def dimension_numbers(kind: str, **fields: Iterable[int] | int) -> Attribute:
    """Such as `#stablehlo.dot<lhs_contracting_dimensions = [1], ...>`."""
    values = {name: x if isinstance(x, int) else list(x) for name, x in fields.items()}
    stated = (f"{name} = {value}" for name, value in values.items() if value != [])
    return _opaque(f"stablehlo.{kind}", ", ".join(stated))


def channels_first(rank: int) -> Attribute:
    """The dimension numbers of a convolution in PyTorch's order, with `rank` spatial dimensions."""
    spatial = "".join(f", {dim}" for dim in range(rank))
    return _opaque("stablehlo.conv", f"[b, f{spatial}]x[o, i{spatial}]->[b, f{spatial}]")


def attribute(value: Any) -> Attribute:
    if isinstance(value, Attribute):
        return value
    if isinstance(value, bool):
        return builtin.BoolAttr.from_bool(value)
    if isinstance(value, int):
        return builtin.IntegerAttr(value, builtin.i64)
    return builtin.DenseArrayBase.from_list(builtin.i64, list(value))


@irdl_attr_definition
class _Bytes(ParametrizedAttribute, BuiltinAttribute):
    """Dense elements in hexadecimal. xDSL's own would print [0.0, -0.0] as one number."""

    name = "stablehlo.bytes"

    type: Attribute
    data: builtin.BytesAttr

    def print_builtin(self, printer: Printer) -> None:
        printer.print_string(f'dense<"0x{self.data.data.hex()}"> : {self.type}')


def elements(tensor: torch.Tensor) -> Attribute:
    with internals.on_real_tensors():
        data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    kind = _Bytes if tensor.numel() > 1 else builtin.DenseIntOrFPElementsAttr
    return kind(tensor_type(tuple(tensor.shape), tensor.dtype), builtin.BytesAttr(data))
