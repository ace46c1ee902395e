"""A target of your own, which computes pointwise kernels with NumPy.

A package lists it in its `pyproject.toml`, and `default{target=numpy}` then uses it:

    [project.entry-points."fulgurite.targets"]
    numpy = "numpy_target:TARGET"
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from fulgurite import Op, Value
from fulgurite.targets import Kernel, KernelFunction, Target

FUNCTIONS = {
    "prim.add": np.add,
    "prim.mul": np.multiply,
    "prim.neg": np.negative,
    "prim.sin": np.sin,
    "prim.cos": np.cos,
}


class NumPy(Target):
    name = "numpy"
    device_type = "cpu"

    def can_fuse(self, op: Op) -> bool:
        is_symbolic = any(isinstance(x, Value) and not x.is_tensor for x in op.arguments)
        return op.name in FUNCTIONS and op.values[0].dtype == torch.float32 and not is_symbolic

    def build(self, kernels: Sequence[Kernel]) -> list[KernelFunction]:
        return [partial(run, kernel) for kernel in kernels]


def run(kernel: Kernel, symbols: Mapping[str, Any], *operands: torch.Tensor) -> list[torch.Tensor]:
    values = {x: operand.numpy() for x, operand in zip(kernel.body.args, operands, strict=True)}
    for op in kernel.body.ops:
        if isinstance(op, Op) and op.name in FUNCTIONS:
            arguments = (values[x.ssa] if isinstance(x, Value) else x for x in op.arguments)
            values[op.results[0]] = FUNCTIONS[op.name](*arguments)
    results = kernel.empty_results(symbols)
    for result, value in zip(results, kernel.results, strict=True):
        result.numpy()[...] = values[value]
    return results


TARGET = NumPy()
