"""The slot of each fake tensor, and which views and writes can be followed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fulgurite.capture.functionalize.out_of_place import out_of_place_variant
from fulgurite.capture.functionalize.slots import Memory, Slot, View
from fulgurite.capture.functionalize.spans import in_memory_order, may_overlap_itself, same_or_apart
from fulgurite.capture.subclasses.dispatch import SeenByAutograd
from fulgurite.dialects.torch.aten import Aten, aten, map_arguments
from fulgurite.dialects.torch.fakes import fakes_of
from fulgurite.ir import layouts
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import UnsoundTrace, Unsupported
from fulgurite.ir.sizes import Size
from fulgurite.ir.value import Value
from fulgurite.runtime.functions import flatten
from fulgurite.torch_internals.subclasses import is_wrapper_subclass


class SlotTable:
    def __init__(self, builder: Builder, *, sees_user_code: bool) -> None:
        self._builder, self._fakes = builder, fakes_of(builder.module)
        # A gradient formula depends on no argument's storage offset. A user's code may.
        self._sees_user_code = sees_user_code
        self.in_inference_mode = False
        # Holding the tensor keeps its id from being used again.
        self._by_id: dict[int, tuple[torch.Tensor, Slot]] = {}

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._by_id

    def __getitem__(self, tensor: torch.Tensor) -> Slot:
        if tensor not in self:
            if is_wrapper_subclass(tensor):
                raise SeenByAutograd(tensor)
            raise Unsupported("it uses a tensor that is neither an input nor made by an operator")
        return self._by_id[id(tensor)][1]

    def memories(self) -> set[Memory]:
        return {slot.memory for _, slot in self._by_id.values()}

    def views_of(self, slot: Slot) -> list[Slot]:
        """Those that have been taken directly from it."""
        return [x for _, x in self._by_id.values() if x.view and x.view.parent is slot]

    def add_owner(self, tensor: torch.Tensor, value: Value) -> Slot:
        """From here on, `tensor` has memory of its own, which holds `value`."""
        memory = Memory(is_inference=self.in_inference_mode)
        slot = Slot(value.type.replace(grad=False), self._fakes.strides(tensor), memory, value)
        self._by_id[id(tensor)] = tensor, slot
        return slot

    def add_views(
        self, operator: Aten, tensors: Sequence[Any], returned: Any, tracked: bool
    ) -> Any:
        """Note what a call of a view op `returned`, and return that."""
        parent, results = self[tensors[0]], flatten(returned)
        if any(isinstance(leaf, torch.Tensor) for leaf in flatten(tensors[1:])):
            raise Unsupported(f"{operator} is a view of more than one tensor")
        arguments = map_arguments(self._fakes.size, tensors[1:])
        if operator.short_name == "select.int":  # Torch 2.10 checks no symbolic size.
            dim, index = arguments
            size, shape_env = parent.type.shape[dim], self._builder.facts
            if not (shape_env.at_most(-size, index) and shape_env.at_most(index + 1, size)):
                raise Unsupported("it selects a position that is out of range")
        if operator.short_name == "as_strided":
            shape, strides, offset = tuple(arguments[0]), arguments[1], arguments[2]
            same_shape = shape == parent.type.shape
            if (
                same_shape
                and layouts.same_layout(shape, strides, parent.strides)
                and offset is None
            ):
                operator, arguments = aten("alias"), []
            else:
                if offset is not None and parent.memory.argument and self._sees_user_code:
                    raise Unsupported("as_strided is given an offset into the storage of an input")
                arguments[2] = 0 if offset is None else offset - self._offset(tensors[0])
                parent = in_memory_order(parent, shape, strides, arguments[2], tracked)
        types = [self._fakes.type(result) for result in results]
        view = View(parent, operator, arguments, types, tracked, self._builder.provenance)
        for item, (result, type) in enumerate(zip(results, types, strict=True)):
            slot = Slot(type, self._fakes.strides(result), parent.memory, view=view, item=item)
            self._by_id[id(result)] = result, slot
        return returned

    def change_view(
        self, operator: Aten, tensors: Sequence[Any], run: Callable[[], Any], tracked: bool
    ) -> Any:
        """For `t_` and the like: from here on, the tensor is a view of what it was."""
        variant, slot = out_of_place_variant(operator), self[tensors[0]]
        if variant is None or not variant.is_view or (slot.view is None and slot.memory.argument):
            raise Unsupported(f"{operator.short_name} changes the shape or storage of a tensor")
        if not tracked and slot.read().grad:
            raise Unsupported(f"{operator.short_name} changes a tensor with grad under no_grad")
        if operator.short_name == "as_strided_" and tensors[3] is not None:
            raise Unsupported("as_strided_ moves a tensor within its storage")
        return self.add_views(variant, tensors, run(), tracked)

    def write(
        self,
        operator: Aten,
        tensors: Sequence[Any],
        target: torch.Tensor,
        value: Value,
        tracked: bool,
    ) -> None:
        """Note that a call with the arguments `tensors` has written `value` to `target`."""
        slot, name = self[target], operator.short_name
        if slot.memory.is_zero_tensor:
            raise Unsupported(f"{name} writes to one of forward mode's ZeroTensors")
        if slot.type != self._fakes.type(target):
            if slot.view is not None or slot.memory.argument is not None:
                raise Unsupported(f"{name} resizes an input or a view")
            self.add_owner(target, value)
            return
        # A write to one row of an expanded input changes the other rows too.
        if may_overlap_itself(slot) or may_overlap_itself(slot.root):
            raise Unsupported(f"{name} writes to a tensor whose elements share memory")
        if is_lazy(target) and tracked and (value.grad or target.requires_grad):
            raise Unsupported(f"{name} writes to a lazy conjugate or negation that has grad")
        if slot.memory.argument is not None and self._builder.provenance.checkpoint is not None:
            raise UnsoundTrace(f"{name} writes to an input, which a checkpoint repeats in backward")
        if slot.memory.is_inference and not self.in_inference_mode:
            raise Unsupported(f"{name} writes to an inference tensor outside of inference mode")
        for index, given in enumerate(tensors):
            may_be_same = index in operator.written or _is_elementwise(operator)
            for other in flatten([given]):
                if isinstance(other, torch.Tensor) and self._overlap(target, other, may_be_same):
                    raise Unsupported(f"{name} reads memory that overlaps what it writes")
        slot.write(value, tracked=tracked)

    def _overlap(self, a: torch.Tensor, b: torch.Tensor, may_be_same: bool) -> bool:
        """Whether two tensors may share elements. With `may_be_same`, equal views do not count."""
        if self[a].memory is not self[b].memory:
            return False
        if not may_be_same and self._offset(a) == self._offset(b):
            return True
        return not same_or_apart((self[a], self._offset(a)), (self[b], self._offset(b)))

    def _offset(self, tensor: torch.Tensor) -> Size:
        return self._fakes.size(tensor.storage_offset())


def _is_elementwise(operator: Aten) -> bool:
    """Whether it reads each element just before it writes that one."""
    is_listed = operator.short_name.startswith(("copy_", "_foreach_", "_fused_"))
    return is_listed or operator.is_pointwise


def is_lazy(tensor: torch.Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()
