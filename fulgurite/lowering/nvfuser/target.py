"""What the compiler asks of nvFuser."""

import functools
import importlib
from collections.abc import Sequence

import torch

from fulgurite.dialects.fusion import Kernel, label
from fulgurite.ir.literals import ENUM_NAMES
from fulgurite.ir.op import Op
from fulgurite.ir.types import TensorType
from fulgurite.lowering.nvfuser.definition import define
from fulgurite.lowering.nvfuser.host import kernel_for
from fulgurite.lowering.nvfuser.plan import longest_row, plan
from fulgurite.lowering.nvfuser.script import script
from fulgurite.lowering.nvfuser.writer import DATA_TYPES
from fulgurite.targets import KernelFunction, KernelRefused, Target

_MAX_DIMENSIONS = 8


@functools.cache
def _import_failure() -> str | None:
    """Cached, since a wheel made for another torch takes long to fail."""
    try:
        importlib.import_module("nvfuser_direct")
    except ImportError as error:
        return f'nvFuser cannot be imported ({error}); install it with pip install ".[nvfuser]"'
    return None


class NvFuser(Target):
    name = "nvfuser"
    device_type = "cuda"

    def missing(self) -> str | None:
        return _import_failure()

    def refusal(self, op: Op) -> str | None:
        for type in (*op.operand_types, *op.result_types):
            if isinstance(type, TensorType) and type.dtype not in DATA_TYPES:
                return f"nvFuser has no {ENUM_NAMES[type.dtype]} tensors"
            if isinstance(type, TensorType) and len(type.shape) > _MAX_DIMENSIONS:
                return f"nvFuser takes at most {_MAX_DIMENSIONS} dimensions"
        return None

    def longest_row(self, device: torch.device) -> int:
        return longest_row(device)

    def source(self, regions: Sequence[Kernel]) -> str:
        found = [(label(region.body), each) for region in regions for each in define(plan(region))]
        named = {f"{name}_{at}": each for at, (name, each) in enumerate(found)}
        return script({name: each.function(name) for name, each in named.items()})

    def build(self, regions: Sequence[Kernel]) -> Sequence[KernelFunction | KernelRefused]:
        return [_kernel(region) for region in regions]


def _kernel(region: Kernel) -> KernelFunction | KernelRefused:
    try:
        return kernel_for(region)
    except KernelRefused as refusal:
        return refusal
