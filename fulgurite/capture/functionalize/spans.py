"""Where in its storage a tensor lies."""

from collections.abc import Sequence
from typing import NamedTuple

from fulgurite.capture.functionalize.slots import Slot, View
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import layouts, sizes
from fulgurite.ir.builder import current_builder, shape_env
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.layouts import Strides
from fulgurite.ir.sizes import Shape, Size


def in_memory_order(slot: Slot, extents: Shape, steps: Strides, start: Size, tracked: bool) -> Slot:
    """`slot` as the flat run of elements that an `as_strided` with these arguments reads."""
    shape, numel = slot.type.shape, slot.type.numel
    end = start + 1 + layouts.last_offset(extents, steps)
    inside = shape_env().at_most(0, start) and shape_env().at_most(end, numel)
    if not inside or not layouts.is_dense(shape, slot.strides, shape_env()):
        raise Unsupported("as_strided may read memory outside of its operand")
    order = layouts.order_of(shape, slot.strides, shape_env())
    for name, argument, new_shape in (
        ("permute", order, tuple(shape[dim] for dim in order)),
        ("view", (numel,), (numel,)),
    ):
        type = slot.type.replace(shape=new_shape)
        call = View(slot, aten(name), [argument], [type], tracked, current_builder().provenance)
        slot = Slot(type, layouts.dense_strides(new_shape), slot.memory, view=call)
    return slot


def same_or_apart(a: tuple[Slot, Size], b: tuple[Slot, Size]) -> bool:
    """Whether two views of one memory, each with its offset, are equal or provably disjoint."""
    (slot_a, offset_a), (slot_b, offset_b) = a, b
    if (slot_a.type, slot_a.strides, offset_a) == (slot_b.type, slot_b.strides, offset_b):
        return True
    return _apart(_Bytes.of(slot_a, offset_a), _Bytes.of(slot_b, offset_b))


def may_overlap_itself(slot: Slot) -> bool:
    """Whether two of a tensor's elements may be the same memory, as after `expand` or `unfold`."""
    shape, strides = slot.type.shape, slot.strides
    if layouts.is_dense(shape, strides, shape_env()) or shape_env().hint(slot.type.numel) == 0:
        return False
    span = _Bytes.of(slot, 0)
    while span.dims:
        step, span = span.dims[0][1], span.first_row()
        if not shape_env().at_most(span.end, step):
            return True
    return False


class _Bytes(NamedTuple):
    """The bytes of a tensor. `dims` has each extent and step, from the outermost in memory."""

    start: Size
    dims: Sequence[tuple[Size, Size]]
    itemsize: int

    @staticmethod
    def of(slot: Slot, offset: Size) -> "_Bytes":
        itemsize, pairs = slot.type.dtype.itemsize, zip(slot.type.shape, slot.strides, strict=True)
        dims = [(size, sizes.normalize(step * itemsize)) for size, step in pairs if size != 1]
        dims.sort(key=lambda dim: -shape_env().hint(dim[1]))
        return _Bytes(offset * itemsize, dims, itemsize)

    @property
    def end(self) -> Size:
        return self.start + self.itemsize + sum((size - 1) * step for size, step in self.dims)

    def first_row(self) -> "_Bytes":
        return self._replace(dims=self.dims[1:])


def _apart(a: _Bytes, b: _Bytes) -> bool:
    if shape_env().at_most(a.end, b.start) or shape_env().at_most(b.end, a.start):
        return True
    if not (a.dims and b.dims) or (step := a.dims[0][1]) != b.dims[0][1]:
        return False
    # Rows take turns, as those of chunks do. If the first of each lie within one step, no later
    # row reaches back to them, and every pair of rows repeats the first pair.
    a, b = a.first_row(), b.first_row()
    within = all(shape_env().at_most(x.end, y.start + step) for x in (a, b) for y in (a, b))
    return within and _apart(a, b)
