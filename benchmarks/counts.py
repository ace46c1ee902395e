"""Counts what one training step asks of the device, under each compiler, in bf16.

    launches   kernels and copies; an ATen op counts those that its host code asks for
    fused      the launches that nvFuser or Triton compiled
    fusions    the nvFuser definitions that were executed
    segments   what nvFuser cut those into; a segment that is only a view launches nothing
    waits      the times that the host waited for the device
    MB         the global memory read and written, with each sector counted once in a launch
    library    the part of that in matrix products, convolutions and attention
    peak       the most MB that tensors took above what they took before the step
    error      the gradients' distance from eager's in f32, relative to their norm

Each row comes from a process of its own. Under it is whatever Fulgurite could not compile.
"""

import argparse
import gc
import importlib.util
import json
import multiprocessing
import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import virtual_gpu
from benchmarks.compilers import COMPILERS
from benchmarks.workloads import STANDARD, WORKLOADS, Workload

LIBRARY = re.compile(r"aten::.*(mm|conv|attention)")
COLUMNS = ("launches", "fused", "fusions", "segments", "waits", "MB", "library", "peak", "error")


def _watch_nvfuser() -> list[Any]:
    """Returns a list that gets nvFuser's executor each time that it runs a definition."""
    executors: list[Any] = []
    if importlib.util.find_spec("nvfuser_direct"):
        executor = importlib.import_module("nvfuser_direct").FusionExecutorCache
        execute = executor.execute

        def watched(self: Any, *arguments: Any, **options: Any) -> list[Tensor]:
            executors.append(self)
            return execute(self, *arguments, **options)

        executor.execute = watched
    return executors


def _segments(executor: Any) -> int:
    groups = re.search(r"groups: \n(.*?)edges: ", executor.get_most_recent_scheduled_ir(), re.S)
    return len(groups[1].splitlines()) if groups else 1


def _stepper(
    name: str, large: bool, dtype: torch.dtype = torch.bfloat16
) -> tuple[Workload, Callable[[Any], Sequence[Tensor]]]:
    """The values are those of bf16, whatever `dtype` is."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        workload = WORKLOADS[name](large)
    model, inputs = workload.model, workload.inputs
    model.bfloat16().to(dtype).train()
    for key, x in inputs.items():
        if x.is_floating_point():
            inputs[key] = x.detach().bfloat16().to(dtype).requires_grad_(x.requires_grad)
    leaves = [x for x in (*model.parameters(), *inputs.values()) if x.requires_grad]
    cotangents = []

    def step(compiled: Any) -> Sequence[Tensor]:
        out = compiled(**inputs)
        out = getattr(out, "loss", out)
        if not cotangents:
            drawn = torch.randn(out.shape, device="cuda") if out.ndim else torch.ones(())
            cotangents.append(drawn.bfloat16().to(out))
        return torch.autograd.grad(out, leaves, cotangents, allow_unused=True)

    return workload, step


def _distance(gradients: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    pairs = [
        (a.float(), b.float()) for a, b in zip(gradients, wanted, strict=True) if b is not None
    ]
    squares = sum((a - b).square().sum() for a, b in pairs)
    return (squares / sum(b.square().sum() for _, b in pairs)).sqrt().item()


def _fallbacks(compiled: Any) -> dict[str, int]:
    """The calls and regions that Fulgurite left to eager or ATen, by their reason."""
    fallbacks = compiled.explain().fallbacks if hasattr(compiled, "explain") else {}
    return {k: n for k, n in fallbacks.items() if k.startswith("the fusion") or "in eager" in k}


def _megabytes(entries: Iterable[virtual_gpu.Entry]) -> float:
    return round(sum(e.bytes_read + e.bytes_written for e in entries) / 1e6, 1)


def measure(name: str, compiler: str, large: bool) -> dict[str, Any]:
    # Autotuning compares times, which the simulator does not have.
    importlib.import_module("torch._inductor.config").triton.autotune_pointwise = False
    executors = _watch_nvfuser()
    workload, step = _stepper(name, large)
    compiled = COMPILERS[compiler](workload.model)
    # The second step may compile again.
    step(compiled), step(compiled)
    # Autograd's thread may hold a step's gradients until it gets its next task.
    torch.ones((), device="cuda", requires_grad=True).neg().backward()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    executors.clear()
    with virtual_gpu.log() as entries:
        gradients = step(compiled)
    torch.cuda.synchronize()
    row = {
        "launches": sum(e.launches for e in entries),
        "fused": sum(e.kind == "kernel" for e in entries),
        "fusions": len(executors),
        "segments": sum(map(_segments, executors)),
        "waits": sum(e.kind == "wait" for e in entries),
        "MB": _megabytes(entries),
        "library": _megabytes(e for e in entries if LIBRARY.match(e.name)),
        "peak": round((torch.cuda.max_memory_allocated() - before) / 1e6, 1),
        "entries": entries,
        "fallbacks": _fallbacks(compiled),
    }
    if not large and not workload.is_random:
        workload, step = _stepper(name, large, torch.float32)
        row["error"] = f"{_distance(gradients, step(workload.model)):.1e}"
    return row


def _measure_or_print(*arguments: Any) -> dict[str, Any] | None:
    """Some compilers' exceptions cannot be sent to another process."""
    try:
        return measure(*arguments)
    except Exception as error:  # noqa: BLE001
        print(f"failed with {type(error).__name__}", flush=True)
        traceback.print_exc()
        return None


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="count PYTHON", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help="default: the standard nine")
    parser.add_argument("--compilers", default="eager,thunder,inductor,fulgurite")
    parser.add_argument("--large", action="store_true", help="production sizes, on hollow memory")
    parser.add_argument("--list", action="store_true", help="also print each launch")
    parser.add_argument("--json", type=Path, help="append each row to this file, as a line")
    options = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "transformers.modeling_utils"])
    print(f"{'':36}", *(f"{name:>9}" for name in COLUMNS))
    for workload in options.workloads or STANDARD:
        for compiler in options.compilers.split(","):
            print(f"{workload:17} {compiler:18}", end=" ", flush=True)
            with ProcessPoolExecutor(1, context) as pool:
                job = pool.submit(_measure_or_print, workload, compiler, options.large)
            if job.exception():
                print("its process died", flush=True)
            if job.exception() or not (row := job.result()):
                continue
            print(*(f"{row.get(name, ''):>9}" for name in COLUMNS), flush=True)
            for reason, times in row["fallbacks"].items():
                print(f"    {times} x {reason}")
            for each in row["entries"] if options.list else ():
                print(f"    {each.bytes_read:>13,} {each.bytes_written:>13,}  {each.name}")
            if options.json:
                with options.json.open("a") as file:
                    row = {"workload": workload, "compiler": compiler, **row}
                    print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
