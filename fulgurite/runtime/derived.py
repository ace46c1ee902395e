"""Implements `torch.derive`: results that are kept until an operand changes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from fulgurite.runtime.functions import Function
from fulgurite.runtime.watching import Watch


class _Entry(NamedTuple):
    numbers: list[str]
    watches: Sequence[Watch]
    results: Sequence[Tensor]


class Derived:
    """`function` has to give tensors of its own, which no caller may then write to."""

    def __init__(self, function: Function, symbols: Collection[str]) -> None:
        self._function, self._symbols = function, sorted(symbols)
        # Equal layers may share one graph, and each has its own weights.
        self._entries: WeakKeyDictionary[UntypedStorage, _Entry] = WeakKeyDictionary()

    def __call__(self, symbols: Mapping[str, Any], *weights: Tensor) -> Sequence[Tensor]:
        numbers = [repr(symbols[name]) for name in self._symbols]  # -0.0 is not 0.0.
        old = self._entries.get(key := weights[0].untyped_storage())
        if old and old.numbers == numbers and all(map(Watch.is_unchanged, old.watches, weights)):
            return old.results
        # The results may later serve a call outside of inference mode.
        with torch.inference_mode(False), torch.no_grad():
            results = self._function(symbols, [x.detach() for x in weights])
            watches = map(Watch.renewed, old.watches, weights) if old else map(Watch, weights)
            self._entries[key] = _Entry(numbers, list(watches), results)
        for device in {y.device for y in results if y.is_cuda}:  # They may serve another stream.
            torch.cuda.current_stream(device).synchronize()
        return results
