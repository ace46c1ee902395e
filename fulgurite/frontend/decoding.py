"""What is known beforehand of a Hugging Face model that decodes, so that it compiles only once."""

import sys
from collections.abc import Iterator, Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from fulgurite.torch_internals.varying import Symbol, Varying

PREFILL = (
    "generate() reads each prompt only once, which does not repay a compilation; "
    "fallback=False compiles that call too"
)


def is_generate(method: MethodType) -> bool:
    mixin = _class("transformers.generation.utils", "GenerationMixin")
    return method.__name__ == "generate" and isinstance(method.__self__, mixin)


class Prefill:
    """Tells which calls of one `generate()` come before its steps become alike."""

    def __init__(self) -> None:
        self._tokens = 0

    def includes(self, kwargs: Mapping[str, Any]) -> bool:
        # Dynamo takes a size of 1 as a constant, so a cache of one token needs its own graph.
        if self._tokens >= 2:
            return False
        given: Any = map(kwargs.get, ("decoder_input_ids", "input_ids", "inputs_embeds"))
        self._tokens += next((x.shape[1] for x in given if getattr(x, "ndim", 0) > 1), 2)
        return True


def what_varies(variables: Mapping[str, Any]) -> Varying:
    """In a frame that is given a cache of keys and values: the batch size, and every length."""
    cache = _class("transformers.cache_utils", "Cache")
    if not cache or torch.is_grad_enabled():
        return Varying({})
    holders = cache, _class("transformers.cache_utils", "CacheLayerMixin")
    found = list(_contents("", dict(variables), holders, set()))
    if not any(isinstance(x, cache) for _, x in found):
        return Varying({})
    sizes = {id(x): _varying_dims(name, x) for name, x in found if type(x) is Tensor and x.ndim}
    return Varying(sizes, ("cumulative_length", "cumulative_length_int"))


def _varying_dims(name: str, x: Tensor) -> Mapping[int, Symbol]:
    if "mask" in name or not x.is_floating_point():
        return dict.fromkeys(range(x.ndim), Symbol.OWN)
    # With one symbol for the lengths of all layers, the layers share their kernels.
    return {0: Symbol.OWN, x.ndim - 2: Symbol.SHARED} if x.ndim > 2 else {}


def _contents(name: str, x: Any, holders: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """An object and all that is inside of it, each with the keys that lead there."""
    if id(x) in seen:
        return
    seen.add(id(x))
    yield name, x
    members = vars(x) if isinstance(x, holders) else x
    if isinstance(members, dict):
        for key, member in members.items():
            yield from _contents(f"{name}.{key}", member, holders, seen)
    elif isinstance(members, list | tuple):
        for member in members:
            yield from _contents(name, member, holders, seen)


def _class(module: str, name: str) -> Any:
    """For `isinstance`. Nothing is of a class whose module has not been imported."""
    return getattr(sys.modules.get(module), name, ())
