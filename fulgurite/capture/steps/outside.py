"""Adds arguments and results to @main for what a step reads and writes outside of its graph."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from xdsl.ir import Block

from fulgurite import torch_internals as internals
from fulgurite.capture.inputs import Input, Symbols
from fulgurite.capture.recorder import Recorder
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.types import scalar_type, tensor_type
from fulgurite.ir.value import Value
from fulgurite.runtime.exchange import Exchange

# From the arguments of @main.
Fetch = Callable[[Sequence[Any]], Any]


def layout_of(x: Any) -> object:
    """All that a graph assumes of a tensor that it only computes with."""
    is_plain = type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided
    return is_plain and (x.shape, x.stride(), x.dtype, x.device)


class Outside:
    def __init__(
        self,
        recorder: Recorder,
        symbols: Symbols,
        inputs: list[Input],
        fakes: list[Any],
        examples: Sequence[Any],
    ) -> None:
        """It extends `inputs` and `fakes`, which have an item for each argument."""
        self._recorder, self._symbols, self._inputs = recorder, symbols, inputs
        self.fakes, self.examples = fakes, list(examples)
        self.exchange = Exchange()
        # The results that follow the graph's own.
        self.results: list[Tensor] = []
        self._conditions: list[Callable[[], bool]] = []
        self._owners: list[weakref.ref[Any]] = []

    def hold(self, owner: Any) -> Callable[[], Any]:
        """Dynamo keeps guards for good. No condition is asked once a held object is gone."""
        self._owners.append(held := weakref.ref(owner))
        return held

    def require(self, holds: Callable[[], bool], otherwise: str) -> None:
        """The graph is only for calls at which this is true. Conditions are asked in order."""
        with internals.on_real_tensors():
            if not holds():
                raise Unsupported(otherwise)
        self._conditions.append(holds)

    def keep(self, ask: Callable[[], object]) -> None:
        """The graph is only for calls at which this has its present answer."""
        with internals.on_real_tensors():
            answer = ask()
        self._conditions.append(lambda: ask() == answer)

    def guard(self) -> Callable[[], bool]:
        owners, conditions = self._owners, self._conditions
        return lambda: all(x() is not None for x in owners) and all(x() for x in conditions)

    def tensor(self, name: str, fetch: Fetch) -> Tensor:
        """The fake of a new argument. The caller has to guard its layout."""
        with internals.on_real_tensors():
            x = fetch(self.examples)
        if not internals.has_plain_storage(x):
            raise Unsupported(f"its {name} is no plain tensor")
        type = tensor_type(x.shape, x.dtype, x.device, x.requires_grad)
        value = self._add(Input(name, type, x.stride()), fetch, x)
        self.fakes.append(self._recorder.bind(value, x.stride()))
        return self.fakes[-1]

    def number(self, name: str, compute: Callable[[], Any]) -> Any:
        """A float that may change from call to call."""
        with internals.on_real_tensors():
            example = float(compute())
        symbol = self._symbols.new_float(example)
        self._recorder.builder.facts.set_hints(self._symbols.hints)
        described = Input(name, scalar_type(torch.float64, static=False), expression=symbol)
        value = self._add(described, lambda _: float(compute()), example)
        self.fakes.append(self._recorder.bind_scalar(value, symbol))
        return self.fakes[-1]

    def _add(self, described: Input, fetch: Fetch, example: Any) -> Value:
        block = self._recorder.builder.place
        assert isinstance(block, Block)
        self._inputs.append(described)
        self.examples.append(example)
        self.exchange.fetches.append(fetch)
        return Value(block.insert_arg(described.type, len(block.args)))

    def result(self, fake: Tensor) -> Callable[[Sequence[Any]], Tensor]:
        """Return a tensor too. This gives a function that finds it among the results."""
        exchange, index = self.exchange, len(self.results)
        self.results.append(fake)
        return lambda results: results[exchange.count + index]

    def afterwards(self, store: Callable[[Sequence[Any], list[Any]], object]) -> None:
        self.exchange.stores.append(store)
