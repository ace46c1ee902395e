"""The CPU target: vectorized loop nests on PyTorch's OpenMP threads."""

import functools
from collections.abc import Callable, Collection, Sequence

import torch
from xdsl.ir import Block

from fulgurite.analysis.tiles import is_tiled
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.fusion.ahead import once_while_unchanged
from fulgurite.dialects.torch.aten import Aten
from fulgurite.dialects.torch.library import is_library_call
from fulgurite.ir import sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op
from fulgurite.lowering.c import (
    convolution_calls,
    matmuls,
    reductions,
    threads,
    tiles,
    tiling,
)
from fulgurite.lowering.c.launch import launcher, with_entry
from fulgurite.lowering.c.printer import Printed, print_kernel
from fulgurite.lowering.loops.convert import convert
from fulgurite.lowering.loops.description import CPU
from fulgurite.lowering.loops.empty import only_counts_rows
from fulgurite.lowering.loops.hoisting import hoist
from fulgurite.lowering.loops.overwriting import overwritable
from fulgurite.runtime import pool
from fulgurite.runtime.c import convolutions, matmul_kernel
from fulgurite.runtime.c.compiler import (
    PRELUDE,
    Compiler,
    find_compiler,
    named_compiler,
    start_trying,
)
from fulgurite.runtime.c.pending import PendingKernel
from fulgurite.targets import KernelFunction, KernelPass, KernelRefused, Target


def _convert(kernel: Kernel) -> None:
    if is_tiled(kernel.body):
        tiles.convert(kernel)
    else:
        convert(kernel, CPU)


class CTarget(Target):
    name = "c"
    device_type = "cpu"
    priority = 1
    takes_outs = True
    takes_tiles = True
    optional_ops = ("prim.scatter", "prim.linear_scan")
    passes = (
        KernelPass("convert-to-loops", _convert),
        KernelPass("distribute", threads.distribute),
        KernelPass("split-reductions", reductions.split_reductions),
        KernelPass("tile", tiling.tile, required=False),
        KernelPass("prefetch", tiling.prefetch, required=False),
        KernelPass("hoist", hoist, required=False),
    )

    def missing(self) -> str | None:
        found = find_compiler()
        return None if isinstance(found, Compiler) else found

    def source(self, kernels: Sequence[Kernel]) -> str:
        printed = (print_kernel(kernel, f"_{number}") for number, kernel in enumerate(kernels))
        return "\n".join((PRELUDE, *(function.source for function in printed)))

    def expect(self, ops: Sequence[Op]) -> None:
        if not isinstance(compiler := named_compiler(), Compiler):
            return
        start_trying(compiler)
        for op in ops:
            if convolution_calls.may_be_supported(op):
                convolutions.start_building(compiler)
            elif matmuls.implementation(op) is not None:
                matmul_kernel.start_building(compiler, [op.values[0].dtype])

    def start_building(self, kernel: Kernel) -> None:
        _start(kernel)

    def build(self, kernels: Sequence[Kernel]) -> Sequence[KernelFunction | KernelRefused]:
        return [launcher(*started) for started in list(map(_start, kernels))]

    def overwritable(self, kernel: Kernel) -> Sequence[Collection[int]]:
        return overwritable(kernel)

    def runs_when_empty(self, body: Block) -> bool:
        return only_counts_rows(body)

    def outruns_library(self, dtype: torch.dtype) -> bool:
        return self.missing() is None and matmul_kernel.is_quicker(_compiler(), dtype)

    def improves(self, call: Op) -> bool:
        if convolution_calls.is_supported(call) or matmuls.implementation(call) is not None:
            return True
        is_in_aten = isinstance(call.operator, Aten) and is_library_call(call)
        return is_in_aten and _result_bytes(call) >= pool.SMALLEST_BYTES

    def build_call(self, call: Op) -> Callable[..., Sequence[torch.Tensor]]:
        if (implementation := matmuls.implementation(call)) is None:
            assert call.operator.impl is not None
            in_aten = pool.with_room_made(call.operator.impl, _result_bytes(call))
            is_ours = convolution_calls.is_supported(call)
            return convolution_calls.build(call, _compiler(), in_aten) if is_ours else in_aten
        multiply = matmul_kernel.multiplier(_compiler(), [call.values[0].dtype])
        if implementation is not matmuls.accumulate and sizes.depends_on_data(call.values[0].shape):
            return functools.partial(implementation, multiply, varies=True)
        return functools.partial(implementation, multiply)


@once_while_unchanged
def _start(kernel: Kernel) -> tuple[Printed, PendingKernel]:
    printed = print_kernel(kernel)
    return printed, PendingKernel(_compiler(), *with_entry(printed), tuple(printed.multiplied))


def _result_bytes(call: Op) -> int:
    return sum(map(Builder.before(call).facts.bytes_of, call.result_types))


def _compiler() -> Compiler:
    compiler = find_compiler()
    assert isinstance(compiler, Compiler), compiler
    return compiler


TARGET = CTarget()
