"""How a tensor is put together from its leaves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import attrs
import torch
from torch import Tensor

from fulgurite import torch_internals as internals
from fulgurite.torch_internals import dtensor, subclasses

Symbols = Mapping[str, Any]
# From the values of the symbols to a shape and its strides.
Extents = Callable[[Symbols], Sequence[Sequence[Any]]]


class View(NamedTuple):
    """A result that autograd has to know as a view of an input, or of another result."""

    base: int
    take: Callable[[Tensor, Symbols], Tensor]


@attrs.frozen(eq=False)
class Spec:
    """A plain tensor, or a wrapper with all but the data in its leaves."""

    extents: Extents
    dtype: torch.dtype
    device: torch.device
    # None for a plain tensor.
    kind: type | None = None
    # By their attributes. What is no `Spec` is a constant, such as a device mesh.
    parts: Mapping[str, Any] = {}
    metadata: Any = None
    comparable: Any = None

    @classmethod
    def of(cls, x: Any, measure: Callable[[Tensor], Extents], measured: Any = None) -> Self:
        """The extents are those of `measured`, a fake for `x`, if that is given."""
        measured = x if measured is None else measured
        if not subclasses.is_wrapper_subclass(x):
            return cls(measure(measured), x.dtype, x.device)
        parts, metadata = subclasses.flatten(x)
        parts = {
            name: cls.of(y, measure, getattr(measured, name)) if isinstance(y, Tensor) else y
            for name, y in parts.items()
        }
        comparable = subclasses.comparable(x, metadata)
        return cls(measure(measured), x.dtype, x.device, type(x), parts, metadata, comparable)

    def leaves(self) -> list["Spec"]:
        if self.kind is None:
            return [self]
        return [leaf for x in self.parts.values() if isinstance(x, Spec) for leaf in x.leaves()]

    def resized(self, measure: Callable[["Spec"], Extents]) -> Self:
        """For a cotangent, which is waited for if it is in flight."""
        if dtensor.wraps_a_transfer(self.kind):
            return next(iter(self.parts.values())).resized(measure)
        parts = {k: x.resized(measure) if isinstance(x, Spec) else x for k, x in self.parts.items()}
        return attrs.evolve(self, extents=measure(self), parts=parts)

    def build(self, leaves: Iterator[Any], symbols: Symbols) -> Tensor:
        """It takes as many of `leaves` as it has."""
        if self.kind is None:
            return next(leaves)
        parts = {
            name: part.build(leaves, symbols) if isinstance(part, Spec) else part
            for name, part in self.parts.items()
        }
        return subclasses.unflatten(self.kind, parts, self.metadata, *self.extents(symbols))

    def take_apart(self, x: Any, symbols: Symbols) -> list[Tensor] | None:
        """The leaves of `x`, or None if it is not made like this. Strides may differ."""
        x = dtensor.arrived(x)
        if self.kind is None:
            fits = internals.has_plain_storage(x) and (x.dtype, x.device) == (
                self.dtype,
                self.device,
            )
            return [x] if fits and x.shape == self.extents(symbols)[0] else None
        if type(x) is not self.kind:
            return None
        parts, metadata = subclasses.flatten(x)
        if [*parts] != [*self.parts] or subclasses.comparable(x, metadata) != self.comparable:
            return None
        leaves: list[Tensor] = []
        for part, own in zip(parts.values(), self.parts.values(), strict=True):
            found = own.take_apart(part, symbols) if isinstance(own, Spec) else []
            if found is None or (not isinstance(own, Spec) and part != own):
                return None
            leaves += found
        return leaves

    def is_like(self, other: Any) -> bool:
        """Whether the two differ at most in their extents."""
        return (
            isinstance(other, Spec)
            and (self.kind, self.dtype, self.device) == (other.kind, other.dtype, other.device)
            and ([*self.parts], self.comparable) == ([*other.parts], other.comparable)
            and all(
                x.is_like(other.parts[name]) if isinstance(x, Spec) else x == other.parts[name]
                for name, x in self.parts.items()
            )
        )

    def carrier(self, symbols: Symbols) -> Tensor:
        """A leaf without data, which is there to be given a gradient of this shape."""
        shape, _ = self.extents(symbols)
        strides, options = (0,) * len(shape), {"dtype": self.dtype, "device": self.device}
        return torch.empty_strided(shape, strides, **options, requires_grad=True)
