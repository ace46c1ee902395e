"""The states of the random generators, and the ops by which backward repeats a draw."""

from collections import deque
from collections.abc import Iterable
from typing import Self

import attrs
import torch
from xdsl.dialects.builtin import ModuleOp, UnitAttr

from fulgurite import torch_internals as internals
from fulgurite.dialects.torch.aten import Aten, aten
from fulgurite.ir import functions
from fulgurite.ir.errors import require
from fulgurite.ir.op import Effect, Op, source_line
from fulgurite.ir.operator import operator
from fulgurite.ir.types import TapeType, TensorType
from fulgurite.ir.value import Value
from fulgurite.runtime.generators import GeneratorStates, state_of

_EAGER_RNG = "torch.eager_draws"
_FUSIBLE = tuple(map(aten, ("native_dropout", "rand", "rand_like")))
# More than the pieces into which a batch is ever cut.
_MAX_VISITS = 4096


def generator_devices(ops: Iterable[Op]) -> list[torch.device]:
    """A custom op may draw too, without saying so."""
    drawing = (op for op in ops if op.effect is not Effect.NONE and isinstance(op.operator, Aten))
    types = (type for op in drawing for type in op.result_types if isinstance(type, TensorType))
    return list(dict.fromkeys(type.device for type in types if type.device.type != "meta"))


def keep_eager_rng(module: ModuleOp) -> None:
    module.attributes[_EAGER_RNG] = UnitAttr()


def keeps_eager_rng(module: ModuleOp) -> bool:
    """Whether every random op has to stay the ATen call that it is."""
    return _EAGER_RNG in module.attributes


@attrs.frozen
class Site:
    """The first line of a module with a draw that could be fused, and so differ from eager's.

    Gradient caching runs a model without grad, restores the generator, and runs it with grad. Only
    the generator's state tells that second run from any other training step.
    """

    line: str
    device: torch.device

    @classmethod
    def of(cls, module: ModuleOp) -> Self | None:
        first = next((op for op in functions.bodies(module) if op.operator in _FUSIBLE), None)
        if first is None or first.values[0].device.type == "meta":
            return None
        return cls(source_line(first), first.values[0].device)

    def visit(self) -> None:
        """Note that eager's numbers are about to be drawn here."""
        _VISITS.setdefault(self, deque(maxlen=_MAX_VISITS)).append(self._state())

    def is_revisited(self) -> bool:
        return self in _VISITS and self._state() in _VISITS[self]

    def _state(self) -> int:
        with internals.without_dispatch_modes():
            return hash(tuple(state_of(self.device).view(torch.int32).tolist()))


_VISITS: dict[Site, deque[int]] = {}


@operator("torch.get_generator", lambda device: GeneratorStates([device]), effect=Effect.RANDOM)
def get_generator(device: torch.device) -> TapeType:
    """The present state of a device's generator."""
    require(isinstance(device, torch.device), f"needs a device, got {device}")
    return TapeType()


@operator("torch.set_generator", GeneratorStates.swap_in, effect=Effect.RANDOM)
def set_generator(state: Value) -> TapeType:
    """Put a generator into `state`, and give the state that it was in."""
    is_state = isinstance(state, Value) and isinstance(state.ssa.type, TapeType)
    require(is_state, f"needs the result of torch.get_generator, got {state}")
    return TapeType()
