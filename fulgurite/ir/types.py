"""The types of values."""

import functools
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from xdsl.ir import Attribute, Data, ParametrizedAttribute, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from fulgurite.ir import sizes
from fulgurite.ir.literals import DTYPES, ENUM_NAMES, parse_device, parse_size
from fulgurite.ir.nodes import Concrete
from fulgurite.ir.registry import register_attribute
from fulgurite.ir.sizes import Shape, Size

MAX_DIMENSIONS = 64


def can_have_grad(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


class TensorSpec(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    grad: bool


@register_attribute
@irdl_attr_definition
class TensorType(Data[TensorSpec], TypeAttribute, metaclass=Concrete):
    """`!torch.tensor<[s0, 768], bf16, "cuda:0", grad>`: `grad` means that a gradient flows."""

    name = "torch.tensor"

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def grad(self) -> bool:
        return self.data.grad

    @property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    def replace(self, **changes: Any) -> "TensorType":
        return tensor_type(*self.data._replace(**changes))

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> TensorSpec:
        with parser.in_angle_brackets():
            shape = parser.parse_comma_separated_list(
                parser.Delimiter.SQUARE, lambda: _parse_extent(parser)
            )
            if len(shape) > MAX_DIMENSIONS:
                parser.raise_error(f"a tensor has at most {MAX_DIMENSIONS} dimensions")
            parser.parse_punctuation(",")
            start, dtype = parser.pos, _parse_dtype(parser, DTYPES)
            parser.parse_punctuation(",")
            device = parse_device(parser)
            grad = bool(parser.parse_optional_punctuation(",") and parser.parse_keyword("grad"))
        if grad and not can_have_grad(dtype):
            parser.raise_error(f"a tensor of {ENUM_NAMES[dtype]} cannot have grad", start)
        return TensorSpec(tuple(shape), dtype, device, grad)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(_format_spec(self.data))


@lru_cache(maxsize=1 << 12)
def _format_spec(spec: TensorSpec) -> str:
    fields = f'{sizes.format_shape(spec.shape)}, {ENUM_NAMES[spec.dtype]}, "{spec.device}"'
    return f"<{fields}, grad>" if spec.grad else f"<{fields}>"


def tensor_type(
    shape: Iterable[Size], dtype: torch.dtype, device: torch.device, grad: bool = False
) -> TensorType:
    """A tensor type. `grad` is dropped for a dtype that cannot have it."""
    return _interned(tuple(shape), dtype, device, grad)


@lru_cache(maxsize=1 << 16)
def _interned(shape: Shape, dtype: torch.dtype, device: torch.device, grad: bool) -> TensorType:
    shape = tuple(map(sizes.normalize, shape))
    return TensorType(TensorSpec(shape, dtype, device, grad and can_have_grad(dtype)))


def without_grad(type: Attribute) -> Attribute:
    return _without_grad(type) if isinstance(type, TensorType) and type.grad else type


@functools.lru_cache(maxsize=1 << 10)
def _without_grad(type: TensorType) -> TensorType:
    return type.replace(grad=False)


def has_grad(type: Attribute) -> bool:
    return isinstance(type, TensorType) and type.data.grad


SCALAR_DTYPES: dict[type, torch.dtype] = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    complex: torch.complex128,
}


class ScalarSpec(NamedTuple):
    dtype: torch.dtype
    static: bool


@register_attribute
@irdl_attr_definition
class ScalarType(Data[ScalarSpec], TypeAttribute, metaclass=Concrete):
    """`!torch.scalar<f64, static>`: a Python number.

    A `static` one is known at compile time and is never passed between functions.
    A `symbolic` one changes from call to call and is never folded.
    """

    name = "torch.scalar"

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    @property
    def static(self) -> bool:
        return self.data.static

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> ScalarSpec:
        with parser.in_angle_brackets():
            dtype = _parse_dtype(parser, {ENUM_NAMES[d]: d for d in SCALAR_DTYPES.values()})
            parser.parse_punctuation(",")
            return ScalarSpec(dtype, parser.parse_keyword_in(("static", "symbolic")) == "static")

    def print_parameter(self, printer: Printer) -> None:
        kind = "static" if self.static else "symbolic"
        printer.print_string(f"<{ENUM_NAMES[self.dtype]}, {kind}>")


@cache
def scalar_type(dtype: torch.dtype, *, static: bool) -> ScalarType:
    return ScalarType(ScalarSpec(dtype, static))


def is_static(type: Attribute) -> bool:
    return isinstance(type, ScalarType) and type.data.static


@register_attribute
@irdl_attr_definition
class TapeType(ParametrizedAttribute, TypeAttribute):
    """`!torch.tape`: what it takes to run a forward again under PyTorch's autograd."""

    name = "torch.tape"


def is_extent(number: object) -> bool:
    return type(number) is int and 0 <= number < 1 << 63


def _parse_extent(parser: AttrParser) -> Size:
    start, size = parser.pos, parse_size(parser)
    if not sizes.is_symbolic(size) and not is_extent(size):
        parser.raise_error(f"a size is a whole number of at least 0 in i64, got {size}", start)
    return size


def _parse_dtype(parser: AttrParser, choices: dict[str, torch.dtype]) -> torch.dtype:
    start, name = parser.pos, parser.parse_optional_identifier()
    if name not in choices:
        meant = getattr(torch, name or "", None)
        if isinstance(meant, torch.dtype) and meant in choices.values():
            hint = f"write {ENUM_NAMES[meant]}"
        else:
            hint = f"choose from {', '.join(list(choices)[:10])}"
        parser.raise_error(f"expected a dtype, got {name or 'none'}; {hint}", start)
    return choices[name]
