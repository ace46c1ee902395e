"""Stores what the compiler emits for each workload, to show what a change does to it.

    python -m benchmarks.emitted before; git switch BRANCH; python -m benchmarks.emitted after
    diff -r before after

It builds and runs no kernel, so it needs neither a GPU nor its compilers.
"""

import argparse
from pathlib import Path

import torch

import fulgurite
from benchmarks.workloads import STANDARD, WORKLOADS
from fulgurite.ir_opt.emit import kernel_source

SUFFIXES = {"c": "c", "nvfuser": "nvfuser.py", "triton": "triton.py"}


def store(name: str, targets: list[str], folder: Path) -> None:
    torch.manual_seed(0)
    workload = WORKLOADS[name](False)
    captured = fulgurite.lower(workload.model.train(), kwargs=workload.inputs).ir
    for target in targets:
        module = captured.clone()
        fulgurite.run_pipeline(module, f"default{{target={target}}}")
        (folder / f"{name}.{target}.mlir").write_text(fulgurite.format_module(module))
        (folder / f"{name}.{SUFFIXES[target]}").write_text(kernel_source(module))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workloads", nargs="+", default=STANDARD, choices=WORKLOADS)
    parser.add_argument("--targets", nargs="+", default=list(SUFFIXES), choices=SUFFIXES)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.workloads:
        store(name, options.targets, options.folder)


if __name__ == "__main__":
    main()
