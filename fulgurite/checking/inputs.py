"""Arguments for a module that comes from text: made from its types, and valid for its ops."""

import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fulgurite.checking.flow import Flow, Reader, family_of
from fulgurite.dialects import fusion
from fulgurite.dialects.torch.aten import Aten
from fulgurite.dialects.torch.library import is_costly
from fulgurite.ir import functions, layouts
from fulgurite.ir.errors import Diagnostic
from fulgurite.ir.op import Op, location_of
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import ScalarType, TensorType, can_have_grad
from fulgurite.ir.value import Value
from fulgurite.runtime.memory import copy_as

_NEED_POSITIVE = {"log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow"}
_NEED_FRACTION = {"binary_cross_entropy", "bernoulli", "asin", "acos", "atanh", "logit"}
_SCALARS = {torch.bool: True, torch.int64: 2, torch.float64: 0.5, torch.complex128: 0.5j}


def make_arguments(module: ModuleOp, seed: int = 0, max_bytes: float | None = None) -> list[Any]:
    """Symbols take their hints. `max_bytes` is the machine's memory unless given."""
    main, shape_env = functions.lookup(module, "main"), ShapeEnv(module)
    _require_memory(module, max_bytes)
    _require_devices(module)
    generator, flow = torch.Generator().manual_seed(seed), Flow(module)
    sources = functions.symbol_sources(main).items()
    symbols = {source.position: name for name, source in sources if source.read == "value"}
    arguments: list[Any] = []
    for arg, strides in zip(main.args, functions.argument_strides(main), strict=True):
        type = arg.type
        if isinstance(type, ScalarType):
            symbol = symbols.get(arg.index)
            arguments.append(shape_env[symbol] if symbol else _SCALARS[type.dtype])
        elif isinstance(type, TensorType):
            shape, readers = [shape_env.hint(size) for size in type.shape], flow.readers(arg)
            if can_have_grad(type.dtype):
                data = _floats(shape, type.dtype, readers, generator)
            else:
                data = _integers(shape, type.dtype, readers, generator, shape_env)
            steps = [shape_env.hint(stride) for stride in strides or ()]
            tensor = copy_as(data.to(type.device, type.dtype), steps)
            arguments.append(tensor.requires_grad_(type.grad))
        else:
            raise Diagnostic(f"cannot make up a {type} for @main", location_of(main))
    return arguments


def _tensor_results(module: ModuleOp) -> Iterator[tuple[Op, TensorType]]:
    """Those inside of regions and kernels too."""
    roots = (*functions.bodies(module), *(kernel.op for kernel in fusion.kernels(module)))
    for op in (inner for outer in roots for inner in outer.walk()):
        if isinstance(op, Op):
            yield from ((op, type) for type in op.result_types if isinstance(type, TensorType))


def _require_memory(module: ModuleOp, max_bytes: float | None) -> None:
    main, shape_env = functions.lookup(module, "main"), ShapeEnv(module)
    if max_bytes is None:
        max_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    total, largest = 0, 0
    for arg, strides in zip(main.args, functions.argument_strides(main), strict=True):
        if isinstance(arg.type, TensorType):
            span = 1 + shape_env.hint(layouts.last_offset(arg.type.shape, strides or ()))
            total += max(span * arg.type.dtype.itemsize, shape_env.bytes_of(arg.type))
    for op, type in _tensor_results(module):
        largest = max(largest, shape_env.bytes_of(type))
        if not op.operator.is_view and isinstance(op.parent_op(), FuncOp):
            total += shape_env.bytes_of(type)
    if (needed := max(total, largest)) > max_bytes:
        gibibytes = min(needed, 1 << 999) / 2**30  # More would overflow a float.
        raise Diagnostic(
            f"running @main could take {gibibytes:.3g} GiB, over the limit of "
            f"{max_bytes / 2**30:.3g} GiB; lower the sizes in torch.hints, or raise --max-memory",
            location_of(main),
        )


def _require_devices(module: ModuleOp) -> None:
    main = functions.lookup(module, "main")
    devices = {arg.type.device for arg in main.args if isinstance(arg.type, TensorType)}
    devices |= {type.device for _, type in _tensor_results(module)}
    for device in devices:
        if not _is_present(device):
            raise Diagnostic(f"@main needs {device}, which this machine lacks", location_of(main))


def _is_present(device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device.type:
        return False
    return (device.index or 0) < torch.accelerator.device_count()


def _index_bound(op: Op, parameter: str, index: Value, shape_env: ShapeEnv) -> int | None:
    """The size that an argument indexes, if it is an index."""
    given = dict(zip(op.operator.positions, op.arguments, strict=True))
    if parameter == "offsets":
        return 1
    if parameter == "indices" and ("weight" in given or "num_weights" in given):
        return shape_env.hint(
            given["weight"].shape[0] if "weight" in given else given["num_weights"]
        )
    source = given.get("self") or given.get("x")
    if not isinstance(source, Value) or not source.is_tensor:
        return None
    shape = [shape_env.hint(size) for size in source.shape or (1,)]
    if parameter == "indices" and isinstance(given["indices"], tuple):
        return min(n for n, entry in zip(shape, given["indices"], strict=False) if entry == index)
    if parameter == "index":
        return shape[given["dim"]] if isinstance(given.get("dim"), int) else math.prod(shape)
    if parameter == "target":
        return shape[min(1, len(shape) - 1)]
    return None


def _integers(
    shape: list[int],
    dtype: torch.dtype,
    readers: Iterable[Reader],
    generator: torch.Generator,
    shape_env: ShapeEnv,
) -> torch.Tensor:
    if dtype == torch.bool:
        return torch.randint(2, shape, generator=generator, device="cpu")
    bounds = []
    for op, parameter, value, intact in readers:
        if (bound := _index_bound(op, parameter, value, shape_env)) is not None:
            # What arithmetic makes of an index is unknown, so it had best be small.
            bounds.append(min(bound, torch.iinfo(dtype).max if intact else 2))
    # What is no index may be a divisor.
    low, high = (0, max(min(bounds), 1)) if bounds else (1, 10)
    return torch.randint(low, high, shape, generator=generator, device="cpu")


def _floats(
    shape: list[int], dtype: torch.dtype, readers: Iterable[Reader], generator: torch.Generator
) -> torch.Tensor:
    scale = 1.0
    for op, parameter, _, _ in readers:
        family = family_of(op)
        is_square = family == "pow" and op.arguments[1] == 2
        positive = (family in _NEED_POSITIVE and not is_square) or parameter == "running_var"
        if positive or family in _NEED_FRACTION:
            samples = torch.rand(shape, generator=generator, device="cpu", dtype=torch.float64)
            return samples * 0.8 + 0.1
        is_weight = parameter in ("weight", "mat2") and len(shape) > 1
        if is_weight and isinstance(op.operator, Aten) and is_costly(op.operator):
            # As layers are initialized, so that a deep model stays finite.
            scale = max(math.prod(shape[1:]), 1) ** -0.5
    wide = torch.complex128 if dtype.is_complex else torch.promote_types(dtype, torch.float32)
    return torch.randn(shape, generator=generator, device="cpu", dtype=wide) * scale
