"""The Triton kernels of one `loop.kernel`, and the order in which they are launched."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch

from fulgurite.dialects import loop, low
from fulgurite.dialects.fusion import Kernel, label
from fulgurite.ir import sizes
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import TensorType
from fulgurite.lowering.loops.form import Buffer, ScalarOperand
from fulgurite.lowering.loops.signature import signature
from fulgurite.lowering.triton.printer import NARROW_LIMIT, Parameter, Printer


@attrs.frozen
class Launch:
    name: str
    source: str
    parameters: Sequence[Parameter]
    programs: Size
    warps: int

    @property
    def types(self) -> list[str]:
        return [parameter.type for parameter in self.parameters]


@attrs.frozen
class Plan:
    name: str
    # The operands, the results and the temporaries.
    passed: Sequence[Buffer | ScalarOperand]
    launches: Sequence[Launch]
    # The elements in the memory of each buffer.
    lengths: Mapping[Buffer, Size]
    # The plan is valid while these symbolic sizes are below `NARROW_LIMIT`.
    bounds: Sequence[Size]
    # The example values of the symbols.
    hints: Any


def plan(kernel: Kernel, suffix: str = "", *, wide: bool = False) -> Plan:
    """Indices have 64 bits if `wide`, or if the example needs them."""
    name, passed, shape_env = label(kernel.body) + suffix, signature(kernel), kernel.shape_env
    lengths = {x: loop.length_of(value) for value, x in passed.items() if isinstance(x, Buffer)}
    # Also a tensor that is never stored has its elements numbered.
    types = (type for op in kernel.body.ops for type in op.result_types)
    extents = {*lengths.values(), *(type.numel for type in types if isinstance(type, TensorType))}
    launches: list[Launch] = []
    for op in low.ops_in(low.implementation(kernel, loop.kernel).body):
        if op.operator is loop.alloc and op.results[0] in passed:
            continue
        if op.operator is not loop.spawn or op.operands:
            raise low.unsupported(op, "work on the host, or a count of programs that needs it")
        (programs,), warps = op.args
        printer = Printer(passed, torch.int64 if wide else torch.int32)
        own_name = f"{name}_{len(launches)}"
        launches.append(Launch(own_name, *printer.function(own_name, op), programs, warps or 4))
        extents |= printer.sizes
    bounds = [] if wide else _largest(extents)
    if any(shape_env.hint(bound) >= NARROW_LIMIT for bound in bounds):
        return plan(kernel, suffix, wide=True)
    symbolic = list(filter(sizes.is_symbolic, bounds))
    return Plan(name, list(passed.values()), launches, lengths, symbolic, shape_env)


def _largest(extents: set[Size]) -> list[Size]:
    """The magnitudes that may be the largest. The host evaluates them for each launch."""
    largest: list[Size] = []
    for extent in sorted(extents, key=sizes.format_size):
        if not sizes.provably_le(0, extent):
            extent = sizes.call("abs", extent)
        if not any(sizes.provably_le(extent, other) for other in largest):
            largest = [*(x for x in largest if not sizes.provably_le(x, extent)), extent]
    return largest
