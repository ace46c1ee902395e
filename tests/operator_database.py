"""Runs PyTorch's own operator database through `default`, against eager.

    python tests/operator_database.py [--samples N] [--device cuda] [NAME ...]
    python tests/operator_database.py --gradcheck [--log FILE] [NAME ...]

Every operator runs in float32. One that reaches a generated kernel also runs in bfloat16, int64
and bool, on non-contiguous inputs, and with symbolic sizes.

With `--gradcheck`, one small sample of each runs in float64 under `gradcheck` and `gradgradcheck`,
with forward mode and batches wherever the database says that eager has them. `--log` gets a line
for each operator, and those that it has already are not run again.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import multiprocessing
import random
import re
import sys
import threading
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import fulgurite
from fulgurite.dialects import fusion

OPERATORS = {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}
# Their values are whatever was in memory.
UNINITIALIZED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty")
UNINITIALIZED += ("new_empty_strided", "resize_", "resize_as_")
# A compiled program draws other numbers than eager, from the same distribution.
OWN_DRAWS = ("rand_like", "nn.functional.dropout", "nn.functional.multi_head_attention_forward")
OWN_DRAWS += ("nn.functional.scaled_dot_product_attention",)
OWN_DRAWS += ("nn.functional.fractional_max_pool2d", "nn.functional.fractional_max_pool3d")
THREAD = threading.local()


class Variant(NamedTuple):
    dtype: torch.dtype = torch.float32
    contiguous: bool = True
    dynamic: bool = False


KERNEL_VARIANTS = (
    *map(Variant, (torch.bfloat16, torch.int64, torch.bool)),
    Variant(contiguous=False),
    Variant(dynamic=True),
)


def unseeded(op, *args, **kwargs):
    return op(*args, **kwargs)


def run(function, leaves, spec):
    """Outputs, inputs afterwards, and gradients, from copies of the inputs."""
    torch.manual_seed(0)
    leaves = [copy(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    outputs = pytree.tree_leaves(function(*pytree.tree_unflatten(leaves, spec)))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    inputs = [tensor for tensor in tensors if tensor.requires_grad]
    ends = [y for y in outputs if isinstance(y, torch.Tensor) and y.requires_grad]
    ends = [y for y in ends if y.layout is torch.strided]
    generator = torch.Generator().manual_seed(1)
    cotangents = [torch.randn(y.shape, generator=generator).to(y.device, y.dtype) for y in ends]
    grads = torch.autograd.grad(ends, inputs, cotangents, allow_unused=True) if ends else ()
    return {"output": outputs, "input": tensors, "gradient": grads}


def copy(tensor):
    if tensor.layout is not torch.strided:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    storage = tensor.untyped_storage().clone()
    twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    twin.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return twin.requires_grad_(tensor.requires_grad)


def layout(tensor):
    if tensor.layout is not torch.strided or not tensor.numel():
        return None
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def widened(leaf):
    if isinstance(leaf, torch.Tensor) and leaf.dtype == torch.bfloat16:
        return leaf.detach().float().requires_grad_(leaf.requires_grad)
    return torch.float32 if leaf is torch.bfloat16 else leaf


def compare(got, want, exact, *, values):
    """`exact` computes in float32, for where eager's own rounding in bfloat16 is the larger."""
    for kind in want:
        assert len(got[kind]) == len(want[kind]), f"the count of {kind}s differs"
        for at, (mine, eager) in enumerate(zip(got[kind], want[kind], strict=True)):
            where = f"{kind} {at}"
            if not isinstance(eager, torch.Tensor) or not isinstance(mine, torch.Tensor):
                assert mine == eager or (mine != mine and eager != eager), f"{where}: {mine}"
                continue
            assert (mine.dtype, mine.shape) == (eager.dtype, eager.shape), f"{where}: type"
            assert mine.requires_grad == eager.requires_grad, f"{where}: requires_grad"
            assert kind == "gradient" or layout(mine) == layout(eager), f"{where}: strides"
            if values:
                try:
                    assert_close(mine, eager, where)
                except AssertionError:
                    if eager.dtype != torch.bfloat16:
                        raise
                    assert_close(mine, exact()[kind][at].to(eager.dtype), where)


