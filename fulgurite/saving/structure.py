"""Nested arguments and results as JSON. A class's name there is only text, and is never looked up.

Each node has a `kind`. A container has `items`, and `keys` unless it is a sequence.
"""

import dataclasses
import functools
import itertools
import types
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fulgurite.frontend.calls import is_namedtuple
from fulgurite.ir.errors import Diagnostic
from fulgurite.ir.literals import DTYPES, ENUM_NAMES

Node = dict[str, Any]
# Makes a value, from whatever the leaves need.
Build = Callable[[Any], Any]
# Raises unless a value fits, and appends to the list what stands at the leaves.
Match = Callable[[Any, list[Any]], None]

_SEQUENCES = {"tuple": tuple, "list": list, "Size": torch.Size}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict}
_KINDS = {kind: name for name, kind in (_SEQUENCES | _MAPPINGS).items()}
# How to write and read each kind of constant. As text, a float keeps a NaN and the sign of a zero.
_CONSTANTS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    types.NoneType: (lambda _: None, lambda _: None),
    bool: (bool, bool),
    int: (int, int),
    str: (str, str),
    float: (repr, float),
    torch.dtype: (ENUM_NAMES.__getitem__, DTYPES.__getitem__),
    torch.device: (str, torch.device),
}
_READERS = {kind.__name__: read for kind, (_, read) in _CONSTANTS.items()}


class ModelOutput(OrderedDict[str, Any]):
    """Reads as Hugging Face's class does: by key, position or attribute, and without the Nones."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for key, value in dict(*args, **kwargs).items():
            vars(self)[key] = None
            if value is not None:
                self[key] = value

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        vars(self)[key] = value

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(map(super().__getitem__, self))


def _constant(x: Any) -> Node | None:
    known = _CONSTANTS.get(type(x))
    return known and {"kind": type(x).__name__, "value": known[0](x)}


def _parts(x: Any) -> tuple[str, Sequence[Any] | None, Sequence[Any]] | None:
    """The kind, keys and items of a container."""
    if (kind := _KINDS.get(type(x))) is not None:
        return (kind, [*x], [*x.values()]) if kind in _MAPPINGS else (kind, None, x)
    if is_namedtuple(x) and len(x) == len(x.__match_args__):
        return "namedtuple", list(x.__match_args__), x
    if not dataclasses.is_dataclass(x) or isinstance(x, type):
        return None
    fields = [field.name for field in dataclasses.fields(x)]
    if isinstance(x, dict) and any(base.__name__ == "ModelOutput" for base in type(x).__mro__):
        keys = list(dict.fromkeys([*x, *fields]))
        return "ModelOutput", keys, [x[key] if key in x else getattr(x, key) for key in keys]
    keys = list(dict.fromkeys([*fields, *getattr(x, "__dict__", ())]))
    return "dataclass", keys, [getattr(x, key) for key in keys]


def _places(kind: str, keys: Sequence[Any] | None, where: str) -> Any:
    if keys is None:
        return (f"{where}[{index}]" for index in itertools.count())
    return (f"{where}[{key!r}]" if kind in _MAPPINGS else f"{where}.{key}" for key in keys)


def describe(x: Any, where: str, leaf: Callable[[Any, str], Node]) -> Node:
    """`leaf` gets what is neither a container nor a constant, and its place, such as `args[0]`."""
    if (parts := _parts(x)) is None:
        return _constant(x) or leaf(x, where)
    kind, keys, items = parts
    node: Node = {"kind": kind} | ({} if type(x) in _KINDS else {"name": type(x).__name__})
    if keys is not None:
        node["keys"] = [describe(key, where, _refuse_key) for key in keys]
    pairs = zip(items, _places(kind, keys, where), strict=False)
    return node | {"items": [describe(item, place, leaf) for item, place in pairs]}


def _refuse_key(key: Any, where: str) -> Node:
    raise Diagnostic(f"{where} has a key that is no string or other constant")


def _keys(node: Node) -> list[Any] | None:
    if node["kind"] in _SEQUENCES:
        return None
    if len(node["keys"]) != len(node["items"]):
        raise ValueError("there is not one key for each item")
    return [builder(key, {}.__getitem__)(None) for key in node["keys"]]


def builder(node: Node, leaf: Callable[[Node], Build]) -> Build:
    if (kind := node["kind"]) in _READERS:
        value = _READERS[kind](node["value"])
        return lambda _: value
    if "items" not in node:
        return leaf(node)
    make, items = _maker(node), [builder(item, leaf) for item in node["items"]]
    return lambda given: make([item(given) for item in items])


def _maker(node: Node) -> Callable[[list[Any]], Any]:
    if (keys := _keys(node)) is None:
        return _SEQUENCES[node["kind"]]
    if node["kind"] == "namedtuple":
        return functools.partial(tuple.__new__, _namedtuple(node["name"], tuple(keys)))
    if node["kind"] == "dataclass":
        return lambda items: types.SimpleNamespace(**dict(zip(keys, items, strict=True)))
    kind = (_MAPPINGS | {"ModelOutput": ModelOutput})[node["kind"]]
    return lambda items: kind(zip(keys, items, strict=True))


@functools.cache
def _namedtuple(name: str, fields: tuple[str, ...]) -> type[tuple[Any, ...]]:
    """It takes only identifiers."""
    return namedtuple(name, fields, rename=True)  # pyright: ignore


def matcher(node: Node, where: str, leaf: Callable[[Node, str], None]) -> Match:
    """`leaf` hears at once of each leaf, in the order in which their values are appended."""
    kind = node["kind"]
    if kind in _READERS:
        wanted = repr(_READERS[kind](node["value"]))
        return lambda x, _: _require(_constant(x) == node, where, f"the constant {wanted}", x)
    if "items" not in node:
        leaf(node, where)
        return lambda x, found: found.append(x)
    keys = _keys(node)
    pairs = zip(node["items"], _places(kind, keys, where), strict=False)
    items = [matcher(item, place, leaf) for item, place in pairs]
    form = kind, repr(keys), len(items)

    def match(x: Any, found: list[Any]) -> None:
        parts = _parts(x)
        fits = parts is not None and (parts[0], repr(parts[1]), len(parts[2])) == form
        _require(fits, where, _container(kind, keys, items), x)
        for item, value in zip(items, parts[2], strict=True):  # pyright: ignore
            item(value, found)

    return match


def _container(kind: str, keys: Sequence[Any] | None, items: Sequence[Any]) -> str:
    return f"a {kind} of {len(items)}" if keys is None else f"a {kind} with {keys}, in this order"


def _require(fits: bool, where: str, wanted: str, x: Any) -> None:
    if not fits:
        raise ValueError(f"{where} must be {wanted}, as when it was saved; got {shown(x)}")


def shown(x: Any) -> str:
    if parts := _parts(x):
        return _container(*parts)
    return repr(x) if _constant(x) else f"a {type(x).__name__}"
