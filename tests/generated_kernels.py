"""Runs generated programs through a target for CUDA, and holds them to eager.

python tests/generated_kernels.py [--target nvfuser] [--examples N] [--seed N]

Schedulers change with the sizes, so these include real widths and odd ones. Every other program
has symbolic sizes. A program counts once it has launched a kernel.
"""

import argparse
import collections
import gc
import itertools
import os
import sys
import warnings

import generated_programs as programs
import torch

import fulgurite

SIZES = ((3, 4), (12, 70), (8, 768), (33, 257), (2, 11), (5, 2), (1, 4), (4, 1), (0, 3))
SIZES += ((130, 300), (4, 4096), (1031, 6), (2, 8191), (512, 64), (16, 1600), (64, 128))
DTYPES = (torch.float32,) * 4 + (torch.bfloat16,) * 3
DTYPES += (torch.float64, torch.int64, torch.int32, torch.bool)
# Valid indices into the dimension that is put in, with the shape of y.
_INDICES = "({y}.abs() * 7).nan_to_num().clamp(0, 99).long() % {x}.shape[DIM]"
EXPRESSIONS = (
    *(each for each in programs.EXPRESSIONS if "torch.tensor" not in each),
    *("{x}.repeat(*[2] * {x}.ndim)", "{x}.roll(1, {d})"),
    *(
        "torch.cat({x}.chunk(2, {d})[::-1], {d})",
        "{x}.unsqueeze(1).expand(-1, 2, -1).flatten(0, 1)",
    ),
    *("{x} - {x}.mean({d}, keepdim=True)", "{x}.logsumexp({d})"),
    *(
        "F.rms_norm({x}, {x}.shape[-1:], {y}, 0.5)",
        "F.layer_norm({x}, {x}.shape[-1:], {y}, {y}, 0.5)",
    ),
    *("F.batch_norm({x}, None, None, training=True, eps=0.5)", "F.group_norm({x}, 1, eps=0.5)"),
    *("F.silu({x}) * {y}", "({x} > 0).sum({d})", "({x} > 0).any({d})", "F.pad({x}, (0, 0, 2, 0))"),
    f"F.embedding({_INDICES.replace('DIM', '0')}.flatten()[:5], {{x}})",
    f"{{x}}.gather(-1, {_INDICES.replace('DIM', '-1')})",
    f"F.cross_entropy({{x}}, {_INDICES.replace('DIM', '-1')}.flatten()[: len({{x}})])",
)


def check(example, target, dynamic):
    """Raises unless the program agrees with eager. Returns the launchers of its regions."""
    torch._dynamo.reset()
    function = programs.define(example.source)
    program = fulgurite.lower(function, dynamic=dynamic or None)
    program = program.run_passes(f"default{{target={target}}}")
    for call in example.calls:
        want, _ = programs.observe(function, example, call, "cuda")
        programs.compare(program, example, call, "cuda", want, "all passes")
    torch.cuda.synchronize()
    executables = (graph.executable for graph in program.graphs if graph.executable)
    return {launcher for each in executables for launcher in each.launchers.values()}


def sweep(target, count, seed):
    """Prints each program that is wrong or refused, and returns the counts."""
    counts = collections.Counter()

    def report(example):
        if counts["agree"] + counts["WRONG"] >= count:
            return
        dynamic, problems = counts["drawn"] % 2 == 1, []
        counts["drawn"] += 1
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                launchers = check(example, target, dynamic)
            problems = [str(w.message) for w in caught if "refused a fusion" in str(w.message)]
            counts["agree"] += bool(launchers)
            counts["regions"] += len(launchers)
            counts["refused"] += sum(x.target != target or bool(x.refusal) for x in launchers)
        except Exception as error:  # noqa: BLE001
            counts["WRONG"] += 1
            problems = [f"WRONG: {type(error).__name__}: {' '.join(str(error).split())[:400]}"]
            if "VIRTUAL_GPU_BUILD" in os.environ:
                sys.modules["virtual_gpu"].clear_fault()
        for problem in problems:
            print(f"{problem}\n{dynamic=} {example!r}\n{example.source}\n", flush=True)
        if counts["drawn"] % 100 == 0:
            print(dict(counts), flush=True)

    choices = {"expressions": EXPRESSIONS, "sizes": SIZES, "dtypes": DTYPES}
    for batch in itertools.count(1000 * seed):
        programs.for_examples(min(count, 100), batch, report, **choices)
        if counts["agree"] + counts["WRONG"] >= count:
            return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="nvfuser", choices=("nvfuser", "triton"))
    parser.add_argument("--examples", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # Dynamo collects garbage after each compilation, and need not walk all of torch for it.
    gc.freeze()
    counts = sweep(options.target, options.examples, options.seed)
    print(dict(counts))
    return 1 if counts["WRONG"] or 100 * counts["refused"] >= counts["regions"] else 0


if __name__ == "__main__":
    sys.exit(main())
