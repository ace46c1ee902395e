"""The CPU target: vectorized loop nests on PyTorch's OpenMP threads."""

import functools
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from fulgurite.analysis.tiles import is_tiled
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.torch.aten import Aten
from fulgurite.dialects.torch.library import is_library_call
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
from fulgurite.lowering.loops.hoisting import hoist
from fulgurite.lowering.loops.overwriting import overwritable
from fulgurite.lowering.workers import Workers
from fulgurite.runtime import pool
from fulgurite.runtime.c import convolutions, matmul_kernel
from fulgurite.runtime.c.compiler import PRELUDE, Compiler, CompilerFailed, find_compiler
from fulgurite.runtime.c.kernels import load_kernel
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
    optional_ops = ("prim.scatter",)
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

    def build(self, kernels: Sequence[Kernel]) -> Sequence[KernelFunction | KernelRefused]:
        compiler = _compiler()
        with Workers() as workers:
            # One kernel compiles while the next is being printed.
            printed = map(print_kernel, kernels)
            jobs = [(function, workers.submit(_load, compiler, function)) for function in printed]
        return [_finished(*job) for job in jobs]

    def overwritable(self, kernel: Kernel) -> Sequence[Collection[int]]:
        return overwritable(kernel)

    def outruns_library(self, dtype: torch.dtype) -> bool:
        return self.missing() is None and matmul_kernel.is_quicker(_compiler(), dtype)

    def improves(self, call: Op) -> bool:
        if convolution_calls.is_supported(call):
            if self.missing() is None:
                convolutions.start_building(_compiler())
            return True
        if matmuls.implementation(call) is None:
            is_in_aten = isinstance(call.operator, Aten) and is_library_call(call)
            return is_in_aten and _result_bytes(call) >= pool.SMALLEST_BYTES
        if call.values[0].device.type == "cpu" and self.missing() is None:
            matmul_kernel.start_building(_compiler(), matmuls.dtypes(call))
        return True

    def build_call(self, call: Op) -> Callable[..., Sequence[torch.Tensor]]:
        if (implementation := matmuls.implementation(call)) is None:
            assert call.operator.impl is not None
            in_aten = pool.with_room_made(call.operator.impl, _result_bytes(call))
            is_ours = convolution_calls.is_supported(call)
            return convolution_calls.build(call, _compiler(), in_aten) if is_ours else in_aten
        multiply = matmul_kernel.multiplier(_compiler(), matmuls.dtypes(call))
        return functools.partial(implementation, multiply)


def _load(compiler: Compiler, printed: Printed) -> Any:
    return load_kernel(compiler, with_entry(printed), tuple(printed.multiplied))


def _finished(printed: Printed, job: Future[Any]) -> KernelFunction | KernelRefused:
    try:
        return launcher(printed, job.result())
    except CompilerFailed as failure:
        return KernelRefused(str(failure), f"{PRELUDE}\n{printed.source}", ".c")


def _result_bytes(call: Op) -> int:
    return sum(map(Builder.before(call).facts.bytes_of, call.result_types))


def _compiler() -> Compiler:
    compiler = find_compiler()
    assert isinstance(compiler, Compiler), compiler
    return compiler


TARGET = CTarget()
