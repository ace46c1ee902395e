"""The specs of fake tensors, and those that a backward expects of its cotangents."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fulgurite import torch_internals as internals
from fulgurite.capture.recorder import Recorder
from fulgurite.dialects.torch.fakes import SYMBOLIC, Fakes
from fulgurite.ir import layouts, sizes
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import TensorType, can_have_grad, tensor_type
from fulgurite.runtime.subclasses.specs import Extents, Spec
from fulgurite.torch_internals import dtensor, subclasses


def spec_of(x: Tensor, size: Callable[[Any], Size], measured: Tensor | None = None) -> Spec:
    def measure(y: Tensor) -> Extents:
        if dtensor.holds_a_mask(y):
            raise Unsupported("the result of a sharded embedding crosses a graph break unreduced")
        if y.layout is not torch.strided or y.is_nested:
            raise Unsupported("sparse, nested and quantized tensors have no type")
        return sizes.evaluator([[*map(size, y.shape)], [*map(size, y.stride())]])

    spec = Spec.of(x, measure, measured)
    if any(isinstance(item, SYMBOLIC) for item in internals.tree_leaves(spec.comparable)):
        raise Unsupported(f"the metadata of a {type(x).__name__} holds a size that changes")
    return spec


def type_of(spec: Spec, fakes: Fakes, *, grad: bool = False) -> TensorType:
    shape, _ = spec.extents(fakes)  # pyright: ignore[reportArgumentType]
    return tensor_type(map(fakes.size, shape), spec.dtype, spec.device, grad)


def contiguous(spec: Spec, fakes: Fakes) -> Spec:
    return spec.resized(lambda part: _contiguous(type_of(part, fakes).shape))


def guess_cotangent(y: Tensor, recorder: Recorder) -> Spec:
    """One like the result, unless that is quantized."""
    fakes = recorder.fakes
    if not all(leaf.dtype == y.dtype for leaf in subclasses.leaves([y])):
        return Spec(_contiguous([*map(fakes.size, y.shape)]), y.dtype, y.device)
    with recorder.rehearsing(), torch.no_grad():
        return contiguous(spec_of(subclasses.usual_cotangent(y), fakes.size), fakes)


def fitted(seen: Spec, y: Tensor, fakes: Fakes) -> Spec:
    """A real cotangent of an earlier call, for the sizes that the result has now."""
    then, now = seen.extents({})[0], [*map(fakes.size, y.shape)]

    def scaled(size: int, whole: int, wanted: Size) -> Size:
        is_share = size > 0 and whole % size == 0 and (size > 1 or whole == 1)
        return sizes.call("floordiv", wanted, whole // size) if is_share else size

    def measure(part: Spec) -> Extents:
        shape = part.extents({})[0]
        return _contiguous([*map(scaled, shape, then, now)] if len(shape) == len(now) else shape)

    return seen.resized(measure)


def require_floats(spec: Spec) -> Spec:
    if not all(can_have_grad(leaf.dtype) for leaf in spec.leaves()):
        name = spec.kind and spec.kind.__name__
        raise Unsupported(f"a gradient is a {name} that holds integers")
    return spec


def _contiguous(shape: Sequence[Size]) -> Extents:
    return sizes.evaluator([shape, layouts.dense_strides(tuple(shape))])
