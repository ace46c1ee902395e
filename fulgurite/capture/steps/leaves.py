"""The `.grad` of each leaf, as the calls of a step change it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from fulgurite import torch_internals as internals
from fulgurite.capture.steps.outside import Outside, layout_of
from fulgurite.ir.errors import Unsupported
from fulgurite.torch_internals.training import parameters_of

Condition = Callable[[Tensor], bool]


@attrs.define(eq=False)
class Leaf:
    # Among the arguments. None if the graph does not take it, or has made it.
    position: int | None
    fake: Tensor | None
    # The real tensor, if an optimizer or a module of the step has it.
    held: Callable[[], Tensor] | None = None
    # Whether `grad` is known. The one before the call is taken only if it is read.
    is_known: bool = False
    grad: Tensor | None = None
    is_assigned: bool = False
    conditions: list[Condition] = attrs.Factory(list)

    def finder(self) -> Callable[[Sequence[Any]], Tensor]:
        """From the arguments of @main."""
        held, position = self.held, self.position
        return (lambda _: held()) if held else (lambda arguments: arguments[position])  # pyright: ignore


class Leaves:
    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        pairs = enumerate(zip(outside.fakes, outside.examples, strict=True))
        tensors = [(index, fake, x) for index, (fake, x) in pairs if isinstance(fake, Tensor)]
        self._of_fake = {id(fake): Leaf(index, fake) for index, fake, _ in tensors}
        self._of_real = {id(x): self._of_fake[id(fake)] for _, fake, x in tensors}
        self._owners: set[int] = set()

    def of(self, fake: Tensor) -> Leaf:
        if not fake.is_leaf:
            raise Unsupported("it uses the .grad of a tensor that is no leaf")
        return self._of_fake.setdefault(id(fake), Leaf(None, fake, is_known=True))

    def is_new_with_grad(self, fake: Any) -> bool:
        """Whether the graph has made it, and has given it a `.grad`."""
        leaf = self._of_fake.get(id(fake))
        return leaf is not None and leaf.position is None and leaf.grad is not None

    def of_owner(self, owner: Any) -> list[Leaf]:
        """The parameters of an optimizer or a module."""
        outside, held = self._outside, self._outside.hold(owner)
        if id(owner) not in self._owners:
            self._owners.add(id(owner))
            outside.keep(lambda: list(map(id, parameters_of(held()))))
        return list(map(self.of_parameter, parameters_of(owner)))

    def of_parameter(self, parameter: Tensor) -> Leaf:
        leaf = self._of_real.setdefault(id(parameter), Leaf(None, None))
        leaf.held = leaf.held or self._outside.hold(parameter)
        return leaf

    def value(self, leaf: Leaf) -> Tensor:
        if leaf.fake is None:
            leaf.fake = self._outside.tensor("parameter", leaf.finder())
            self.keep(leaf, lambda x: (layout_of(x), x.requires_grad))
        return leaf.fake

    def real(self, leaf: Leaf) -> Tensor:
        return leaf.finder()(self._outside.examples)

    def keep(self, leaf: Leaf, ask: Callable[[Tensor], object]) -> None:
        """The graph is only for calls at which the real tensor gives the same answer."""
        with internals.on_real_tensors():
            answer = ask(self.real(leaf))
        leaf.conditions.append(lambda x: ask(x) == answer)

    def grad(self, leaf: Leaf) -> Tensor | None:
        if not leaf.is_known:
            leaf.is_known, find = True, leaf.finder()
            self.keep(leaf, _kind_of_grad)
            if (real := self.real(leaf).grad) is not None:
                if real.requires_grad or not _is_static(leaf.fake):
                    raise Unsupported("a .grad has a history, or a size that changes")
                leaf.grad = self._outside.tensor("grad", lambda arguments: find(arguments).grad)
        return leaf.grad

    def assign(self, leaf: Leaf, grad: Tensor | None) -> None:
        if grad is not None:
            own = self.value(leaf)
            if (grad.shape, grad.dtype, grad.device) != (own.shape, own.dtype, own.device):
                raise Unsupported("it assigns a .grad of another type than its tensor's")
        leaf.is_known, leaf.is_assigned, leaf.grad = True, True, grad

    @torch.no_grad()
    def accumulate(self, leaf: Leaf, partial: Tensor) -> None:
        if (grad := self.grad(leaf)) is not None:
            grad.add_(partial)
            return
        # A gradient gets the strides of its leaf, unless those have gaps or overlap.
        own, recorder = self.value(leaf), self._outside.recorder
        with recorder.rehearsing():
            grad = torch.empty_like(own)
            grad = grad if grad.stride() == own.stride() else own.new_empty(own.shape)
        recorder.slots.add_owner(grad, recorder.read(partial))
        self.assign(leaf, grad)

    @torch.no_grad()
    def zero(self, leaves: Sequence[Leaf], to_none: bool) -> None:
        for leaf in leaves:
            if to_none:
                self.assign(leaf, None)
            elif (grad := self.grad(leaf)) is not None:
                if grad.requires_grad:
                    raise Unsupported("zero_grad detaches a .grad that has a history")
                grad.zero_()

    def finish(self) -> dict[int, Condition]:
        """Store the gradients. This gives the condition on each argument that has one."""
        outside, found = self._outside, dict[int, Condition]()
        parameters = {key for key, leaf in self._of_real.items() if leaf.held}
        for leaf in self._of_real.values():
            if leaf.is_assigned:
                new = None if leaf.grad is None else outside.result(leaf.grad)
                outside.afterwards(functools.partial(_store, leaf.finder(), new))
            if (held := leaf.held) and leaf.position is None:
                holds = functools.partial(_all_hold, leaf.conditions)
                outside.require(lambda held=held, holds=holds: holds(held()), "a leaf has changed")
            elif leaf.position is not None and (held or leaf.is_known):
                # Whether one of those has an input must not change.
                same = (lambda x, held=held: x is held()) if held else None
                conditions = [same or (lambda x: id(x) not in parameters), *leaf.conditions]
                found[leaf.position] = functools.partial(_all_hold, conditions)
        return found


def _all_hold(conditions: Sequence[Condition], x: Tensor) -> bool:
    return all(holds(x) for holds in conditions)


def _kind_of_grad(x: Tensor) -> object:
    return (grad := x.grad) is not None and (layout_of(grad), grad.requires_grad)


def _is_static(fake: Tensor | None) -> bool:
    return fake is None or all(isinstance(size, int) for size in fake.shape)


def _store(find_leaf: Any, find_grad: Any, arguments: Sequence[Any], results: Any) -> None:
    find_leaf(arguments).grad = find_grad and find_grad(results)
