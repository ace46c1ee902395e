"""Standalone scripts that need only nvFuser."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

IMPORTS = "from nvfuser_direct import DataType, FusionDefinition\n"
# A product that is fused into a sum in one kernel and not in another would round differently,
# and backward compares what it recomputes with what forward saved.
DISABLED = ["fma"]

_BUILD_ALL = """\
if __name__ == "__main__":
    for define in DEFINITIONS:
        with FusionDefinition() as fd:
            define(fd)
        print("built", define.__name__)
"""


def script(functions: Mapping[str, str]) -> str:
    """Given the source of each by name, builds every definition when run. That takes no GPU."""
    listed = "".join(f"    {name},\n" for name in functions)
    return "\n\n".join((IMPORTS, *functions.values(), f"DEFINITIONS = [\n{listed}]\n", _BUILD_ALL))


def reproducer(name: str, source: str, inputs: Sequence[Any], device: torch.device) -> str:
    """Also executes the definition, on tensors laid out like `inputs`."""
    listed = "".join(f"        {_example(value)},\n" for value in inputs)
    call = f"fd.execute(inputs, device={device.index}, _disable_options={DISABLED})"
    return f"import torch\n{script({name: source})}    inputs = [\n{listed}    ]\n    {call}\n"


def _example(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return f'float("{value}")' if isinstance(value, float) else repr(value)
    length = value.untyped_storage().nbytes() // value.element_size()
    layout = f"{list(value.shape)}, {list(value.stride())}, {value.storage_offset()}"
    memory = f'torch.zeros({length}, dtype={value.dtype}, device="{value.device}")'
    return f"{memory}.as_strided({layout})"
