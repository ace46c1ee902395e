"""Runs every GPU check and benchmark within ten minutes, the most important first.

The shares of time are meant for one H100 and 16 cores. A stage that ends early leaves its time to
the later ones, and one that overruns is stopped. Each command's output goes to a file of the
output folder as it comes, and `summary.json` is written again after each stage.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

ROOT = Path(__file__).parent.parent
# How long an interrupted command may take to write its summary.
GRACE_SECONDS = 3.0
# Each holds memory on the device, and a container may show all the cores of its host.
MAX_PROCESSES = 16
PASSED, FAILED, OUT_OF_TIME, NOT_STARTED = "passed", "failed", "out of time", "not started"
# The standard workloads in groups, the models first.
MODELS = ("bert", "gpt2", "nanogpt_block", "resnet")
LAYERS = ("add_rms_norm", "dropout_add_norm", "swiglu", "cross_entropy")
LARGEST = "qwen2"

_OPERATOR_SLICE = """
import random, sys
sys.path.insert(0, "tests")
import operator_database as database
sys.argv += random.Random(int(sys.argv.pop(1))).sample(sorted(database.OPERATORS), 48)
sys.exit(database.main())
"""


class Stage(NamedTuple):
    name: str
    # Its part of the time, relative to the other stages.
    share: float
    # The arguments of Python processes that run side by side, by the name of their log.
    commands: Mapping[str, Sequence[str]]


def stages(device: str, out: Path, seed: int) -> list[Stage]:
    cores, on_device = min(os.cpu_count() or 1, MAX_PROCESSES), ("--device", device)
    half = max(cores // 2, 1)
    thunder = ["thunder"] if importlib.util.find_spec("thunder") else []
    with_graphs = ["inductor-graphs", "fulgurite-graphs"]
    compilers = ["eager", "inductor", *thunder, "fulgurite", *with_graphs]

    def pytest(name: str, share: float, *paths: str) -> Stage:
        workers = ["-n", str(cores)] if importlib.util.find_spec("xdist") else []
        marker = "cuda" if device == "cuda" else "not cuda"
        options = ["-v", "--tb=short", "-m", marker, f"--junitxml={out / name}.xml", *workers]
        return Stage(name, share, {name: ["-m", "pytest", *options, *paths]})

    def compare(name: str, share: float, workloads: Sequence[str], among: Sequence[str]) -> Stage:
        options = ["--compilers", ",".join(among), "--together", "--json", f"{out / name}.json"]
        command = ["-m", "benchmarks.compare", *workloads, *on_device, *options]
        return Stage(name, share, {name: command})

    refusals = {
        f"refusals-{name}": ["-m", "benchmarks.gpu", *on_device, "--refusals-of", name]
        for name in (LARGEST, *MODELS, *LAYERS)
    }
    operators = ["-c", _OPERATOR_SLICE, str(seed), "--samples", "2", "--jobs", str(half)]
    programs = ["tests/generated_programs.py", "--examples", "20", *on_device, "--seed"]
    sweeps = {f"programs-{at}": [*programs, str(seed + at)] for at in range(half)}
    overhead = ["-m", "benchmarks.overhead", *on_device, "--compilers"]
    # A timed stage has one command, so that it has the device to itself.
    return [
        pytest(
            "kernels",
            65,
            "tests/lowering/nvfuser",
            "tests/lowering/triton",
            "tests/runtime/cuda_graphs",
            "tests/passes/test_pad_matmuls.py",
        ),
        Stage("refusals", 55, refusals),
        compare("models", 145, MODELS, compilers),
        pytest("parity", 55, "tests/parity"),
        # In two turns, since six copies of it may not fit into the device's memory.
        compare("largest", 45, [LARGEST], ["eager", "inductor", "fulgurite"]),
        compare("layers", 80, LAYERS, compilers),
        Stage("sweeps", 45, {"operators": [*operators, *on_device], **sweeps}),
        compare("largest-others", 45, [LARGEST], [*thunder, *with_graphs]),
        Stage(
            "overhead", 35, {"overhead": [*overhead, "eager,inductor,fulgurite,fulgurite-graphs"]}
        ),
    ]


def run_stages(plan: Sequence[Stage], seconds: float, out: Path) -> bool:
    """Whether every command ran to its end and succeeded."""
    end, summary = time.monotonic() + seconds, {}
    for stage in plan:
        summary[stage.name] = {
            "seconds": 0.0,
            "commands": dict.fromkeys(stage.commands, NOT_STARTED),
        }
    for at, stage in enumerate(plan):
        (out / "summary.json").write_text(json.dumps(summary, indent=1))
        start = time.monotonic()
        # Time that earlier stages have left goes to this one first.
        reserved = seconds * sum(s.share for s in plan[at + 1 :]) / sum(s.share for s in plan)
        outcomes = _run(stage, end - reserved, out)
        taken = round(time.monotonic() - start, 1)
        summary[stage.name] = {"seconds": taken, "commands": outcomes}
        trouble = [f"{name}.log: {how}" for name, how in outcomes.items() if how != PASSED]
        print(f"{stage.name:15} {taken:6.1f} s  {', '.join(trouble) or PASSED}", flush=True)
    (out / "summary.json").write_text(json.dumps(summary, indent=1))
    return all(how == PASSED for each in summary.values() for how in each["commands"].values())


def _run(stage: Stage, deadline: float, out: Path) -> dict[str, str]:
    running: dict[str, subprocess.Popen[bytes]] = {}
    grace = min(GRACE_SECONDS, max(deadline - time.monotonic(), 0) / 4)
    try:
        for name, arguments in stage.commands.items():
            with (out / f"{name}.log").open("wb") as log:
                running[name] = subprocess.Popen(
                    [sys.executable, *arguments],
                    cwd=ROOT,
                    env=os.environ | {"PYTHONUNBUFFERED": "1", "OMP_WAIT_POLICY": "passive"},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    # In a group of its own, so that its workers can be stopped with it.
                    process_group=0,
                )
        _wait(running, deadline - grace)
        outcomes = {
            name: _outcome(process.poll(), out / f"{name}.json")
            for name, process in running.items()
        }
        _signal(running, signal.SIGINT)
        _wait(running, deadline)
        return outcomes
    finally:
        _signal(running, signal.SIGKILL)
        for process in running.values():
            process.wait()


def _outcome(status: int | None, table: Path) -> str:
    if status is None:
        return OUT_OF_TIME
    # `compare` makes a row of a compiler's error, and succeeds.
    rows: list[dict[str, Any]] = json.loads(table.read_text()) if table.exists() else []
    broken = any("error" in row and "fulgurite" in row["compiler"] for row in rows)
    return FAILED if status or broken else PASSED


def _wait(running: Mapping[str, "subprocess.Popen[bytes]"], deadline: float) -> None:
    for process in running.values():
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))


def _signal(running: Mapping[str, "subprocess.Popen[bytes]"], number: int) -> None:
    for process in running.values():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)


def check_refusals(workload: str, device: str) -> bool:
    """Whether a step runs with every region as a kernel, and no graph in eager."""
    from benchmarks.step import Step, seconds  # It imports transformers, which takes seconds.

    step = Step(workload, "fulgurite", device)
    seconds(step.run, 1, device)
    report = step.compiled.explain()
    refused = [what for what in report.fallbacks if what.startswith("the fusion at")]
    print(report, *refused, *report.in_eager, sep="\n")
    return report.fusions > 0 and not refused and not report.in_eager


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stages", nargs="*", help="default: all. Those named share all the time")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="a new folder")
    parser.add_argument("--seconds", type=float, default=570, help="for all stages together")
    parser.add_argument("--seed", type=int, default=0, help="picks the operators and programs")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--refusals-of", metavar="WORKLOAD", help="run only this one check")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        print(f"There is no GPU that torch {torch.__version__} can use.", file=sys.stderr)
        return 2
    if options.refusals_of:
        return 0 if check_refusals(options.refusals_of, options.device) else 1
    out = options.out.resolve()
    plan = {stage.name: stage for stage in stages(options.device, out, options.seed)}
    if unknown := [name for name in options.stages if name not in plan]:
        parser.error(f"there is no stage {', '.join(unknown)}; choose from {', '.join(plan)}")
    if (out / "summary.json").exists():
        parser.error(f"{out} holds the results of an earlier run; name another folder with --out")
    out.mkdir(parents=True, exist_ok=True)
    card = torch.cuda.get_device_name() if options.device == "cuda" else "no GPU"
    machine = f"{card}, {os.cpu_count()} cores, torch {torch.__version__}"
    (out / "machine.txt").write_text(machine + "\n")
    print(f"{machine}; results in {out}", flush=True)
    chosen = [plan[name] for name in dict.fromkeys(options.stages or plan)]
    return 0 if run_stages(chosen, options.seconds, out) else 1


if __name__ == "__main__":
    # As an exception, so that the running stage is stopped too.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.exit(main())
