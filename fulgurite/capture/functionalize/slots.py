"""Functionalization: the current SSA value of each tensor, through views and writes.

A write scatters up the chain of views to the tensor that owns the memory. Every other view of
that memory is then stale, and is derived again when it is next read.
"""

from collections.abc import Sequence
from typing import Any

import attrs

from fulgurite.capture.functionalize.scatter import scatter
from fulgurite.dialects.torch.aten import Aten
from fulgurite.dialects.torch.autograd import detach, with_data
from fulgurite.ir.builder import Provenance, current_builder
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.layouts import Strides
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value


@attrs.define(eq=False)
class View:
    """One call of a view op. It is emitted only once somebody reads a result."""

    parent: "Slot"
    operator: Aten
    arguments: Sequence[Any]
    types: Sequence[TensorType]
    # Whether grad mode was on.
    tracked: bool
    provenance: Provenance
    # As `.data`, it has a version counter of its own.
    hides_writes: bool = False
    _emitted: tuple[Value, Sequence[Value]] | None = None

    @property
    def passes_gradient(self) -> bool:
        return self.tracked and self.operator.short_name not in ("detach", "view.dtype")

    def of(self, base: Value) -> Sequence[Value]:
        if self._emitted is None or self._emitted[0] != base:
            builder = current_builder()
            reader, builder.provenance = builder.provenance, self.provenance
            source = base if self.passes_gradient else detach(base)
            if self.operator.short_name == "detach":
                self._emitted = base, [source]
            else:
                types = [type.replace(grad=source.grad) for type in self.types]
                self._emitted = base, self.operator.emit([source, *self.arguments], types).values
            builder.provenance = reader
        return self._emitted[1]


@attrs.define(eq=False)
class Memory:
    """What the tensors of one storage share."""

    # The function argument that it came in as.
    argument: Value | None = None
    is_inference: bool = False
    is_zero_tensor: bool = False
    writes: int = 0
    has_tracked_write: bool = False
    # The writes that left the version counter of the memory's owner as it was.
    hidden_writes: int = 0


@attrs.define(eq=False)
class Slot:
    """One tensor: the owner of some memory, or result number `item` of a view."""

    type: TensorType
    strides: Strides
    memory: Memory
    value: Value | None = None
    view: View | None = None
    item: int = 0
    # How many writes the memory had seen when `value` was current.
    seen: int = 0
    # Its gradient goes through a custom Function, or ends here, and not through `view`.
    pinned: bool = False

    @property
    def root(self) -> "Slot":
        return self if self.view is None else self.view.parent.root

    def read(self) -> Value:
        if self.view is not None and (self.value is None or self.seen != self.memory.writes):
            self._check_not_pinned()
            current = self.view.of(self.view.parent.read())[self.item]
            has_own_history = self.value and self.value.grad and not self.view.passes_gradient
            self.value = with_data(self.value, current) if has_own_history else current
            self.seen = self.memory.writes
        assert self.value is not None
        return self.value

    def write(self, value: Value, *, tracked: bool) -> None:
        """Make `value` the tensor's. Autograd sees only a `tracked` write."""
        updates: list[tuple[Slot, Value]] = []
        slot, is_hidden = self, False
        while slot.view is not None:
            slot._check_not_pinned()
            is_hidden |= slot.view.hides_writes
            if tracked:
                updates.append((slot, value))
            tracked = tracked and slot.view.passes_gradient
            view, base = slot.view, slot.view.parent.read()
            if not tracked:
                base, value = detach(base), detach(value)
            value = scatter(base, view.operator, view.arguments, slot.item, value)
            slot = view.parent
        old = slot.read()
        if not tracked:
            value = with_data(old, detach(value)) if old.grad else detach(value)
        self.memory.writes += 1
        if is_hidden:
            self.memory.hidden_writes += 1
        self.memory.has_tracked_write |= tracked and value.grad
        # As in eager, the gradient of a view that was written to goes through its base.
        if tracked:
            updates.clear()
        for changed, current in (*updates, (slot, value)):
            changed.value, changed.seen = current, self.memory.writes

    def _check_not_pinned(self) -> None:
        if self.pinned:
            raise Unsupported(
                "it writes under a view that a custom Function gave or that is a leaf"
            )
