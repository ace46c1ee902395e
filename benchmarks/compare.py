"""Times steps under several compilers, side by side.

Each pair runs in a process of its own, with cold caches. The compilers take turns in five rounds,
so that ratios hold on a noisy machine.

first_s     the first step, compilation included
step_ms     the median of the rounds
saved_mib   what autograd saves, without parameters and leaves
peak_mib    the peak above parameters, inputs and an optimizer's state
grad_error  the relative distance from eager's gradients
bandwidth   for a memory-bound step, the share of a plain copy's speed that it reaches
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import traceback
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.compilers import COMPILERS
from benchmarks.step import Step, seconds
from benchmarks.workloads import STANDARD, WORKLOADS

ROUNDS, ROUND_SECONDS = 5, 0.2
COLUMNS = ("first_s", "step_ms", "saved_mib", "peak_mib", "grad_error", "bandwidth")
MODELS = ("nanogpt_block", "qwen2", "gpt2", "bert", "resnet")
Row = dict[str, Any]


def limit_to_avx2() -> None:
    """For the processes that start from now on: each library reads its variable once."""
    os.environ.update(
        ATEN_CPU_CAPABILITY="avx2",
        MKL_ENABLE_INSTRUCTIONS="AVX2",
        ONEDNN_MAX_CPU_ISA="AVX2",
        TORCHINDUCTOR_CPP_MARCH="x86-64-v3",
        CC=f"{os.environ.get('CC') or 'cc'} -mno-avx512f",
    )


def serve(pipe: Connection, name: str, compiler: str, device: str, autocast: bool) -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FULGURITE_CACHE_DIR"):
            os.environ[variable] = cache
        try:
            step = Step(name, compiler, device, autocast)
            row: Row = {"first_s": seconds(step.run, 1, device), "grads": step.gradient_sample()}
            seconds(step.run, 4, device)
            pipe.send(row)
            while pipe.recv():
                repeats = max(2, int(ROUND_SECONDS / seconds(step.run, 2, device)))
                pipe.send(seconds(step.run, repeats, device))
            row = step.memory()
            if step.workload.tensors_moved:
                row["floor_ms"] = 1000 * step.seconds_at_copy_bandwidth()
            pipe.send(row)
        except Exception:  # noqa: BLE001  A peer's failure is a row of the table.
            pipe.send({"error": traceback.format_exc()[-1500:]})


def measure(
    name: str, compilers: Sequence[str], device: str, together: bool = False, autocast: bool = False
) -> list[Row]:
    """With `together`, the compilers compile at the same time, which needs cores to spare."""
    context, running = multiprocessing.get_context("spawn"), []
    for compiler in compilers:
        ours, theirs = context.Pipe()
        arguments = theirs, name, compiler, device, autocast
        context.Process(target=serve, args=arguments, daemon=True).start()
        theirs.close()
        running.append(({"workload": name, "compiler": compiler}, ours, []))
        if not together:
            ours.poll(None)
    for row, pipe, _ in running:
        row.update(pipe.recv())
    live = [each for each in running if "error" not in each[0]]
    for _ in range(ROUNDS):
        for _, pipe, times in live:
            pipe.send(True)
            times.append(pipe.recv())
    eager = next((row["grads"] for row, _, _ in live if row["compiler"] == "eager"), None)
    for row, pipe, times in live:
        pipe.send(False)
        row.update(pipe.recv(), step_ms=1000 * statistics.median(times))
        if "floor_ms" in row:
            row["bandwidth"] = row["floor_ms"] / row["step_ms"]
        if (grads := row.pop("grads")) and eager:
            mine, wanted = torch.tensor(grads), torch.tensor(eager)
            row["grad_error"] = float((mine - wanted).norm() / wanted.norm())
    return [row for row, _, _ in running]


def show(row: Row) -> None:
    cells = (f"{row[key]:11.4g}" if key in row else " " * 11 for key in COLUMNS)
    print(
        f"{row['workload']:17} {row['compiler']:17}", row.get("error") or "".join(cells), flush=True
    )


def summarize(rows: Sequence[Row], over: str = "") -> None:
    """Geometric means of the best peer's figure over ours."""
    for ours in dict.fromkeys(row["compiler"] for row in rows if "fulgurite" in row["compiler"]):
        for key in ("step_ms", "saved_mib", "peak_mib"):
            ratios = [
                min(peers) / row[key]
                for row in rows
                if row["compiler"] == ours and row.get(key) and (peers := _peers(rows, row, key))
            ]
            if ratios and min(ratios) > 0:
                mean = statistics.geometric_mean(ratios)
                print(
                    f"{key}{over}: the best peer over {ours} is {mean:.2f}x, "
                    f"at least {min(ratios):.2f}x"
                )


def _peers(rows: Sequence[Row], ours: Row, key: str) -> list[float]:
    alike = (row for row in rows if row["workload"] == ours["workload"] and key in row)
    return [row[key] for row in alike if "fulgurite" not in row["compiler"]]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "workloads", nargs="*", help=f"default: the first nine of {', '.join(WORKLOADS)}"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--compilers", default="eager,inductor,fulgurite", help=", ".join(COMPILERS)
    )
    parser.add_argument("--together", action="store_true", help="compile with all at once")
    parser.add_argument(
        "--autocast", action="store_true", help="float32 weights under bfloat16 autocast"
    )
    parser.add_argument(
        "--avx2", action="store_true", help="let no compiler or library use AVX-512"
    )
    parser.add_argument("--json", type=Path, help="write the rows here")
    options = parser.parse_args()
    compilers, rows = options.compilers.split(","), []
    unknown = {name for name in options.workloads if name not in WORKLOADS}
    unknown |= {name for name in compilers if name.partition("@")[0] not in COMPILERS}
    if unknown:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if options.avx2:
        limit_to_avx2()
    print(" " * 36 + "".join(f"{key:>11}" for key in COLUMNS))
    for name in options.workloads or STANDARD:
        for row in measure(name, compilers, options.device, options.together, options.autocast):
            show(row)
            rows.append(row)
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1))
    summarize(rows)
    models = [row for row in rows if row["workload"] in MODELS]
    if 0 < len(models) < len(rows):
        summarize(models, f" of {', '.join(dict.fromkeys(row['workload'] for row in models))}")


if __name__ == "__main__":
    main()
