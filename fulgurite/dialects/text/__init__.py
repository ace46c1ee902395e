"""A module as text: parsing, printing, and the versions of the format."""

from fulgurite.dialects.text.context import TorchContext, register_dialect
from fulgurite.dialects.text.parsing import MAX_CHARACTERS, parse_module
from fulgurite.dialects.text.printing import format_module

__all__ = ["MAX_CHARACTERS", "TorchContext", "format_module", "parse_module", "register_dialect"]
