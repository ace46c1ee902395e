"""Records the calls whose sizes or numbers depend on data, and defines a symbol for each."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fulgurite import torch_internals as internals
from fulgurite.capture.functionalize.slots import Slot
from fulgurite.dialects.torch import scalars
from fulgurite.dialects.torch.aten import Aten, aten, operator_of, view
from fulgurite.dialects.torch.autograd import detach
from fulgurite.ir import sizes
from fulgurite.ir.definitions import define
from fulgurite.ir.errors import Undecided
from fulgurite.ir.literals import literal_key
from fulgurite.ir.op import Effect, producer
from fulgurite.ir.sizes import Size
from fulgurite.ir.value import Value
from fulgurite.runtime.functions import flatten, map_arguments
from fulgurite.torch_internals import unbacked
from fulgurite.torch_internals.gradients import storage_of

if TYPE_CHECKING:
    from fulgurite.capture.recorder import Recorder

# The ops that count, with a guess at the count for each element of the first operand.
_COUNTING = {
    **dict.fromkeys(("nonzero", "_unique", "_unique2", "unique_dim", "unique_consecutive"), 1 / 4),
    "bincount": 1 / 4,
    "repeat_interleave.Tensor": 2,
}
_GUESSED_NUMBER = 16
# How many ops deep two masks are compared, to find that they have one count.
_MAX_DEPTH = 4


class DataSymbols:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder, self._fakes = recorder, recorder.fakes
        self._shape_env = recorder.builder.facts
        # In the order of their definitions. With a formula, for one that is computed from others.
        self.symbols: dict[str, Size | None] = {}
        self._known: dict[Hashable, Any] = {}
        # The true positions of each mask that has been written through.
        self._written: dict[Hashable, list[Any]] = {}

    def for_rehearsal(self, func: Any, args: Any) -> Any:
        """The gradient of such a write reads through the mask, and has to find the same count."""
        if func is not aten("index.Tensor").overload:
            return args
        x, indices = args
        found = (self._written.get(_place_of(y), [y]) if _is_mask(y) else [y] for y in indices)
        return x, [index for some in found for index in some]

    def record(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The result of an ATen call that is handled here, or else NotImplemented."""
        if (handle := _handler(func)) is None:
            return NotImplemented
        called = operator_of(func)
        with self._recorder.builder:
            return handle(self, called, *called.bind(args, kwargs or {}))

    def _dispatch(self, name: str, *arguments: Any) -> Any:
        return self._recorder.__torch_dispatch__(aten(name).overload, (), arguments)

    def _new(self, letter: str, guess: float, formula: Size | None = None) -> Size:
        name = f"{letter}{len(self.symbols)}"
        self.symbols[name] = formula
        self._shape_env.set_hint(name, guess)
        return sizes.symbol(name)

    def require(self, relation: str, a: Size, b: Size) -> None:
        """For what has to hold, or else eager raises."""
        self._shape_env.check_at_run_time(condition := sizes.call(relation, a, b))
        self._fakes.take_as_true(condition)

    def _count(self, called: Aten, *arguments: Any) -> Any:
        if called.short_name == "repeat_interleave.Tensor" and arguments[1] is not None:
            return NotImplemented
        recorder, fakes = self._recorder, self._fakes
        key = self._key(called, arguments)
        if key in self._known:
            kind, slots = self._known[key]
            return kind([self._copy_of(*slot) for slot in slots])
        guess = max(int(fakes.hint(arguments[0].numel()) * _COUNTING[called.short_name]), 2)
        made: list[Size] = []

        def run() -> Any:
            unbacked.forget_counts(arguments)
            with fakes.counting(lambda: made.append(self._new("d", guess)) or made[-1]):
                return called.dispatch(*arguments)

        returned = recorder.run(called, arguments, run)
        slots = [recorder.slot(y) for y in flatten(returned)]
        for symbol in made:
            define(symbol, first := slots[0].read(), first.shape.index(symbol))
        kind = type(returned) if isinstance(returned, tuple) else operator.itemgetter(0)
        self._known[key] = kind, [(slot, slot.read()) for slot in slots]
        return returned

    def _copy_of(self, slot: Slot, value: Value) -> torch.Tensor:
        fake = self._fakes.tensor(slot.type, slot.strides)
        self._recorder.slots.add_owner(fake, value)
        return fake

    def _key(self, called: Aten, arguments: Sequence[Any]) -> Hashable:
        """The same for calls on equal values, such as a mask that is written out twice."""
        given = flatten(map_arguments(self._recorder.read, arguments))
        numbered = (_numbered(x, _MAX_DEPTH) if isinstance(x, Value) else x for x in given)
        return called, *numbered

    def _item(self, called: Aten, x: torch.Tensor) -> Any:
        if unbacked.is_constant(x) or x.is_complex():
            return NotImplemented
        if (key := self._key(called, [x])) not in self._known:
            value = view(detach(self._recorder.read(x)), ())
            if x.device.type != "cpu":
                value = aten("_to_copy")(value, device=torch.device("cpu"))
            is_float = x.is_floating_point()
            symbol = self._new("r", 1.0) if is_float else self._new("m", _GUESSED_NUMBER)
            define(symbol, scalars.item(value))
            number = self._fakes.number(symbol)
            self._known[key] = number != 0 if x.dtype is torch.bool else number
        return self._known[key]

    def computed(self, letter: str, formula: Size) -> Any:
        """A new symbol, which is evaluated here and once, and which PyTorch cannot look into."""
        formula = sizes.normalize(formula)
        if (key := (letter, formula)) not in self._known:
            guess = 1.0 if letter == "r" else _GUESSED_NUMBER
            if letter == "d":
                guess = max(self._shape_env.hint(formula), 2)
            symbol = self._new(letter, guess, formula)
            self._recorder.settle()
            define(symbol, scalars.size(formula))
            self._known[key] = self._fakes.number(symbol)
        return self._known[key]

    def _positions(self, x: torch.Tensor, indices: Sequence[Any]) -> list[Any]:
        """The indices, with each mask replaced by its true positions, as eager does."""
        found: list[Any] = []
        for index in indices:
            if not _is_mask(index):
                found.append(index)
                continue
            ours, theirs = (self._fakes.type(y).shape for y in (index, x))
            pairs = zip(ours, theirs[len(found) :], strict=False)
            fits = len(found) + index.ndim <= x.ndim and all(
                self._shape_env.equal(*p) for p in pairs
            )
            if not fits or index.dtype is not torch.bool or not index.ndim:
                raise Undecided("it is given a mask that may not fit")
            found += self._dispatch("unbind.int", self._dispatch("nonzero", index), 1)
        return found

    def _index(self, called: Aten, x: torch.Tensor, indices: Sequence[Any]) -> Any:
        if not any(map(_is_mask, indices)):
            return NotImplemented
        return self._dispatch("index.Tensor", x, self._positions(x, indices))

    def _masked_select(self, called: Aten, x: torch.Tensor, mask: torch.Tensor) -> Any:
        shape = torch.broadcast_shapes(x.shape, mask.shape) or (1,)
        x, mask = (self._dispatch("expand", y, shape) for y in (x, mask))
        return self._dispatch("index.Tensor", x, self._positions(x, [mask]))

    def _index_put(self, called: Aten, x: Any, indices: Any, values: Any, *rest: Any) -> Any:
        """The gradient of `values` needs the count. So does a check that they fit."""
        given = [index for index in indices if index is not None]
        shape = self._fakes.type(values).shape
        has_grad = values.requires_grad and torch.is_grad_enabled()
        if len(given) != 1 or not _is_mask(mask := given[0]):
            return NotImplemented
        if not (has_grad or sizes.depends_on_data(shape)) or not mask.ndim:
            return NotImplemented
        positions = self._positions(x, indices)
        first = next(dim for dim, index in enumerate(positions) if index is not None)
        self._written[_place_of(mask)] = positions[first : first + mask.ndim]
        count, after = self._fakes.size(positions[first].shape[0]), x.ndim - first - mask.ndim
        rows = shape[-after - 1] if len(shape) > after else 1
        if rows not in (1, count):
            if not self._shape_env.proves_at_most(2, rows):
                raise Undecided("it writes values that may or may not be broadcast")
            self.require("eq", count, rows)
        return self._dispatch(called.short_name, x, positions, values, *rest)

    def _select(self, called: Aten, x: torch.Tensor, dim: int, index: Any) -> Any:
        size, at = (self._fakes.size(n) for n in (x.shape[dim] if x.ndim else 0, index))
        if not sizes.depends_on_data((size, at)):
            return NotImplemented
        if sizes.depends_on_data(at) and not self._shape_env.proves_at_most(0, at):
            index = self.computed("d", _from_start(at, size))
            at = self._fakes.size(index)
        is_forward = sizes.depends_on_data(at) or self._shape_env.at_most(0, at)
        self.require("le", at + 1 if is_forward else -at, size)
        return self._recorder.run(called, [x, dim, index])

    def _slice(self, called: Aten, x: Any, dim: int, start: Any, stop: Any, step: Any) -> Any:
        """Bounds that may or may not be clamped become symbols, of which PyTorch is told enough."""
        size, first, last = map(self._fakes.size, (x.shape[dim] if x.ndim else 0, start, stop))
        is_to_the_end = last is None or (type(last) is int and last >= 2**62)
        first, last = first or 0, size if is_to_the_end else last
        if not sizes.depends_on_data((size, first, last)) or (first, last) == (0, size):
            return NotImplemented
        proves = self._shape_env.proves_at_most

        def clamped(at: Size) -> Size:
            if not proves(0, at):
                at = sizes.call("max", _from_start(at, size), 0)
            return at if proves(at, size) else sizes.call("min", at, size)

        first, last = clamped(first), clamped(last)
        length = last - first if proves(first, last) else sizes.call("max", last - first, 0)
        start, count = (
            self.computed("d", n) if sizes.depends_on_data(n) else self._fakes.number(n)
            for n in (first, length)
        )
        for bound in (start, start + count):
            if not proves(at := self._fakes.size(bound), size):
                self.require("le", at, size)
        return self._recorder.run(called, [x, dim, start, start + count, step])


