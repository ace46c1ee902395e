"""Writes the Python function that calls a built kernel on tensors."""

import struct

import torch

from fulgurite.ir import sizes
from fulgurite.lowering.c.printer import Printed
from fulgurite.lowering.loops.form import Buffer, Scope
from fulgurite.runtime import cache, pool
from fulgurite.runtime.c.kernels import failure
from fulgurite.runtime.c.pending import PendingKernel
from fulgurite.runtime.host import define
from fulgurite.targets import KernelFunction, KernelRefused


def _formats(printed: Printed) -> str:
    """How `struct` packs each argument: as a pointer, a double or an integer."""
    passed = (
        "P" if isinstance(x, Buffer) else "qd"[x.dtype.is_floating_point] for x in printed.passed
    )
    return "".join(("q", *passed, *("qd"[is_float] for _, is_float in printed.sizes)))


def with_entry(printed: Printed) -> tuple[str, str]:
    """The kernel with a function that takes its arguments packed, and the name of that function.

    ctypes is slow with many arguments. All names get a digest, so that kernels can share a file.
    """
    words = ", ".join(f"words[{at}].{format}" for at, format in enumerate(_formats(printed)))
    name = printed.name
    source = (
        f"{printed.source}\nint {name}_entry(const Word *words) {{ return {name}({words}); }}\n"
    )
    unique = f"{name}_{cache.digest(source)[:16]}"
    return source.replace(name, unique), f"{unique}_entry"


def _allocation(buffer: Buffer, position: int) -> str:
    is_result = buffer.scope is Scope.RESULT
    layout = (buffer.shape, buffer.strides) if is_result else ((buffer.length,), (1,))
    arguments = f"{', '.join(map(sizes.python_source, layout))}, {buffer.dtype}"
    size = sizes.format_size(sizes.normalize(buffer.length * buffer.dtype.itemsize))
    made = f"take({size}, {arguments})"
    return f"outs[{position}] if outs else {made}" if is_result else made


def launcher(printed: Printed, function: PendingKernel) -> KernelFunction | KernelRefused:
    """`function` is built from `with_entry`."""
    passed = printed.passed
    allocated = [x for x in passed if isinstance(x, Buffer) and x.scope is not Scope.OPERAND]
    operands = [x for x in passed if x not in allocated]
    results = [x for x in allocated if x.scope is Scope.RESULT]
    extents = [size for size, _ in printed.sizes]
    symbols = sizes.symbols_in([extents, [(x.shape, x.strides, x.length) for x in allocated]])
    arguments = [f"{x.name}.data_ptr()" if isinstance(x, Buffer) else x.name for x in passed]
    arguments += map(sizes.format_size, extents)
    lines = [
        *(f"{x.name} = {_allocation(x, position)}" for position, x in enumerate(allocated)),
        f"if status := function(pack(threads(), {', '.join(arguments)})):",
        f"    raise failure(status, {printed.name!r})",
        f"return [{', '.join(result.name for result in results)}]",
    ]
    scope = {
        "torch": torch,
        "take": pool.POOL.take,
        "threads": torch.get_num_threads,
        "function": function,
        "pack": struct.Struct(_formats(printed)).pack,
        "failure": failure,
    }
    parameters = [*(x.name for x in operands), "outs=None"]
    run = define("run", parameters, symbols, lines, scope)
    return function.stand_in(run.__globals__, "function") or run
