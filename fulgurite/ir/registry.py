"""What the dialects define, by its name in the text. The parser and the verifier read it."""

from typing import TypeVar

from xdsl.ir import Attribute, TypeAttribute

AttributeClass = TypeVar("AttributeClass", bound=type[Attribute])

ATTRIBUTES: set[type[Attribute]] = set()


def register_attribute(cls: AttributeClass) -> AttributeClass:
    """Let modules hold a type or an attribute. It decorates an `irdl_attr_definition`."""
    ATTRIBUTES.add(cls)
    return cls


def is_registered_type(attribute: Attribute) -> bool:
    return isinstance(attribute, TypeAttribute) and type(attribute) in ATTRIBUTES
