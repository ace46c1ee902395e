"""Convolutions and their gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fulgurite.dialects.torch.decompositions.base import compute_dtype
from fulgurite.ir import sizes
from fulgurite.ir.op import Op
from fulgurite.ir.sizes import Shape
from fulgurite.ir.types import TensorType
from fulgurite.lowering.stablehlo import dialect
from fulgurite.lowering.stablehlo.emitter import Emitter, Tensor, is_static
from fulgurite.lowering.stablehlo.movement import pad, reshape
from fulgurite.lowering.stablehlo.selection import Selection, strided
from fulgurite.lowering.stablehlo.translations.base import translation
from fulgurite.lowering.stablehlo.translations.matmuls import PRECISION, dot, plus


class _Steps(NamedTuple):
    """In each spatial dimension, how far apart on one grid the neighbours in each tensor are."""

    x: Sequence[int]
    kernel: Sequence[int]
    result: Sequence[int]


class _Convolution:
    """One that is not transposed. A transposed one is its gradient, with `x` and `y` swapped."""

    def __init__(self, hlo: Emitter, weight: Tensor, groups: int, *options: Sequence[int]) -> None:
        self.hlo, self.weight, self.groups, self.rank = hlo, weight, groups, weight.ndim - 2
        self.stride, self.padding, self.dilation = (
            tuple(x) * self.rank if len(x) == 1 else tuple(x) for x in options
        )
        self.spatial, self.ones = range(2, weight.ndim), (1,) * self.rank

    def _slide(
        self, x: Tensor, kernel: Tensor, shape: Shape, before: Shape, steps: _Steps
    ) -> Tensor:
        """`x` is padded in front by `before`, and at the end by as much as `shape` takes."""
        for index, dim in enumerate(self.spatial):
            of_x, of_kernel, of_result = (step[index] for step in steps)
            reach = (shape[dim] - 1) * of_result + (kernel.shape[dim] - 1) * of_kernel
            after = sizes.normalize(reach - (x.shape[dim] - 1) * of_x - before[index])
            x = pad(self.hlo, x, 0, dim, before[index], after, of_x)
        needed = (*shape[2:], *kernel.shape[2:]) if self.groups == 1 else (*shape, *kernel.shape)
        if not is_static(needed):
            return self._by_matmul(x, kernel, shape, steps)
        return self.hlo.op(
            "convolution",
            [x, kernel],
            shape,
            dtype=compute_dtype(x.dtype),
            window_strides=steps.result,
            rhs_dilation=steps.kernel,
            dimension_numbers=dialect.channels_first(self.rank),
            feature_group_count=self.groups,
            batch_group_count=1,
            precision_config=PRECISION,
        )

    def _by_matmul(self, x: Tensor, kernel: Tensor, shape: Shape, steps: _Steps) -> Tensor:
        """Of gathered patches. IREE's convolution needs static images, and with groups batches."""
        hlo, rank, (outputs, inputs, *window) = self.hlo, self.rank, kernel.shape
        patches = (self.groups, shape[0], *shape[2:], inputs, *window)
        places = [1, strided(hlo, patches, {0: inputs, rank + 2: 1})]
        for index, dim in enumerate(self.spatial):
            moves = {dim: steps.result[index], dim + rank + 1: steps.kernel[index]}
            places.append(strided(hlo, patches, moves))
        grouped = (self.groups, sizes.call("floordiv", outputs, self.groups), inputs, *window)
        operands = Selection(hlo, x, patches, places).read(), reshape(hlo, kernel, grouped)
        y = dot(hlo, *operands, range(rank + 2, len(patches)), range(2, len(grouped)), 1)
        return reshape(hlo, hlo.transpose(y, (1, 0, rank + 2, *self.spatial)), shape)

    def _swapped(self, x: Tensor) -> Tensor:
        """From [groups * a, b, ...] to [groups * b, a, ...]."""
        (first, b, *rest), hlo = x.shape, self.hlo
        if self.groups == 1:
            return hlo.transpose(x, (1, 0, *self.spatial))
        a = sizes.call("floordiv", first, self.groups)
        x = reshape(hlo, x, (self.groups, a, b, *rest))
        return reshape(
            hlo, hlo.transpose(x, (0, 2, 1, *range(3, x.ndim))), (self.groups * b, a, *rest)
        )

    def forward(self, x: Tensor, shape: Shape) -> Tensor:
        steps = _Steps(self.ones, self.dilation, self.stride)
        return self._slide(x, self.weight, shape, self.padding, steps)

    def by_input(self, grad: Tensor, shape: Shape) -> Tensor:
        kernel = self._swapped(self.weight)
        kernel = self.hlo.op("reverse", [kernel], kernel.shape, dimensions=self.spatial)
        parts = zip(kernel.shape[2:], self.dilation, self.padding, strict=True)
        before = tuple((size - 1) * gap - padding for size, gap, padding in parts)
        return self._slide(
            grad, kernel, shape, before, _Steps(self.stride, self.dilation, self.ones)
        )

    def by_weight(self, x: Tensor, grad: Tensor) -> Tensor:
        """The batch is what it sums over, and `grad` is the kernel."""
        hlo, swap = self.hlo, (1, 0, *self.spatial)
        x = hlo.transpose(x, swap)
        if self.groups != 1:
            x = hlo.transpose(self._swapped(x), swap)
        outputs, inputs, *rest = self.weight.shape
        steps = _Steps(self.ones, self.stride, self.dilation)
        found = self._slide(
            x, hlo.transpose(grad, swap), (inputs, outputs, *rest), self.padding, steps
        )
        return hlo.transpose(found, swap)


def _has_static_window(op: Op) -> bool:
    names = ("stride", "padding", "dilation", "groups")
    return not sizes.symbols_in([op.argument(name) for name in names])


@translation("convolution", takes=_has_static_window)
def _(hlo: Emitter, out: TensorType, x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor:
    *window, is_transposed, _, groups = options
    convolution = _Convolution(hlo, weight, groups, *window)
    y = (convolution.by_input if is_transposed else convolution.forward)(x, out.shape)
    return hlo.convert(plus(hlo, y, bias, [1]), out.dtype)


@translation("convolution_backward", takes=_has_static_window)
def _(hlo: Emitter, outs: Any, grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> list[Any]:
    _, *window, is_transposed, _, groups, _ = options
    convolution = _Convolution(hlo, weight, groups, *window)
    found = (
        (convolution.forward if is_transposed else convolution.by_input)(grad, x.shape),
        convolution.by_weight(*((grad, x) if is_transposed else (x, grad))),
        hlo.reduce("add", hlo.convert(grad, compute_dtype(grad.dtype)), [0, *convolution.spatial]),
    )
    pairs = zip(found, outs, strict=True)
    return [hlo.convert(y, out.dtype) if isinstance(out, TensorType) else None for y, out in pairs]
