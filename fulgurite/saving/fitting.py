"""Checks a call of a loaded program, in place of Dynamo's guards."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from xdsl.context import Context
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError

from fulgurite import torch_internals as internals
from fulgurite.frontend.calls import present_settings
from fulgurite.ir import sizes
from fulgurite.ir.literals import DTYPES, parse_size
from fulgurite.saving import structure
from fulgurite.saving.structure import Node, shown
from fulgurite.torch_internals import inspection

Symbols = dict[str, Any]
_AS_SAVED = "as when it was saved"


def read_size(stored: int | str) -> sizes.Size:
    """Only what the IR takes for a size ever becomes Python."""
    if type(stored) is int:
        return stored
    try:
        return parse_size(Parser(Context(), stored))  # pyright: ignore[reportArgumentType]
    except ParseError as error:
        raise ValueError(f"{error.msg}, in {stored!r}") from None


def require_settings(saved: Mapping[str, Any]) -> None:
    present = present_settings()
    for name, then in saved.items():
        if (now := present[name]) != then:
            raise ValueError(f"{name} must be {_setting(then)}, {_AS_SAVED}; got {_setting(now)}")
    is_watched = internals.dispatch_modes_active() or inspection.function_modes_active()
    if is_watched or internals.in_transform() or torch.jit.is_tracing():
        raise ValueError(
            "a loaded program cannot run under a torch.func transform, forward-mode "
            "differentiation, a dispatch or function mode, or a tracer"
        )


def _setting(value: Any) -> str:
    return "on" if value is True else str(value or "off")


def traits_of(x: Any) -> object:
    """All of a value that the checks look at, besides its identity."""
    if not isinstance(x, Tensor) or not internals.has_plain_storage(x):
        return type(x), x.hex() if type(x) is float else x if type(x) is int else None
    return x.shape, x.stride(), x.dtype, x.device, x.requires_grad


def attribute_of(x: Tensor, name: str) -> bool:
    """Whether it is set: true, or there at all."""
    if name == inspection.CLASS:
        return isinstance(x, torch.nn.Parameter)
    if name not in inspection.AUTOGRAD_STATE:
        return name in vars(x)
    return isinstance(value := getattr(x, name), Tensor) or bool(value)


def require_attributes(x: Any, saved: Mapping[str, bool], where: str) -> None:
    for name, then in saved.items() if isinstance(x, Tensor) else ():
        if attribute_of(x, name) != then:
            state = "set" if then else "unset"
            if name == inspection.CLASS:
                state = "Parameter" if then else "Tensor"
            raise ValueError(f"{where}.{name} must be {state}, {_AS_SAVED}; the program reads it")


class Expected:
    """A tensor or a number that changes, as an entry of `inputs` or `weights` describes it."""

    def __init__(self, node: Node, where: str) -> None:
        self._type, self.where = node.get("type", "tensor"), where
        self._extents: list[sizes.Size] = []
        if self._type == "tensor":
            self._shape, self._strides = (
                list(map(read_size, node[x])) for x in ("shape", "strides")
            )
            self._extents = [*self._shape, *self._strides]
            self._traits = {
                "dtype": DTYPES[node["dtype"]],
                "device": torch.device(node["device"]),
                "requires_grad": node["requires_grad"],
                "ndim": len(self._shape),
            }
        elif self._type != "unread":
            self._class = {"int": int, "float": float}[self._type]
            self._extents = [read_size(node["value"])]

    def _require(self, fits: object, wanted: str, got: object) -> None:
        if not fits:
            raise ValueError(f"{self.where} must {wanted}, {_AS_SAVED}; got {got}")

    def bind(self, x: Any, symbols: Symbols) -> None:
        """Check its kind, and give its sizes to the symbols that have no value yet."""
        if self._type in ("int", "float"):
            self._require(type(x) is self._class, f"be of type {self._type}", shown(x))
            is_plain = -(2**63) <= x < 2**63 if type(x) is int else not math.isnan(x)
            self._require(is_plain, "be a number of 64 bits", x)
            values = [x]
        else:
            is_plain = isinstance(x, Tensor) and internals.has_plain_storage(x)
            self._require(is_plain, "be a plain, dense tensor", shown(x))
            if self._type == "unread":
                return
            for name, wanted in self._traits.items():
                self._require(getattr(x, name) == wanted, f"have {name}={wanted}", getattr(x, name))
            values = [*x.shape, *x.stride()]
        for size, value in zip(self._extents, values, strict=True):
            if sizes.is_symbolic(size) and size.is_Symbol:
                symbols.setdefault(size.name, value)

    def check(self, x: Any, symbols: Symbols) -> None:
        if self._type == "tensor":
            shape, strides = sizes.evaluator([self._shape, self._strides])(symbols)
            stated = sizes.format_shape(self._shape) + _values_in(self._shape, symbols)
            self._require(x.shape == shape, f"have the shape {stated}", list(x.shape))
            steps = zip(shape, strides, x.stride(), strict=True)
            fits = all(size <= 1 or a == b for size, a, b in steps) or not x.numel()
            self._require(fits, f"have the strides {list(strides)}", list(x.stride()))
        elif self._extents:
            fits = sizes.evaluate(self._extents[0], symbols) == x
            stated = sizes.format_size(self._extents[0]) + _values_in(self._extents, symbols)
            self._require(fits, f"be {stated}", x)


def _values_in(extents: Sequence[sizes.Size], symbols: Symbols) -> str:
    values = ", ".join(f"{name} = {symbols[name]}" for name in sorted(sizes.symbols_in(extents)))
    return f" with {values}" if values else ""


class Inputs:
    """The arguments that a program takes."""

    def __init__(self, program: Node) -> None:
        # The entry of `inputs` and the place of each leaf, in order.
        self._leaves: list[tuple[int, str]] = []

        def leaf(node: Node, where: str) -> None:
            self._leaves.append((node["index"], where))

        self._matches = [structure.matcher(program[x], x, leaf) for x in ("args", "kwargs")]
        keys = [key["value"] for key in program["kwargs"]["keys"]]
        self._keywords = dict.fromkeys(keys) if program["any_keyword_order"] else None
        places = dict(reversed(self._leaves))
        self.expected = [Expected(x, places[index]) for index, x in enumerate(program["inputs"])]
        self._conditions = list(map(read_size, program["conditions"]))

    def of_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """One for each entry of `inputs`. Raises unless the structure and the constants fit."""
        if self._keywords is not None and kwargs.keys() == self._keywords.keys():
            kwargs = {key: kwargs[key] for key in self._keywords}
        found: list[Any] = []
        for match, given in zip(self._matches, (args, kwargs), strict=True):
            match(given, found)
        inputs: dict[int, Any] = {}
        for (index, where), x in zip(self._leaves, found, strict=True):
            if inputs.setdefault(index, x) is not x:
                first = self.expected[index].where
                raise ValueError(f"{where} must be the same tensor as {first}, {_AS_SAVED}")
        return [inputs[index] for index in range(len(self.expected))]

    def symbols(self, inputs: Sequence[Any]) -> Symbols:
        """Raises unless the types and sizes fit."""
        symbols: Symbols = {}
        for step in (Expected.bind, Expected.check):
            for expected, x in zip(self.expected, inputs, strict=True):
                step(expected, x, symbols)
        for condition in self._conditions:
            if not _holds(sizes.evaluator(condition), symbols):
                raise ValueError(
                    f"the saved program assumes {sizes.format_size(condition)}, got {symbols}"
                )
        return symbols


def _holds(condition: Callable[[Symbols], Any], symbols: Symbols) -> bool:
    try:
        return bool(condition(symbols))
    except (ArithmeticError, ValueError):  # It divides by a size that another condition rules out.
        return False


def require_distinct(values: Sequence[Any], expected: Sequence[Expected]) -> None:
    """The model's code may have asked whether two tensors are one."""
    first: dict[int, Expected] = {}
    for x, own in zip(values, expected, strict=True):
        if isinstance(x, Tensor) and (other := first.setdefault(id(x), own)) is not own:
            raise ValueError(
                f"{other.where} and {own.where} must be two tensors, {_AS_SAVED}; pass a clone"
            )
