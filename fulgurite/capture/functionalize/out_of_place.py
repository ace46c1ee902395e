"""The out-of-place variant of an op that writes to an argument: `add` for `add_` and `add.out`."""

import functools
from typing import Any

import torch

from fulgurite import torch_internals as internals
from fulgurite.dialects.torch.aten import Aten, operator_of
from fulgurite.ir.op import Effect


def _signature(overload: internals.OpOverload, skipped: tuple[int, ...] = ()) -> list[Any]:
    arguments = enumerate(internals.schema(overload).arguments)
    return [(a.name, str(a.type)) for index, a in arguments if index not in skipped]


def out_positions(operator: Aten) -> tuple[int, ...]:
    """The arguments that only receive results."""
    return tuple(index for index in operator.written if index >= operator.first_keyword)


@functools.cache
def out_of_place_variant(operator: Aten) -> Aten | None:
    """The op that returns what `operator` writes. Without one, `operator` writes to copies."""
    overload, outs = operator.overload, out_positions(operator)
    name = overload.overloadpacket.__name__
    in_place = name.endswith("_") and operator.written == (0,)
    # `copy` has no gradient, and a random variant need not sample the same numbers.
    unsafe = name == "copy_" or operator.effect is not Effect.NONE
    if overload.namespace != "aten" or unsafe or not (in_place or outs == operator.written):
        return None
    if name.startswith("__i"):
        name = f"__{name.removeprefix('__i')}"
    elif in_place:
        name = name.removesuffix("_")
    packet: Any = getattr(torch.ops.aten, name, None)
    if not packet:
        return None
    for overload_name in packet.overloads():
        candidate = getattr(packet, overload_name)
        schema = internals.schema(candidate)
        returns_tensors = all("Tensor" in str(result.type) for result in schema.returns)
        fits = _signature(candidate) == _signature(overload, outs)
        if fits and returns_tensors and not schema.is_mutable:
            return operator_of(candidate)
    return None
