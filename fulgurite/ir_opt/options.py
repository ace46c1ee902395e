"""The command line. This imports nothing slow."""

import argparse
from collections.abc import Sequence
from pathlib import Path


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "ir-opt",
        description="Run Fulgurite's passes on an IR file.",
        epilog="example: ir-opt model.mlir -p 'autodiff,decompose,fuse' --check",
    )
    add = parser.add_argument
    add("file", nargs="?", default="-", help="default: standard input")
    add("-p", "--passes", action="append", default=[], metavar="PIPELINE", help="such as 'default'")
    add("-o", "--output", default="-", metavar="FILE", help="default: standard output")
    add(
        "--load",
        action="append",
        default=[],
        type=Path,
        metavar="FILE.py",
        help="add passes, ops and dialects",
    )
    add("--list-passes", action="store_true", help="list the passes and their options")

    group = parser.add_argument_group("what to write")
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--emit",
        choices=("ir", "source", "stablehlo", "dot"),
        help="the module, its kernels, StableHLO or a Graphviz graph",
    )
    add("--run", action="store_true", help="the results and gradients, on made-up inputs")
    add("--reduce", action="store_true", help="the fewest ops that fail in the same way")
    _flag(group, "print-op-generic", "write ops in MLIR's generic form")
    _flag(group, "print-debuginfo", "give each op its source location")

    add = parser.add_argument_group("for --emit stablehlo").add_argument
    add("--size", action="append", default=[], type=_size, metavar="s0=8", help="fix a symbol")
    add("--entry", metavar="FUNCTION", help="write only this function, as @main")

    group = parser.add_argument_group("testing")
    add = group.add_argument
    _flag(group, "check", "run after each pass, and stop at one that changes results")
    _flag(group, "split-input-file", "treat the parts between '// -----' lines apart")
    _flag(group, "verify-diagnostics", "require just the errors that expected-error comments state")
    add("--seed", type=int, default=0, help="for made-up inputs and random ops")
    add("--max-memory", type=float, metavar="GiB", help="the most to run; default: the machine's")

    group = parser.add_argument_group("watching, on standard error")
    for when in ("before", "after"):
        flags = f"--print-ir-{when}", f"--mlir-print-ir-{when}"
        group.add_argument(*flags, default="", metavar="PASSES", help=f"the IR {when} these passes")
        _flag(group, f"print-ir-{when}-all", f"the IR {when} each pass")
    _flag(group, "print-ir-after-change", "the IR after each pass that changes it")
    _flag(group, "timing", "the time that each pass takes")
    _flag(group, "traceback", "Python's traceback with an error")
    return parser


def _size(text: str) -> tuple[str, int | float]:
    name, _, value = text.partition("=")
    try:
        return name, float(value) if name.startswith("k") else int(value)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"write a symbol and a number, as s0=8, not {text!r}"
        ) from None


def _flag(group: "argparse._ArgumentGroup", name: str, help: str) -> None:
    # mlir-opt's spelling works too.
    also = [f"--mlir-{name}"] if name.startswith(("print-", "timing")) else []
    group.add_argument(f"--{name}", *also, action="store_true", help=help)


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser()
    options = parser.parse_args(argv)
    if options.reduce and (options.split_input_file or options.verify_diagnostics):
        parser.error("--reduce works on one module that fails; drop the other testing options")
    if (options.size or options.entry) and options.emit != "stablehlo":
        parser.error("--size and --entry are for --emit stablehlo")
    if not -(2**63) <= options.seed < 2**64:
        parser.error("--seed must fit in 64 bits")
    return options
