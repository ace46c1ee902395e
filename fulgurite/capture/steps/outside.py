"""Adds arguments and results to @main for what a step reads and writes outside of its graph."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from xdsl.ir import Block

from fulgurite import torch_internals as internals
from fulgurite.capture.inputs import Input, Symbols
from fulgurite.capture.recorder import Recorder
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.types import scalar_type, tensor_type
from fulgurite.ir.value import Value
from fulgurite.runtime.exchange import Exchange

# From the arguments of @main.
Fetch = Callable[[Sequence[Any]], Any]
# With its real value as a number's hint, a resumed run would miss the cache.
_HINT = 0.5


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
        self.recorder, self._symbols, self._inputs = recorder, symbols, inputs
        self.fakes, self.examples = fakes, list(examples)
        # The position of the first argument that it adds.
        self.first, self.exchange = len(examples), Exchange()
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

    def require_unread(self, find: Callable[[], Sequence[Any]]) -> None:
        """Python reads or writes these numbers, before the graph or after it."""
        given = {at: x for at, x in enumerate(self.examples[: self.first]) if isinstance(x, Tensor)}
        with internals.on_real_tensors():
            if reason := _why_shared(find, [*given], self.examples):
                raise Unsupported(reason)
        if numbers := [at for at, x in given.items() if x.numel() == 1 and x.is_floating_point()]:
            self.exchange.trials.append(functools.partial(_why_shared, find, numbers))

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
        self.fakes.append(self.recorder.bind(value, x.stride()))
        return self.fakes[-1]

    def number(self, name: str, compute: Callable[[], Any]) -> Value:
        """A float that may change from call to call."""
        with internals.on_real_tensors():
            example = float(compute())
        symbol = self._symbols.new_float(_HINT)
        self.recorder.builder.facts.set_hints(self._symbols.hints)
        described = Input(name, scalar_type(torch.float64, static=False), expression=symbol)
        value = self._add(described, lambda _: float(compute()), example)
        self.fakes.append(self.recorder.bind_scalar(value, symbol))
        return value

    def _add(self, described: Input, fetch: Fetch, example: Any) -> Value:
        block = self.recorder.builder.place
        assert isinstance(block, Block)
        self._inputs.append(described)
        self.examples.append(example)
        self.exchange.fetches.append(fetch)
        return Value(block.insert_arg(described.type, len(block.args)))

    def overwrite(self, fake: Tensor, value: Value) -> None:
        """As `copy_` does without grad."""
        self.recorder.slots.write(aten("copy_"), [fake], fake, value.to(fake.dtype), False)
        torch.autograd.graph.increment_version(fake)

    def result(self, fake: Tensor) -> Callable[[Sequence[Any]], Tensor]:
        """Return a tensor too. This gives a function that finds it among the results."""
        exchange, index = self.exchange, len(self.results)
        self.results.append(fake)
        return lambda results: results[exchange.count + index]

    def afterwards(self, store: Callable[[Sequence[Any], list[Any]], object]) -> None:
        self.exchange.stores.append(store)


def _why_shared(
    find: Callable[[], Sequence[Any]], positions: Sequence[int], arguments: Sequence[Any]
) -> str | None:
    places = {x.untyped_storage().data_ptr() for x in find() if isinstance(x, Tensor)}
    if any(arguments[at].untyped_storage().data_ptr() in places for at in positions):
        return "it computes with the tensor that is a learning rate or a count of steps"
    return None
