"""Has Dynamo take as symbols, from the first compilation on, sizes that are known to vary."""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch._dynamo.source import is_from_global_source
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import builder
from torch.fx.experimental.symbolic_shapes import DimDynamic

from fulgurite.torch_internals.faithful.patching import Correction, around


class Symbol(enum.Enum):
    OWN = DimDynamic.DYNAMIC
    # One symbol for all such sizes that are equal in this call.
    SHARED = DimDynamic.DUCK


class Varying(NamedTuple):
    # By the id of a tensor, and then by dimension.
    sizes: dict[int, Mapping[int, Symbol]]
    # The names of attributes that hold an int.
    counters: tuple[str, ...] = ()


def chooses_symbols() -> bool:
    """Whether the user has left it to Dynamo which sizes become symbols."""
    config = torch._dynamo.config
    return config.automatic_dynamic_shapes and config.assume_static_by_default


@contextlib.contextmanager
def expecting(find: Callable[[Mapping[str, Any]], Varying]) -> Iterator[None]:
    """Around the tracing of one frame, whose variables `find` is given.

    `mark_dynamic` would leave attributes on the caller's tensors, and guard them at each call.
    """
    # By their sources. They are kept, since they are known by their ids.
    detached: dict[Any, torch.Tensor] = {}

    @functools.cache
    def varying() -> Varying:
        frame = InstructionTranslator.current_tx()
        return find(frame.f_locals) if chooses_symbols() else Varying({})

    def make_fake(make: Any, x: Any, *args: Any, source: Any, **kwargs: Any) -> Any:
        # Dynamo would guard the sizes of a view's base, and the next call's may not have one.
        if getattr(source, "member", None) == "_base" and source.base in detached:
            return x
        if (dims := varying().sizes.get(id(x))) and x._is_view() and not x.requires_grad:
            detached[source] = x = x.detach()
            varying().sizes[id(x)] = dims
        return make(x, *args, source=source, **kwargs)

    def choose(by_history: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = by_history(x, *args, **kwargs)
        for dim, symbol in varying().sizes.get(id(x), {}).items():
            # Dynamo only warns about what it has learned by itself, unlike the marks of the user.
            is_marked = not getattr(chosen.constraint_sizes[dim], "warn_only", True)
            is_marked = is_marked or dim in getattr(x, "_dynamo_static_indices", ())
            if not is_marked and "UNBACKED" not in chosen.dynamic_sizes[dim].name:
                chosen.dynamic_sizes[dim], chosen.constraint_sizes[dim] = symbol.value, None
        return chosen

    def is_dynamic(is_listed: Any, name: str, *args: Any, **kwargs: Any) -> bool:
        return name.rpartition(".")[2] in varying().counters or is_listed(name, *args, **kwargs)

    with (
        around(builder, "wrap_to_fake_tensor_and_record", make_fake),
        around(builder, "_automatic_dynamic", choose),
        around(builder, "is_dynamic_source", is_dynamic),
    ):
        yield


def fixing_floats() -> Correction:
    """A global or a module's float becomes a symbol once it has changed, also with `dynamic=True`.

    Otherwise each layer would have its own symbol for `eps`, and no two would be alike.
    """
    return around(builder.VariableBuilder, "wrap_symfloat", _wrap_float)


def _wrap_float(wrap: Any, builder: Any, value: float) -> Any:
    config: Any = torch._dynamo.config
    is_a_modules = builder.source.guard_source.is_unspecialized_nn_module()
    if (
        not (is_a_modules or is_from_global_source(builder.source))
        or not config.automatic_dynamic_shapes
    ):
        return wrap(builder, value)
    with config.patch(assume_static_by_default=True):
        return wrap(builder, value)