def assert_close(mine, eager, where):
    mine, eager = (x.detach().to_dense() for x in (mine, eager))
    tolerance = {}
    if eager.is_floating_point() or eager.is_complex():
        scale = eager.abs().nan_to_num(0, 0, 0).max().item() if eager.numel() else 0
        relative = 3e-2 if eager.dtype.itemsize == 2 else 1e-4
        tolerance = {"rtol": relative, "atol": relative / 4 * max(scale, 0.1)}
    torch.testing.assert_close(
        mine, eager, equal_nan=True, msg=lambda text: f"{where}: {text}", **tolerance
    )


def check_sample(name, sample, variant):
    """`fused`, `compiled`, `eager: why` or `invalid`. Raises if the result is wrong."""
    op = OPERATORS[name].op
    sample = sample if variant.contiguous else sample.noncontiguous()
    leaves, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))

    def function(first, args, kwargs):
        return op(first, *args, **kwargs)

    try:
        want = run(function, leaves, spec)
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
        return "invalid"
    program = fulgurite.lower(function, dynamic=variant.dynamic).run_passes("default")
    got = run(program, leaves, spec)
    values = OPERATORS[name].name not in (*UNINITIALIZED, *OWN_DRAWS)
    compare(got, want, lambda: run(function, list(map(widened, leaves)), spec), values=values)
    executables = (graph.executable for graph in program.graphs if graph.executable)
    for launcher in (launcher for each in executables for launcher in each.launchers.values()):
        assert launcher.target == fusion.target_of(launcher.op), "a region was refused"
    report = program.explain()
    if refusals := [what for what in report.fallbacks if what.startswith("a graph in eager")]:
        return f"eager: {refusals[0].partition(': ')[2]}"
    if report.graph_breaks or not report.compilations:
        return "not captured by Dynamo"
    return "fused" if report.fusions else "compiled"


def check_variant(name, variant, count, device):
    op = OPERATORS[name]
    if not op.supports_dtype(variant.dtype, device):
        return
    needs_grad = op.supports_autograd and variant.dtype in op.supported_backward_dtypes(device)
    needs_grad = needs_grad and variant.dtype.is_floating_point
    torch.manual_seed(0)
    try:
        samples = list(enumerate(op.sample_inputs(device, variant.dtype, requires_grad=needs_grad)))
    except NotImplementedError:  # The simulator has no sparse tensors.
        yield "invalid"
        return
    for at, sample in random.Random(str(variant)).sample(samples, min(count, len(samples))):
        torch._dynamo.reset()
        try:
            yield check_sample(name, sample, variant)
        except Exception as error:  # noqa: BLE001
            yield f"WRONG {name}, {variant}, sample {at}: {summary(error)}"


