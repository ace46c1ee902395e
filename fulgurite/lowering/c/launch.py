"""Writes the Python function that calls a built kernel on tensors."""

import ctypes
from typing import Any

import torch

from fulgurite import torch_internals as internals
from fulgurite.ir import sizes
from fulgurite.lowering.c.printer import Printed, Status
from fulgurite.lowering.loops.form import Buffer, LoopKernel, Scope
from fulgurite.runtime import pool
from fulgurite.targets import KernelFunction


def _number_type(is_float: bool) -> Any:
    return ctypes.c_double if is_float else ctypes.c_int64


def _failure(status: int, name: str) -> Exception:
    if status == Status.OUT_OF_MEMORY:
        return torch.OutOfMemoryError(f"{name} cannot allocate its temporary buffers")
    return RuntimeError(f"an index is out of range or a divisor is zero, in {name}")


def _allocation(buffer: Buffer, at: int) -> str:
    is_result = buffer.scope is Scope.RESULT
    layout = (buffer.shape, buffer.strides) if is_result else ((buffer.length,), (1,))
    arguments = f"{', '.join(map(sizes.python_source, layout))}, {buffer.dtype}"
    size = sizes.normalize(buffer.length * buffer.dtype.itemsize)
    if not sizes.is_symbolic(size) and size < pool.SMALLEST_BYTES:
        return f"empty({arguments})"
    if is_result:
        arguments += f", into and into[{at}]"
    return f"take({sizes.format_size(size)}, {arguments})"


def launcher(kernel: LoopKernel, printed: Printed, function: Any) -> KernelFunction:
    allocated = (*kernel.results, *kernel.shared)
    passed = (*kernel.operands, *allocated)
    extents = [size for size, _ in printed.sizes]
    function.argtypes = [
        ctypes.c_int64,
        *(
            ctypes.c_void_p if isinstance(x, Buffer) else _number_type(x.dtype.is_floating_point)
            for x in passed
        ),
        *(_number_type(is_float) for _, is_float in printed.sizes),
    ]
    symbols = sizes.symbols_in([extents, [(x.shape, x.strides, x.length) for x in allocated]])
    arguments = [f"{x.name}.data_ptr()" if isinstance(x, Buffer) else x.name for x in passed]
    arguments += map(sizes.format_size, extents)
    lines = [
        f"def launch(symbols, {''.join(x.name + ', ' for x in kernel.operands)}into=None):",
        *(f"{name} = symbols[{name!r}]" for name in sorted(symbols)),
        *(f"{buffer.name} = {_allocation(buffer, at)}" for at, buffer in enumerate(allocated)),
        f"if status := function(threads(), {', '.join(arguments)}):",
        f"    raise failure(status, {kernel.name!r})",
        f"return [{', '.join(result.name for result in kernel.results)}]",
    ]
    scope = sizes.NAMESPACE | {
        "torch": torch,
        "empty": internals.empty_on_cpu,
        "take": pool.POOL.take,
        "threads": torch.get_num_threads,
        "function": function,
        "failure": _failure,
    }
    exec(compile("\n    ".join(lines), f"<fulgurite {kernel.name}>", "exec"), scope)
    return scope["launch"]
