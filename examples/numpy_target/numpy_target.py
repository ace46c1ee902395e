"""A target in a package of its own, which computes kernels with NumPy.

pip install examples/numpy_target
python -m fulgurite.conformance numpy
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from fulgurite import Op
from fulgurite.targets import Kernel, KernelFunction, Target

FUNCTIONS = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"exp": np.exp, "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "maximum": np.maximum},
    **{"broadcast": np.broadcast_to, "reshape": np.reshape, "permute": np.transpose},
    "sum": partial(np.sum, keepdims=True),
}


class NumPy(Target):
    name, device_type = "numpy", "cpu"

    def can_fuse(self, op: Op) -> bool:
        return op.name.removeprefix("prim.") in FUNCTIONS and op.values[0].dtype == torch.float32

    def build(self, kernels: Sequence[Kernel]) -> list[KernelFunction]:
        return [partial(run, kernel) for kernel in kernels]


@np.errstate(all="ignore")
def run(kernel: Kernel, symbols: Mapping[str, Any], *operands: Any) -> list[torch.Tensor]:
    arrays = [x.numpy(force=True) if isinstance(x, torch.Tensor) else x for x in operands]
    results = kernel.empty_results(symbols)
    for result, array in zip(results, kernel.evaluate(FUNCTIONS, symbols, arrays), strict=True):
        result.numpy()[...] = array
    return results


TARGET = NumPy()
