"""The states of the random generators, and the ops by which backward repeats a random op."""

from collections.abc import Iterable

import torch
from xdsl.dialects.builtin import ModuleOp, UnitAttr

from fulgurite.dialects.torch.aten import Aten
from fulgurite.ir.errors import require
from fulgurite.ir.foreign import Foreign
from fulgurite.ir.op import Effect, Op
from fulgurite.ir.operator import operator
from fulgurite.ir.traits import ANYTHING, GENERATORS, resource_of
from fulgurite.ir.types import TapeType, TensorType
from fulgurite.ir.value import Value
from fulgurite.runtime.generators import GeneratorStates

_EAGER_RNG = "torch.eager_draws"


def generator_devices(ops: Iterable[Op]) -> list[torch.device]:
    """A custom op may use a generator too, without saying so."""
    others = (op for op in ops if isinstance(op.operator, Aten | Foreign))
    sampling = (op for op in others if resource_of(op) in (GENERATORS, ANYTHING))
    types = (type for op in sampling for type in op.result_types if isinstance(type, TensorType))
    return list(dict.fromkeys(type.device for type in types if type.device.type != "meta"))


def keep_eager_rng(module: ModuleOp) -> None:
    module.attributes[_EAGER_RNG] = UnitAttr()


def release_eager_rng(module: ModuleOp) -> None:
    module.attributes.pop(_EAGER_RNG, None)


def keeps_eager_rng(module: ModuleOp) -> bool:
    """Whether every random op has to stay the ATen call that it is."""
    return _EAGER_RNG in module.attributes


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
