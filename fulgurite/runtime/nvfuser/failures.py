"""Tells nvFuser's refusals from other errors, and shortens them."""

import re
import textwrap

import torch

from fulgurite.runtime.launchers import FATAL_CUDA_ERRORS

# What C++ exceptions become. A `TypeError` or `NameError` would mean that the source is wrong.
NVFUSER_ERRORS = (RuntimeError, ValueError, IndexError)

_OUT_OF_MEMORY = re.compile(r"out of memory|CUDA_ERROR_OUT_OF_MEMORY")
_STACK = re.compile(r"^(Exception raised from|frame #\d).*", re.MULTILINE)
_PREAMBLE = re.compile(r"INTERNAL ASSERT FAILED at .*?issues\.")


def reason_for(error: Exception) -> str:
    """Why nvFuser refused, in one line. Raises an error that ATen would meet as well."""
    message = _PREAMBLE.sub("", _STACK.sub("", str(error))).strip()
    if isinstance(error, torch.OutOfMemoryError) or FATAL_CUDA_ERRORS.search(message):
        raise error
    if _OUT_OF_MEMORY.search(message):
        # nvFuser's bindings do not keep the class of PyTorch's exceptions.
        raise torch.OutOfMemoryError(message) from None
    # A failure of the CUDA compiler comes after the whole source of the kernel.
    start = max(message.find("CUDA NVRTC compile error"), 0)
    return textwrap.shorten(message[start:], 300) or type(error).__name__
