"""`python -m fulgurite.conformance`: runs the checks on one target, and reports."""

import argparse
import collections
import fnmatch
import textwrap
import traceback
from collections.abc import Sequence

import torch

from fulgurite import targets
from fulgurite.conformance import CHECKS, Skipped


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m fulgurite.conformance", description="Hold a target's kernels to PyTorch's."
    )
    parser.add_argument("target", help=f"its name under the entry point {targets.ENTRY_POINTS}")
    parser.add_argument(
        "checks", nargs="*", help="names or patterns, such as 'exp-*'; default: all"
    )
    parser.add_argument("--device", help="default: the first of the target's type")
    parser.add_argument("-v", "--verbose", action="store_true", help="list each, with tracebacks")
    options = parser.parse_intermixed_args(argv)
    try:
        target = targets.target(options.target)
        if missing := target.missing():
            raise ValueError(missing)
        device = str(torch.empty(0, device=options.device or target.device_type).device)
    except (ValueError, RuntimeError, AssertionError) as error:  # The last is for a missing CUDA.
        parser.error(str(error))
    chosen = {pattern: fnmatch.filter(CHECKS, pattern) for pattern in options.checks or ["*"]}
    if unknown := [pattern for pattern, names in chosen.items() if not names]:
        parser.error(f"no check is named {unknown[0]!r}")

    counts = collections.Counter[str]()
    for name in dict.fromkeys(name for names in chosen.values() for name in names):
        outcome, details = _run(name, target, device, options.verbose)
        counts[outcome] += 1
        if options.verbose or outcome == "failed":
            print(f"{name} {outcome}\n{textwrap.indent(details, '    ')}".rstrip(), flush=True)
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped")))
    return 0 if counts["passed"] and not counts["failed"] else 1


def _run(name: str, target: targets.Target, device: str, is_verbose: bool) -> tuple[str, str]:
    torch.manual_seed(0)
    try:
        CHECKS[name](target, device)
    except Skipped as reason:
        return "skipped", str(reason)
    except Exception as error:  # noqa: BLE001  A target under test may raise anything.
        describe = traceback.format_exception if is_verbose else traceback.format_exception_only
        return "failed", "".join(describe(error))
    return "passed", ""
