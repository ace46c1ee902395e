"""Runs PyTorch's own operator database through `default`, against eager.

    python tests/operator_database.py [--samples N] [--device cuda] [NAME ...]

Every operator runs in float32. One that reaches a generated kernel also runs in bfloat16, int64
and bool, on non-contiguous inputs, and with symbolic sizes.
"""

import argparse
import collections
import multiprocessing
import random
import sys
import threading
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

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
            place = traceback.extract_tb(error.__traceback__)[-1]
            message = " ".join(f"{type(error).__name__} in {place.name}: {error}".split())
            yield f"WRONG {name}, {variant}, sample {at}: {message[:300]}"


def check_operator(name, count=2, device="cpu"):
    """The outcome of each sample."""
    # The database's own wrapper reseeds inside the call, which would break the graph.
    original, common_methods_invocations.wrapper_set_seed = (
        common_methods_invocations.wrapper_set_seed,
        unseeded,
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            outcomes = list(check_variant(name, Variant(), count, device))
            for variant in KERNEL_VARIANTS if "fused" in outcomes else ():
                outcomes += check_variant(name, variant, max(1, count // 2), device)
    finally:
        common_methods_invocations.wrapper_set_seed = original
    return outcomes


def job(arguments):
    torch.set_num_threads(1)
    return arguments[0], check_operator(*arguments)


def in_a_worker(arguments):
    """Each thread keeps one process, so that a crash is charged to its operator."""
    if not hasattr(THREAD, "worker"):
        THREAD.worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    try:
        return THREAD.worker.submit(job, arguments).result()
    except BrokenProcessPool:
        del THREAD.worker
        return arguments[0], [f"WRONG {arguments[0]}: its process died"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(OPERATORS))
    parser.add_argument("--samples", type=int, default=4, help="for each operator in float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    options = parser.parse_args()
    totals, reasons = collections.Counter(), collections.defaultdict(set)
    jobs = [(name, options.samples, options.device) for name in options.names]
    with ThreadPoolExecutor(options.jobs) as pool:
        for name, outcomes in pool.map(in_a_worker, jobs):
            for outcome in outcomes:
                kind, _, reason = outcome.partition(": ")
                if outcome.startswith("WRONG"):
                    print(outcome, flush=True)
                    kind = "WRONG"
                elif kind == "eager":
                    reasons[reason].add(name)
                totals[kind] += 1
    for reason, names in sorted(reasons.items()):
        print(f"in eager, as {reason}: {', '.join(sorted(names))}")
    print(f"{len(jobs)} operators; samples: {dict(totals.most_common())}")
    return 1 if totals["WRONG"] else 0


if __name__ == "__main__":
    sys.exit(main())
