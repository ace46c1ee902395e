"""Writes the Python function that allocates a kernel's buffers and launches its programs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fulgurite.dialects import prim
from fulgurite.dialects.fusion import Kernel
from fulgurite.ir import functions, sizes
from fulgurite.ir.op import Op
from fulgurite.lowering.loops.form import Buffer, ScalarOperand, Scope
from fulgurite.lowering.triton import script
from fulgurite.lowering.triton.plan import Plan, plan
from fulgurite.lowering.triton.printer import NARROW_LIMIT, Parameter
from fulgurite.runtime.host import define
from fulgurite.runtime.later import Later
from fulgurite.runtime.triton import DeviceKernel, Host, load


def host_for(op: Op, wide: bool = False) -> Host:
    """`op` is a `fusion.kernel`."""
    kernel = Kernel(op)
    device, planned = kernel.device, plan(kernel, wide=wide)
    module = Later(load, script.source_of(planned))
    module()  # A mistake in the source shows now.
    kernels = {
        DeviceKernel(
            *(module, launch.name, launch.types, launch.warps),
            range(sum(parameter.is_address for parameter in launch.parameters)),
            device,
            Later(_reproducer, op, wide, index),
        ): script.example_alignment(planned, launch)
        for index, launch in enumerate(planned.launches)
    }
    scope = {"torch": torch, "device": device, "min": min, "max": max}
    scope |= {"widened": Later(host_for, op, True)} | {x.name: x for x in kernels}
    adds_in_any_order = any(
        inner.operator is prim.scatter and inner.argument("reduction") == "atomic_sum"
        for inner in functions.ops_of(kernel.body)
    )
    return Host(_launcher(planned, device, scope), kernels, adds_in_any_order)


def _reproducer(op: Op, wide: bool, index: int) -> Callable[[Any, Sequence[int]], str]:
    planned = plan(Kernel(op), wide=wide)
    return lambda symbols, aligned: script.reproducer(
        planned, planned.launches[index], planned.hints if symbols is None else symbols, aligned
    )


def _argument(parameter: Parameter) -> str:
    passed = parameter.passed
    if isinstance(passed, Buffer):
        return f"{passed.name}.data_ptr()"
    return passed.name if isinstance(passed, ScalarOperand) else sizes.format_size(passed)


def _launcher(plan: Plan, device: torch.device, scope: Mapping[str, Any]) -> Any:
    layouts = {x: (x.shape, x.strides) for x in plan.lengths if x.scope is not Scope.OPERAND}
    results = [x for x in layouts if x.scope is Scope.RESULT]
    parameters = [*(x.name for x in plan.passed if x not in layouts), "outs"]
    arguments = ", ".join(("symbols", *parameters))

    def lines() -> Iterator[str]:
        if device.index is not None:
            # Triton launches on the current device.
            yield f"if torch.cuda.current_device() != {device.index}:"
            yield f"    with torch.cuda.device({device.index}): return run({arguments})"
        for bound in plan.bounds:
            yield f"if {sizes.format_size(bound)} >= {NARROW_LIMIT}:"
            yield f"    return widened().run({arguments})"
        for buffer, layout in layouts.items():
            extents = ", ".join(map(sizes.python_source, layout))
            made = f"torch.empty_strided({extents}, dtype={buffer.dtype}, device=device)"
            given = f"outs[{results.index(buffer)}] if outs else " if buffer in results else ""
            yield f"{buffer.name} = {given}{made}"
        for launch in plan.launches:
            passed = ", ".join(map(_argument, launch.parameters))
            call = f"{launch.name}(symbols, programs, {passed})"
            yield f"if programs := {sizes.format_size(launch.programs)}: {call}"
        yield f"return [{', '.join(result.name for result in results)}]"

    launched = [
        [launch.programs, *(x.passed for x in launch.parameters)] for launch in plan.launches
    ]
    symbols = sizes.symbols_in([launched, plan.bounds, list(layouts.values())])
    return define("run", parameters, symbols, lines(), scope)
