"""Emits StableHLO ops on tensors whose symbolic sizes it knows, where their types say only `?`."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from xdsl.dialects.builtin import LocationAttr, UnknownLoc
from xdsl.ir import Block, Region, SSAValue

from fulgurite import torch_internals as internals
from fulgurite.dialects.prim.base import scalar_as_tensor
from fulgurite.ir import sizes
from fulgurite.ir.literals import literal_key
from fulgurite.ir.sizes import Shape, Size
from fulgurite.lowering.stablehlo import dialect


@attrs.frozen(eq=False)
class Tensor:
    ssa: SSAValue
    shape: Shape
    dtype: torch.dtype
    # It holds a Python number, and so takes the dtype of the tensors that it meets.
    is_scalar: bool = False
    # If it is a broadcast: of what, and where the dimensions of that went.
    unbroadcast: tuple["Tensor", Sequence[int]] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)


Compute = Callable[["Emitter", Sequence[Tensor]], Sequence[Tensor]]


def is_static(extents: Sequence[Size]) -> bool:
    return not any(map(sizes.is_symbolic, extents))


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


class Emitter:
    """A scalar is a number, a symbolic size, or a `Tensor` with no dimensions."""

    def __init__(self, block: Block, evaluate: Callable[["Emitter", Size], Tensor]) -> None:
        self.block, self._evaluate = block, evaluate
        self.location: LocationAttr = UnknownLoc()
        self._made: dict[Any, Tensor] = {}
        self._starts: set[tuple[Any, ...]] = set()

    def emit(
        self,
        name: str,
        operands: Sequence[Tensor],
        types: Sequence[tuple[Sequence[Size], torch.dtype]],
        body: Block | Sequence[Block] = (),
        **attributes: Any,
    ) -> list[Tensor]:
        types = [(tuple(map(sizes.normalize, shape)), dtype) for shape, dtype in types]
        op = dialect.op_class(name).create(
            operands=[x.ssa for x in operands],
            result_types=[dialect.tensor_type(shape, dtype) for shape, dtype in types],
            attributes={key: dialect.attribute(value) for key, value in attributes.items()},
            regions=list(map(Region, [body] if isinstance(body, Block) else body)),
            location=self.location,
        )
        self.block.add_op(op)
        return [
            Tensor(y, tuple(shape), dtype)
            for y, (shape, dtype) in zip(op.results, types, strict=True)
        ]

    def op(
        self, name: str, operands: Sequence[Tensor], shape: Sequence[Size], **rest: Any
    ) -> Tensor:
        """With one result, of the first operand's dtype unless `dtype` is given."""
        dtype = rest.pop("dtype", None) or operands[0].dtype
        return self.emit(name, operands, [(shape, dtype)], **rest)[0]

    def body(self, dtypes: Sequence[torch.dtype], compute: Callable[..., Tensor]) -> Block:
        """A block that takes scalars, and returns `compute(emitter, *scalars)`."""
        return self._region(
            [((), dtype) for dtype in dtypes], lambda inner, xs: [compute(inner, *xs)]
        )

    def region(self, like: Sequence[Tensor], compute: Compute) -> Block:
        """A block that takes tensors `like` these, and returns `compute(emitter, tensors)`."""
        return self._region([(x.shape, x.dtype) for x in like], compute)

    def _region(self, types: Sequence[tuple[Shape, torch.dtype]], compute: Compute) -> Block:
        block = Block(arg_types=[dialect.tensor_type(*type) for type in types])
        inner = Emitter(block, self._evaluate)
        given = [Tensor(x, *type) for x, type in zip(block.args, types, strict=True)]
        inner.emit("return", compute(inner, given), [])
        return block

    def once(self, key: Any, make: Callable[[], Tensor]) -> Tensor:
        if (key := literal_key(key)) not in self._made:
            self._made[key] = make()
        return self._made[key]

    def constant(self, tensor: torch.Tensor) -> Tensor:
        if tensor.dtype == torch.bool and tensor.ndim:  # MLIR's versions pack these differently.
            return self.convert(self.constant(tensor.view(torch.int8)), torch.bool)
        value = dialect.elements(tensor)
        return self.op("constant", [], tuple(tensor.shape), dtype=tensor.dtype, value=value)

    def scalar(self, value: Any, dtype: torch.dtype) -> Tensor:
        def make() -> Tensor:
            if isinstance(value, Tensor):
                return self.convert(value, dtype)
            if sizes.is_symbolic(value):
                return self.convert(self.size(value), dtype)
            with internals.on_real_tensors():
                return self.constant(scalar_as_tensor(value, dtype, torch.device("cpu")))

        value = sizes.normalize(value)
        return self.once(("scalar", value, dtype), make)

    def size(self, size: Size) -> Tensor:
        """The value of a symbolic expression."""
        return self.once(("size", size), lambda: self._evaluate(self, size))

    def extents(self, given: Sequence[Size]) -> Tensor:
        """As the vector that a dynamic op takes."""

        def make() -> Tensor:
            parts = [self.with_ones(self.scalar(size, torch.int64), (1,)) for size in given]
            return self.concatenate(parts, 0)

        return self.once(("extents", tuple(given)), make)

    def full(self, value: Any, shape: Shape, dtype: torch.dtype) -> Tensor:
        filled = self.scalar(value, dtype)
        return self.once(("full", filled, shape), lambda: self.broadcast(filled, shape, ()))

    def iota(self, shape: Shape, dim: int) -> Tensor:
        name, operands = (
            ("iota", []) if is_static(shape) else ("dynamic_iota", [self.extents(shape)])
        )
        return self.op(name, operands, shape, dtype=torch.int64, iota_dimension=dim)

    def _alike(self, operands: Sequence[Any]) -> list[Tensor]:
        """Scalars take the type of the tensor of the most dimensions."""
        like = max((x for x in operands if isinstance(x, Tensor)), key=lambda x: x.ndim)
        return [
            x
            if isinstance(x, Tensor) and x.ndim == like.ndim
            else self.full(x, like.shape, like.dtype)
            for x in operands
        ]

    def map(self, name: str, *operands: Any) -> Tensor:
        """An elementwise op."""
        tensors = self._alike(operands)
        return self.op(name, tensors, tensors[0].shape)

    def compare(self, direction: str, a: Any, b: Any) -> Tensor:
        pair = [
            self.convert(x, torch.int8) if x.dtype == torch.bool else x for x in self._alike((a, b))
        ]
        stated = dialect.enum("comparison_direction", direction)
        return self.op(
            "compare", pair, pair[0].shape, dtype=torch.bool, comparison_direction=stated
        )

    def select(self, condition: Tensor, a: Any, b: Any) -> Tensor:
        a, b = self._alike((a, b))
        return self.op("select", [condition, a, b], a.shape, dtype=a.dtype)

    def clamp(self, index: Tensor, last: Size) -> Tensor:
        return self.map("minimum", self.map("maximum", index, 0), last)

    def convert(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if x.dtype == dtype:
            return x
        if dtype == torch.bool:
            return self.compare("NE", x, 0)
        if x.dtype.is_floating_point and not dtype.is_floating_point and dtype.itemsize < 4:
            x = self.convert(x, torch.int32)  # Eager wraps here, where StableHLO may saturate.
        return self.op("convert", [x], x.shape, dtype=dtype)

    def broadcast(self, x: Tensor, shape: Shape, dims: Sequence[int] | None = None) -> Tensor:
        """`dims` says where the dimensions of `x` go. By default they are the last."""
        dims = range(len(shape) - x.ndim, len(shape)) if dims is None else dims
        if x.shape == tuple(shape) and list(dims) == sorted(dims):
            return x
        return attrs.evolve(self._broadcast(x, shape, dims), unbroadcast=(x, dims))

    def _broadcast(self, x: Tensor, shape: Shape, dims: Sequence[int]) -> Tensor:
        if is_static(shape):
            return self.op("broadcast_in_dim", [x], shape, broadcast_dimensions=dims)
        grows = [old == 1 and shape[dim] != 1 for old, dim in zip(x.shape, dims, strict=True)]
        return self.op(
            "dynamic_broadcast_in_dim",
            [x, self.extents(shape)],
            shape,
            broadcast_dimensions=dims,
            known_expanding_dimensions=[dim for dim in range(x.ndim) if grows[dim]],
            known_nonexpanding_dimensions=[dim for dim in range(x.ndim) if not grows[dim]],
        )

    def with_ones(self, x: Tensor, shape: Shape) -> Tensor:
        """A reshape that only adds and removes dimensions of size 1."""
        if x.shape == shape:
            return x
        if is_static(shape):
            return self.op("reshape", [x], shape)
        if x.unbroadcast and without_ones(x.unbroadcast[0].shape) == without_ones(shape):
            x = x.unbroadcast[0]
        if ones := [dim for dim, size in enumerate(x.shape) if size == 1]:
            x = self.reduce("maximum", x, ones)
        return self.broadcast(x, shape, [dim for dim, size in enumerate(shape) if size != 1])

    def transpose(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        if list(dims) == sorted(dims):
            return x
        return self.op("transpose", [x], [x.shape[dim] for dim in dims], permutation=dims)

    def concatenate(self, parts: Sequence[Tensor], dim: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        # IREE 3.14 builds two that start with the same floats in one buffer.
        if (start := (parts[0].ssa, dim, *shape)) in self._starts:
            parts = [self.op("optimization_barrier", parts[:1], parts[0].shape), *parts[1:]]
        elif is_static(shape) and parts[0].dtype.is_floating_point:
            self._starts.add(start)
        return self.op("concatenate", parts, shape, dimension=dim)

    def slice(self, x: Tensor, dim: int, start: Size, length: Size, step: int = 1) -> Tensor:
        shape, stops = list(x.shape), list(x.shape)
        starts, steps = [0] * x.ndim, [1] * x.ndim
        shape[dim], starts[dim], steps[dim] = length, start, step
        stops[dim] = sizes.normalize(start + (length - 1) * step + 1) if length != 0 else start
        if (start, length) == (0, x.shape[dim]):
            return x
        if is_static((*starts, *stops)):
            return self.op(
                "slice", [x], shape, start_indices=starts, limit_indices=stops, strides=steps
            )
        return self.op("real_dynamic_slice", [x, *map(self.extents, (starts, stops, steps))], shape)

    def combiner(self, name: str, dtype: torch.dtype) -> Block:
        return self.body(
            (dtype, dtype), lambda inner, a, b: inner.map(for_dtype(name, dtype), a, b)
        )

    def reduce(self, name: str, x: Tensor, dims: Sequence[int]) -> Tensor:
        """By `add`, `multiply`, `maximum` or `minimum`. The dimensions go."""
        shape = [size for dim, size in enumerate(x.shape) if dim not in dims]
        operands = [x, self.scalar(identity(name, x.dtype), x.dtype)]
        return self.op(
            "reduce", operands, shape, body=self.combiner(name, x.dtype), dimensions=dims
        )


def for_dtype(name: str, dtype: torch.dtype) -> str:
    """Arithmetic on booleans is logic. Saying so spares relying on how a runtime reads an i1."""
    logical = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
    return logical.get(name, name) if dtype == torch.bool else name


def identity(name: str, dtype: torch.dtype) -> Any:
    if name in ("add", "multiply") or dtype == torch.bool:
        return int(name in ("multiply", "minimum"))
    if dtype.is_floating_point:
        return -torch.inf if name == "maximum" else torch.inf
    return torch.iinfo(dtype).min if name == "maximum" else torch.iinfo(dtype).max
