"""Runs every GPU check and benchmark, the most important first.

Each command's output goes to a file of the output folder.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parent.parent
# Each holds memory on the device, and a container may show all the cores of its host.
MAX_PROCESSES = 16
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
    # The arguments of Python processes that run side by side, by the name of their log.
    commands: Mapping[str, Sequence[str]]


def stages(device: str, out: Path, seed: int) -> list[Stage]:
    cores, on_device = min(os.cpu_count() or 1, MAX_PROCESSES), ("--device", device)
    half = max(cores // 2, 1)
    thunder = ["thunder"] if importlib.util.find_spec("thunder") else []
    with_graphs = ["inductor-graphs", "fulgurite-graphs"]
    compilers = ["eager", "inductor", *thunder, "fulgurite", *with_graphs]

    def pytest(name: str, *paths: str) -> Stage:
        workers = ["-n", str(cores)] if importlib.util.find_spec("xdist") else []
        marker = "cuda" if device == "cuda" else "not cuda"
        options = ["-v", "--tb=short", "-m", marker, f"--junitxml={out / name}.xml", *workers]
        return Stage(name, {name: ["-m", "pytest", *options, *paths]})

    def compare(name: str, workloads: Sequence[str], among: Sequence[str]) -> Stage:
        options = ["--compilers", ",".join(among), "--together", "--json", f"{out / name}.json"]
        command = ["-m", "benchmarks.compare", *workloads, *on_device, *options]
        return Stage(name, {name: command})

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
            "tests/lowering/nvfuser",
            "tests/lowering/triton",
            "tests/runtime/cuda_graphs",
            "tests/passes/test_pad_matmuls.py",
        ),
        Stage("refusals", refusals),
        compare("models", MODELS, compilers),
        pytest("parity", "tests/parity"),
        # In two turns, since six copies of it may not fit into the device's memory.
        compare("largest", [LARGEST], ["eager", "inductor", "fulgurite"]),
        compare("layers", LAYERS, compilers),
        Stage("sweeps", {"operators": [*operators, *on_device], **sweeps}),
        compare("largest-others", [LARGEST], [*thunder, *with_graphs]),
        Stage("overhead", {"overhead": [*overhead, "eager,inductor,fulgurite,fulgurite-graphs"]}),
    ]


def run_stage(stage: Stage, out: Path) -> bool:
    """Whether every command succeeded."""

    def succeeds(name: str) -> bool:
        with (out / f"{name}.log").open("wb") as log:
            command = [sys.executable, "-u", *stage.commands[name]]
            status = subprocess.call(command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT)
        # `compare` makes a row of a compiler's error, and succeeds.
        rows = json.loads(table.read_text()) if (table := out / f"{name}.json").exists() else []
        return not status and not any("error" in x and "fulgurite" in x["compiler"] for x in rows)

    with ThreadPoolExecutor(len(stage.commands)) as pool:
        outcomes = dict(zip(stage.commands, pool.map(succeeds, stage.commands), strict=True))
    failed = [f"{name}.log" for name, passed in outcomes.items() if not passed]
    print(f"{stage.name:15} {'see ' + ', '.join(failed) if failed else 'passed'}", flush=True)
    return not failed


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
    parser.add_argument("stages", nargs="*", help="default: all")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="a new folder")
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
    if (out / "machine.txt").exists():
        parser.error(f"{out} holds the results of an earlier run; name another folder with --out")
    out.mkdir(parents=True, exist_ok=True)
    card = torch.cuda.get_device_name() if options.device == "cuda" else "no GPU"
    machine = f"{card}, {os.cpu_count()} cores, torch {torch.__version__}"
    (out / "machine.txt").write_text(machine + "\n")
    print(f"{machine}; results in {out}", flush=True)
    os.environ["OMP_WAIT_POLICY"] = "passive"
    outcomes = [run_stage(plan[name], out) for name in dict.fromkeys(options.stages or plan)]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
