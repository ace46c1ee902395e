"""The kernels of a region, and the order in which they are launched."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from fulgurite.dialects.fusion import Kernel
from fulgurite.ir import sizes
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import TensorType
from fulgurite.lowering.loops import to_loops
from fulgurite.lowering.loops.form import Buffer, LoopKernel, Nest, Partials, Scope
from fulgurite.lowering.triton.finishing import finishing_nests, parts_of
from fulgurite.lowering.triton.machine import GPU
from fulgurite.lowering.triton.printer import NestPrinter
from fulgurite.lowering.triton.tiling import Tiling, tile
from fulgurite.lowering.triton.writer import NARROW_LIMIT, Parameter, Writer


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
    loops: LoopKernel
    launches: Sequence[Launch]
    # The elements in the memory of each buffer that is passed.
    lengths: Mapping[Buffer, Size]
    # The plan is valid while these symbolic sizes are below `NARROW_LIMIT`.
    bounds: Sequence[Size]
    # The example values of the symbols.
    hints: Any


def plan(region: Kernel, name: str | None = None, *, wide: bool = False) -> Plan:
    """Indices have 64 bits if `wide`, or if the example needs them."""
    loops, shape_env = to_loops(region, GPU), region.shape_env
    launches: list[Launch] = []
    lengths: dict[Buffer, Size] = {}
    wanted, extents = set(loops.results), _extents(region)
    # Last to first, so that it is known by then which temporaries have to reach memory.
    for at, (nest, tiling, parts) in reversed(list(enumerate(_tiled_nests(loops, shape_env)))):
        writer = Writer(torch.int64 if wide else torch.int32)
        printer = NestPrinter(writer, nest, tiling, parts)
        printer.print()
        wanted |= printer.memory.loaded
        own_name = f"{name or loops.name}_{at}"
        source, parameters = writer.function(own_name, wanted)
        launches.insert(0, Launch(own_name, source, parameters, tiling.programs, tiling.warps))
        for buffer in (each.passed for each in parameters if isinstance(each.passed, Buffer)):
            lengths[buffer] = _length(buffer, nest)
        extents |= {*writer.sizes, *lengths.values()}
    bounds = [] if wide else _largest(extents)
    if any(shape_env.hint(bound) >= NARROW_LIMIT for bound in bounds):
        return plan(region, name, wide=True)
    return Plan(loops, launches, lengths, list(filter(sizes.is_symbolic, bounds)), shape_env)


def _tiled_nests(
    loops: LoopKernel, shape_env: ShapeEnv
) -> Iterator[tuple[Nest, Tiling, Mapping[Partials, Buffer]]]:
    waiting = [nest for nest in loops.nests if any(x.loops[0].writes for x in nest.sweeps)]
    while waiting:
        nest = waiting.pop(0)
        tiling = tile(nest, shape_env)
        parts = parts_of(nest, tiling)
        if tiling.programs != 0:
            yield nest, tiling, parts
        finishing, absorbed = finishing_nests(parts, next(iter(waiting), None))
        if absorbed:
            del waiting[0]
        waiting = [*finishing, *waiting]


def _length(buffer: Buffer, nest: Nest) -> Size:
    if buffer.scope is Scope.THREAD:
        return sizes.normalize(buffer.length * nest.row.extent)
    if buffer.scope is Scope.OPERAND and 0 not in buffer.shape:
        pairs = zip(buffer.shape, buffer.strides, strict=True)
        return sizes.normalize(1 + sum((size - 1) * stride for size, stride in pairs))
    return buffer.length


def _extents(region: Kernel) -> set[Size]:
    """Also a tensor that is never stored has its elements numbered."""
    types = (type for op in region.body.walk() for type in op.result_types)
    return {type.numel for type in types if isinstance(type, TensorType)}


def _largest(extents: set[Size]) -> list[Size]:
    """The magnitudes that may be the largest. The host evaluates them for each launch."""
    largest: list[Size] = []
    for extent in sorted(extents, key=sizes.format_size):
        if not sizes.provably_le(0, extent):
            extent = sizes.call("abs", extent)
        if not any(sizes.provably_le(extent, other) for other in largest):
            largest = [*(x for x in largest if not sizes.provably_le(x, extent)), extent]
    return largest
