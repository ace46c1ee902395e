"""An MLIR-style compiler for PyTorch: `lower(model).run_passes("default")`."""

import importlib
import time
from typing import TYPE_CHECKING, Any

from fulgurite.runtime.garbage import importing

if TYPE_CHECKING:
    from fulgurite import analysis, passes
    from fulgurite.capture.emitting import emit
    from fulgurite.checking import Checker
    from fulgurite.dialects import prim
    from fulgurite.dialects.text import format_module, parse_module, register_dialect
    from fulgurite.dialects.torch.aten import aten
    from fulgurite.dialects.torch.custom.definitions import define_op
    from fulgurite.dialects.torch.custom.kernels import kernel_op
    from fulgurite.dialects.torch.decompositions import decomposition
    from fulgurite.explain import Explanation, analyze, explain
    from fulgurite.exporting import Exported, to_stablehlo
    from fulgurite.frontend.fallbacks import FellBack
    from fulgurite.integrations import register_with_accelerate, register_with_lightning
    from fulgurite.ir.builder import Builder
    from fulgurite.ir.contracts import Property
    from fulgurite.ir.errors import CheckFailed, Diagnostic, InvalidIR, PassFailed
    from fulgurite.ir.op import Op, producer
    from fulgurite.ir.remarks import remark
    from fulgurite.ir.rewrite import replace
    from fulgurite.ir.types import TensorType
    from fulgurite.ir.value import Value
    from fulgurite.passes.arguments import Argument, argument_of, arguments
    from fulgurite.passes.editing import ops, users
    from fulgurite.passes.saved_tensors import SavedTensor, saved_tensors
    from fulgurite.passes.weights import constant, derive, parameter
    from fulgurite.pipelines import insert_pass, run_pipeline
    from fulgurite.pipelines.decorators import module_pass, pattern, rewrite
    from fulgurite.pipelines.executable import Executable
    from fulgurite.pipelines.rules import batching, gradient, tangent
    from fulgurite.program import Program, lower
    from fulgurite.saving import load

__all__ = [
    "Argument",
    "Builder",
    "CheckFailed",
    "Checker",
    "Diagnostic",
    "Executable",
    "Explanation",
    "Exported",
    "FellBack",
    "InvalidIR",
    "Op",
    "PassFailed",
    "Program",
    "Property",
    "SavedTensor",
    "TensorType",
    "Value",
    "analysis",
    "analyze",
    "argument_of",
    "arguments",
    "aten",
    "batching",
    "constant",
    "decomposition",
    "define_op",
    "derive",
    "emit",
    "explain",
    "format_module",
    "gradient",
    "insert_pass",
    "kernel_op",
    "load",
    "lower",
    "module_pass",
    "ops",
    "parameter",
    "parse_module",
    "passes",
    "pattern",
    "prim",
    "producer",
    "register_dialect",
    "register_with_accelerate",
    "register_with_lightning",
    "remark",
    "replace",
    "rewrite",
    "run_pipeline",
    "saved_tensors",
    "tangent",
    "to_stablehlo",
    "users",
]  # fmt: skip

# Source that has changed since then may not be the code that runs.
_IMPORTED_AT = time.time_ns()

# Loaded on first use, so that `ir-opt --help` does not wait for torch.
_HOMES = {
    "capture.emitting": ("emit",),
    "checking": ("Checker",),
    "dialects": ("prim",),
    "dialects.text": ("format_module", "parse_module", "register_dialect"),
    "dialects.torch.aten": ("aten",),
    "exporting": ("Exported", "to_stablehlo"),
    "explain": ("Explanation", "analyze"),
    "passes.editing": ("ops", "users"),
    "passes.arguments": ("Argument", "argument_of", "arguments"),
    "passes.weights": ("constant", "derive", "parameter"),
    "ir.rewrite": ("replace",),
    "dialects.torch.decompositions": ("decomposition",),
    "dialects.torch.custom.definitions": ("define_op",),
    "dialects.torch.custom.kernels": ("kernel_op",),
    "pipelines.decorators": ("module_pass", "pattern", "rewrite"),
    "pipelines.rules": ("batching", "gradient", "tangent"),
    "frontend.fallbacks": ("FellBack",),
    "integrations": ("register_with_accelerate", "register_with_lightning"),
    "ir.builder": ("Builder",),
    "ir.contracts": ("Property",),
    "ir.remarks": ("remark",),
    "ir.errors": ("CheckFailed", "Diagnostic", "InvalidIR", "PassFailed"),
    "ir.op": ("Op", "producer"),
    "ir.types": ("TensorType",),
    "ir.value": ("Value",),
    "passes.saved_tensors": ("SavedTensor", "saved_tensors"),
    "pipelines": ("insert_pass", "run_pipeline"),
    "program": ("Program", "lower"),
    "saving": ("load",),
    "pipelines.executable": ("Executable",),
}


def __getattr__(name: str) -> Any:
    if name in ("analysis", "explain", "passes"):
        return _imported(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(_imported(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _imported(module: str) -> Any:
    with importing():
        return importlib.import_module(module)


def __dir__() -> list[str]:
    return __all__
