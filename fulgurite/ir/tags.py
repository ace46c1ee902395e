"""A user's own attributes on an op. Whatever replaces the op, or differentiates it, gets them."""

from collections.abc import Iterator, MutableMapping
from typing import Any

from xdsl.ir import Attribute, Operation

from fulgurite.ir.literals import LiteralAttr, is_literal

_OURS = ("torch.", "prim.", "fusion.", "mem.", "loop.", "nvfuser.")
_PREFIX = "user."


def own_attributes(op: Operation) -> tuple[tuple[str, Attribute], ...]:
    """Those that are of none of our dialects."""
    if not op.attributes:
        return ()
    # On an op of another dialect, a name without a dot is part of the op, as in MLIR.
    items = (item for item in op.attributes.items() if "." in item[0] or "args" in op.properties)
    return tuple(sorted(item for item in items if not item[0].startswith(_OURS)))


class Tags(MutableMapping[str, Any]):
    """The attributes `user.NAME` of an op, as Python values."""

    def __init__(self, op: Operation) -> None:
        self._attributes = op.attributes

    def __getitem__(self, name: str) -> Any:
        if (found := self._attributes.get(_PREFIX + name)) is None:
            raise KeyError(name)
        if isinstance(found, LiteralAttr):
            return found.data.value
        # Text written by hand may have one of MLIR's numbers or strings.
        return getattr(getattr(found, "value", found), "data", found)

    def __setitem__(self, name: str, value: Any) -> None:
        self._attributes[_PREFIX + name] = LiteralAttr.of(_as_literal(value))

    def __delitem__(self, name: str) -> None:
        del self._attributes[_PREFIX + name]

    def __iter__(self) -> Iterator[str]:
        return iter([key[len(_PREFIX) :] for key in self._attributes if key.startswith(_PREFIX)])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr(dict(self))


def _as_literal(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_as_literal, value))
    if not is_literal(value):
        raise TypeError(
            "a tag is printed with the IR, so it is a number, a string, a dtype, a device or a "
            f"list of those, got a {type(value).__name__}"
        )
    return value
