"""What the dialects define, by its name in the text. The parser and the verifier read it."""

from typing import TypeVar

from xdsl.ir import Attribute

AttributeClass = TypeVar("AttributeClass", bound=type[Attribute])

ATTRIBUTES: set[type[Attribute]] = set()
OURS = ("torch", "prim", "fusion", "mem", "loop", "nvfuser")


def require_free(name: str) -> None:
    """Passes tell our ops by their names, so no other dialect may use those."""
    if (prefix := name.partition(".")[0]) in (*OURS, "func"):
        raise ValueError(f"{name} needs a dialect's name of its own, since {prefix!r} is taken")


def register_attribute(cls: AttributeClass) -> AttributeClass:
    """Let modules hold a type or an attribute. It decorates an `irdl_attr_definition`."""
    ATTRIBUTES.add(cls)
    return cls