@functools.cache
def _handler(func: internals.OpOverload) -> Callable[..., Any] | None:
    handlers = {
        **dict.fromkeys(_COUNTING, DataSymbols._count),
        **dict.fromkeys(("index_put", "index_put_", "_index_put_impl_"), DataSymbols._index_put),
        "_local_scalar_dense": DataSymbols._item,
        "index.Tensor": DataSymbols._index,
        "masked_select": DataSymbols._masked_select,
        "select.int": DataSymbols._select,
        "slice.Tensor": DataSymbols._slice,
    }
    return handlers.get(str(func).removeprefix("aten.").removesuffix(".default"))


def _is_mask(index: Any) -> bool:
    return isinstance(index, torch.Tensor) and index.dtype in (torch.bool, torch.uint8)


def _place_of(x: torch.Tensor) -> Hashable:
    """Autograd gives back another tensor than it has saved."""
    return storage_of(x), str((x.storage_offset(), x.shape, x.stride()))


def _from_start(index: Size, size: Size) -> Size:
    if not sizes.is_symbolic(index):
        return index + size if index < 0 else index
    return sizes.call("where", sizes.call("lt", index, 0), index + size, index)


def _numbered(value: Value, depth: int) -> Hashable:
    op = producer(value)
    if op is None or not depth or op.effect is not Effect.NONE or op.regions or not op.operands:
        is_constant = op is not None and op.operator is scalars.constant
        return literal_key(op.literals) if op is not None and is_constant else value
    operands = (_numbered(Value(x), depth - 1) for x in op.operands)
    return op.operator, literal_key(op.literals), op.values.index(value), *operands
