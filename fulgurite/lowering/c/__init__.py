"""The CPU target: vectorized loop nests on PyTorch's OpenMP threads."""

import ctypes
import functools
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future

import torch

from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.torch.library import is_library_call
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op
from fulgurite.lowering.c import products
from fulgurite.lowering.c.compiler import PRELUDE, Compiler, CompilerFailed, find_compiler
from fulgurite.lowering.c.launch import launcher
from fulgurite.lowering.c.printer import Printed, print_kernel
from fulgurite.lowering.loops import overwritable, to_loops
from fulgurite.lowering.loops.form import LoopKernel
from fulgurite.lowering.workers import Workers
from fulgurite.runtime import pool
from fulgurite.targets import KernelFunction, KernelRefused, Target


class CTarget(Target):
    name = "c"
    device_type = "cpu"

    def missing(self) -> str | None:
        found = find_compiler()
        return None if isinstance(found, Compiler) else found

    def refusal(self, op: Op) -> str | None:
        return None

    def source(self, regions: Sequence[Kernel]) -> str:
        kernels = enumerate(map(to_loops, regions))
        sources = [print_kernel(kernel, f"{kernel.name}_{at}").source for at, kernel in kernels]
        return "\n".join((PRELUDE, *sources))

    def build(self, regions: Sequence[Kernel]) -> Sequence[KernelFunction | KernelRefused]:
        compiler = _compiler()
        with Workers() as workers:
            # One kernel compiles while the next is being written.
            jobs = []
            for kernel in map(to_loops, regions):
                printed = print_kernel(kernel, kernel.name)
                jobs.append((kernel, printed, workers.submit(compiler.load, printed.source)))
        return [_finished(*job) for job in jobs]

    def overwritable(self, region: Kernel) -> Sequence[Collection[int]]:
        return overwritable(to_loops(region))

    def improves(self, call: Op) -> bool:
        is_large = is_library_call(call) and _result_bytes(call) >= pool.SMALLEST_BYTES
        return is_large or products.implementation(call) is not None

    def build_call(self, call: Op) -> Callable[..., Sequence[torch.Tensor]]:
        if (implementation := products.implementation(call)) is None:
            assert call.operator.impl is not None
            return pool.with_room_made(call.operator.impl, _result_bytes(call))
        return functools.partial(implementation, products.multiplier(_compiler()))


def _finished(
    kernel: LoopKernel, printed: Printed, job: Future[ctypes.CDLL]
) -> KernelFunction | KernelRefused:
    try:
        return launcher(kernel, printed, getattr(job.result(), kernel.name))
    except CompilerFailed as failure:
        return KernelRefused(str(failure), f"{PRELUDE}\n{printed.source}", ".c")


def _result_bytes(call: Op) -> int:
    return sum(map(Builder.before(call).facts.bytes_of, call.result_types))


def _compiler() -> Compiler:
    compiler = find_compiler()
    assert isinstance(compiler, Compiler), compiler
    return compiler


TARGET = CTarget()
