"""A module as text: parsing, printing, and the versions of the format."""

from fulgurite.dialects.text.parsing import MAX_CHARACTERS, TorchContext, parse_module
from fulgurite.dialects.text.printing import format_module

__all__ = ["MAX_CHARACTERS", "TorchContext", "format_module", "parse_module"]
