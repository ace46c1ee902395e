"""Writes the Python function that allocates a kernel's buffers and launches its programs."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fulgurite.dialects import prim
from fulgurite.dialects.fusion import Kernel
from fulgurite.ir import functions, sizes
from fulgurite.lowering.launchers import define_launcher
from fulgurite.lowering.loops.form import Buffer, ScalarOperand, Scope
from fulgurite.lowering.triton import script
from fulgurite.lowering.triton.device import DeviceKernel
from fulgurite.lowering.triton.plan import Plan, plan
from fulgurite.lowering.triton.printer import NARROW_LIMIT, Parameter


class Host:
    """Runs one kernel. See `fulgurite.targets.KernelFunction`."""

    def __init__(self, kernel: Kernel, *, wide: bool = False) -> None:
        self._kernel = kernel
        device, planned = kernel.device, plan(kernel, wide=wide)
        loaded = script.load(planned)
        self.kernels = [DeviceKernel(planned, x, loaded, device) for x in planned.launches]
        scope = {
            "torch": torch,
            "device": device,
            "min": min,
            "max": max,
            "widened": lambda *arguments: self._wide(*arguments[:-1], outs=arguments[-1]),
            **{x.name: built for x, built in zip(planned.launches, self.kernels, strict=True)},
        }
        self._adds_in_any_order = any(
            op.operator is prim.scatter and op.argument("reduction") == "atomic_sum"
            for op in functions.ops_of(kernel.body)
        )
        self._run = _launcher(planned, device, scope)

    def __call__(
        self, symbols: Mapping[str, Any], *operands: Any, outs: Any = None
    ) -> Sequence[torch.Tensor] | None:
        # It may have been turned on since the kernel was compiled, as between the two directions.
        if self._adds_in_any_order and torch.are_deterministic_algorithms_enabled():
            return None
        return self._run(symbols, *operands, outs)

    @functools.cached_property
    def _wide(self) -> "Host":
        return Host(self._kernel, wide=True)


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
            yield f"if {sizes.format_size(bound)} >= {NARROW_LIMIT}: return widened({arguments})"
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
    return define_launcher(plan.name, parameters, symbols, lines(), scope)
