"""What the compiler asks of nvFuser."""

import functools
import importlib
from collections.abc import Sequence

import torch

from fulgurite.dialects import low, nvfuser
from fulgurite.dialects.fusion import Kernel, label
from fulgurite.ir.literals import ENUM_NAMES
from fulgurite.ir.op import Op
from fulgurite.ir.types import TensorType
from fulgurite.lowering.nvfuser.convert import convert
from fulgurite.lowering.nvfuser.host import function_for
from fulgurite.lowering.nvfuser.plan import longest_row
from fulgurite.lowering.nvfuser.printer import definitions, print_definition
from fulgurite.runtime.nvfuser.script import script
from fulgurite.targets import KernelFunction, KernelPass, KernelRefused, Target

_MAX_DIMENSIONS = 8


@functools.cache
def _import_failure() -> str | None:
    """Cached, since a wheel made for another torch takes long to fail."""
    try:
        importlib.import_module("nvfuser_direct")
    except ImportError as error:
        return f'nvFuser cannot be imported ({error}); install it with pip install ".[nvfuser]"'
    return None


def _unsupported(op: Op) -> str | None:
    for type in (*op.operand_types, *op.result_types):
        if isinstance(type, TensorType) and type.dtype not in nvfuser.DATA_TYPES:
            return f"nvFuser has no {ENUM_NAMES[type.dtype]} tensors"
        if isinstance(type, TensorType) and len(type.shape) > _MAX_DIMENSIONS:
            return f"nvFuser takes at most {_MAX_DIMENSIONS} dimensions"
    return None


class NvFuser(Target):
    name = "nvfuser"
    device_type = "cuda"
    priority = 2
    passes = (KernelPass("convert-to-nvfuser", convert),)

    def missing(self) -> str | None:
        return _import_failure()

    def can_fuse(self, op: Op) -> bool:
        return _unsupported(op) is None

    def why_not(self, op: Op) -> str:
        return str(_unsupported(op))

    def longest_row(self, device: torch.device) -> int:
        return longest_row(device)

    def source(self, kernels: Sequence[Kernel]) -> str:
        functions: dict[str, str] = {}
        for kernel in kernels:
            for op in definitions(low.implementation(kernel, nvfuser.kernel)):
                name = f"{label(kernel.body)}_{len(functions)}"
                functions[name] = print_definition(op).function(name)
        return script(functions)

    def build(self, kernels: Sequence[Kernel]) -> Sequence[KernelFunction | KernelRefused]:
        return list(map(_built, kernels))


def _built(kernel: Kernel) -> KernelFunction | KernelRefused:
    try:
        return function_for(kernel)
    except KernelRefused as refusal:
        return refusal