def summary(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    return " ".join(f"{type(error).__name__} in {place.name}: {error}".split())[:300]


@contextlib.contextmanager
def without_reseeding():
    """The database's own wrapper reseeds inside the call, which would break the graph."""
    with (
        mock.patch.object(common_methods_invocations, "wrapper_set_seed", unseeded),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def check_operator(name, count=2, device="cpu"):
    """The outcome of each sample."""
    with without_reseeding():
        outcomes = list(check_variant(name, Variant(), count, device))
        for variant in KERNEL_VARIANTS if "fused" in outcomes else ():
            outcomes += check_variant(name, variant, max(1, count // 2), device)
    return outcomes


def gradchecks(op, function, sample):
    """Raises if a derivative of `function(first, args, kwargs)` is not the numerical one."""
    leaves, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    varying = [at for at, x in enumerate(leaves) if getattr(x, "requires_grad", False)]

    def of_tensors(*tensors):
        given = dict(enumerate(leaves)) | dict(zip(varying, tensors, strict=True))
        first, args, kwargs = pytree.tree_unflatten(list(given.values()), spec)
        torch.default_generator.manual_seed(0)
        results = op.gradcheck_wrapper(lambda x, *a, **k: function(x, a, k), first, *args, **kwargs)
        results = pytree.tree_leaves(sample.output_process_fn_grad(results))
        return tuple(y for y in results if isinstance(y, torch.Tensor))

    inputs = [copy(leaves[at]) for at in varying]
    options = {"fast_mode": True, "check_undefined_grad": False}
    options["nondet_tol"] = max(op.gradcheck_nondet_tol, 1e-12)
    torch.autograd.gradcheck(
        of_tensors,
        inputs,
        check_batched_grad=op.check_batched_grad,
        check_forward_ad=op.supports_forward_ad,
        check_batched_forward_grad=op.supports_forward_ad and op.check_batched_forward_grad,
        **options,
    )
    if op.supports_gradgrad:
        torch.autograd.gradgradcheck(
            of_tensors,
            inputs,
            check_batched_grad=op.check_batched_gradgrad,
            check_fwd_over_rev=op.supports_fwgrad_bwgrad,
            **options,
        )


def small_samples(op, device):
    """Those with few elements first, but not so few that the operator has nothing to do."""

    def size(sample):
        leaves = pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
        counts = [x.numel() for x in leaves if getattr(x, "requires_grad", False)]
        return not counts or min(counts) == 0, max(counts, default=0) < 4, sum(counts)

    torch.manual_seed(0)
    samples = op.sample_inputs(device, torch.float64, requires_grad=True)
    return sorted(itertools.islice(samples, 40), key=size)[:3]


def check_derivatives(name, device="cpu"):
    """`compiled`, `eager: why`, `no gradient`, or `invalid` if eager fails the checks too."""
    op = OPERATORS[name]
    if not op.supports_autograd or torch.float64 not in op.supported_backward_dtypes(device):
        return ["no gradient"]

    def function(first, args, kwargs):
        return op.op(first, *args, **kwargs)

    def is_valid(sample):
        with contextlib.suppress(Exception):
            return gradchecks(op, function, sample) is None

    with without_reseeding():
        if (sample := next(filter(is_valid, small_samples(op, device)), None)) is None:
            return ["invalid"]
        torch._dynamo.reset()
        program = fulgurite.lower(function, dynamic=False).run_passes("default")
        try:
            gradchecks(op, program, sample)
        except Exception as error:  # noqa: BLE001
            return [f"WRONG {name}: {summary(error)}"]
    report = program.explain()
    reasons = [what.partition(" in eager: ")[2] for what in report.in_eager]
    reasons += ["Dynamo does not capture it"] * bool(report.graph_breaks or not report.compilations)
    # Without the place, which would tell equal reasons apart.
    return [f"eager: {re.sub(r'^[^ ]+:[0-9]+: ', '', reasons[0])}" if reasons else "compiled"]


def job(check, name):
    torch.set_num_threads(1)
    return name, check(name)


def in_a_worker(check, name):
    """Each thread keeps one process, so that a crash is charged to its operator."""
    if not hasattr(THREAD, "worker"):
        THREAD.worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    try:
        return THREAD.worker.submit(job, check, name).result()
    except BrokenProcessPool:
        del THREAD.worker
        return name, [f"WRONG {name}: its process died"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(OPERATORS))
    parser.add_argument("--samples", type=int, default=4, help="for each operator in float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--gradcheck", action="store_true")
    parser.add_argument("--log", type=Path)
    options = parser.parse_args()
    check = functools.partial(check_operator, count=options.samples, device=options.device)
    if options.gradcheck:
        check = functools.partial(check_derivatives, device=options.device)
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    found = {name: outcomes for name, *outcomes in (line.split("\t") for line in lines)}
    left = [name for name in options.names if name not in found]
    with ThreadPoolExecutor(options.jobs) as pool:
        for name, outcomes in pool.map(functools.partial(in_a_worker, check), left):
            found[name] = outcomes = [" ".join(outcome.split()) for outcome in outcomes]
            if options.log:
                with options.log.open("a") as log:
                    print(name, *outcomes, sep="\t", file=log)
    totals, reasons = collections.Counter(), collections.defaultdict(set)
    for name, outcome in ((op, each) for op in options.names for each in found[op]):
        kind, _, reason = outcome.partition(": ")
        if outcome.startswith("WRONG"):
            print(outcome)
            kind = "WRONG"
        elif kind == "eager":
            reasons[reason].add(name)
        totals[kind] += 1
    for reason, names in sorted(reasons.items()):
        print(f"in eager, as {reason}: {', '.join(sorted(names))}")
    print(f"{len(options.names)} operators; samples: {dict(totals.most_common())}")
    return 1 if totals["WRONG"] else 0


if __name__ == "__main__":
    sys.exit(main())
