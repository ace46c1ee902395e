"""What the compiler asks of Triton."""

import functools
import importlib
import re
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch

from fulgurite.analysis.tiles import is_tiled
from fulgurite.dialects.fusion import Kernel
from fulgurite.ir.op import Op
from fulgurite.lowering.loops import cleanup
from fulgurite.lowering.loops.convert import convert
from fulgurite.lowering.triton import (
    atomics,
    barriers,
    overwriting,
    programs,
    reductions,
    scores,
    tiling,
)
from fulgurite.lowering.triton.description import GPU
from fulgurite.lowering.triton.host import host_for
from fulgurite.lowering.triton.plan import plan
from fulgurite.lowering.triton.script import script
from fulgurite.lowering.workers import Workers
from fulgurite.runtime.garbage import without_collection
from fulgurite.targets import KernelFunction, KernelPass, KernelRefused, Target

_OLDEST = 3, 6


@functools.cache
def _why_missing() -> str | None:
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        return f"Triton cannot be imported ({error}); it comes with PyTorch's CUDA builds for Linux"
    if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < _OLDEST:
        return f"Triton {triton.__version__} is too old; {_OLDEST[0]}.{_OLDEST[1]} or later works"
    if triton.knobs.runtime.interpret:
        return "Triton compiles no kernels while TRITON_INTERPRET is set"
    return "the Triton target serves only NVIDIA's GPUs" if torch.version.hip else None


def _convert(kernel: Kernel) -> None:
    if is_tiled(kernel.body):
        scores.convert(kernel)
    else:
        convert(kernel, GPU)


class Triton(Target):
    name = "triton"
    device_type = "cuda"
    priority = 1
    takes_outs = True
    takes_tiles = True
    optional_ops = ("prim.scatter",)
    passes = (
        KernelPass("convert-to-loops", _convert),
        KernelPass("tile", tiling.tile),
        KernelPass("split-reductions", reductions.split_reductions),
        KernelPass("distribute", programs.distribute),
        KernelPass("loop-cse", cleanup.merge_equal_ops, required=False),
        KernelPass("loop-dce", cleanup.erase_dead_ops, required=False),
        KernelPass("insert-barriers", barriers.insert_barriers),
    )

    def missing(self) -> str | None:
        return _why_missing()

    def can_fuse(self, op: Op) -> bool:
        return atomics.obstacle(op) is None

    def why_not(self, op: Op) -> str:
        return str(atomics.obstacle(op))

    def overwritable(self, kernel: Kernel) -> list[set[int]]:
        return overwriting.overwritable(kernel)

    def source(self, kernels: Sequence[Kernel]) -> str:
        return script([plan(kernel, f"_{number}") for number, kernel in enumerate(kernels)])

    def build(self, kernels: Sequence[Kernel]) -> Sequence[KernelFunction | KernelRefused]:
        hosts = [host_for(kernel.op) for kernel in kernels]
        if not torch.cuda.is_available():
            return hosts
        # Triton calls `ast.parse`, which fails in Python 3.11.7 if a finalizer switches threads.
        with without_collection(), Workers() as pool:
            jobs = [
                [pool.submit(x.prepare, at) for x, at in host.kernels.items()] for host in hosts
            ]
        return [_refusal_among(own) or host for host, own in zip(hosts, jobs, strict=True)]


def _refusal_among(jobs: Sequence[Future[Any]]) -> KernelRefused | None:
    try:
        for job in jobs:
            job.result()
    except KernelRefused as refusal:
        return refusal
    return None
