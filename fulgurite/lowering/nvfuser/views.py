"""The strided views of buffers that the host passes to a definition."""

from collections.abc import Sequence

import attrs

from fulgurite.ir import layouts
from fulgurite.ir.layouts import Order, Strides
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Shape, Size
from fulgurite.lowering.loops.form import Buffer


@attrs.frozen
class View:
    buffer: Buffer
    shape: Shape
    strides: Strides
    # From the buffer's first element.
    start: Size
    order: Order
    # Whether indices choose among its elements. nvFuser wants such an input to have no other use.
    is_table: bool = False

    @staticmethod
    def of(
        buffer: Buffer, dims: Sequence[tuple[Size, Size]], start: Size, shape_env: ShapeEnv
    ) -> "View":
        """`dims` has each dimension's size and stride."""
        shape, strides = (tuple(dim[index] for dim in dims) for index in range(2))
        return View(buffer, shape, strides, start, layouts.order_of(shape, strides, shape_env))
