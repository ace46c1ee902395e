"""The same cases, executed by nvFuser on a device."""

import os
import subprocess
import sys

import generated_kernels
import pytest
import torch
import torch.nn.functional as F
from lowering.nvfuser import checks

import fulgurite
from fulgurite.conformance import CHECKS, Skipped, check_case
from fulgurite.conformance.generated import generated_case
from fulgurite.ir.value import OPERATORS
from fulgurite.lowering.nvfuser import TARGET

pytestmark = [pytest.mark.nvfuser, pytest.mark.cuda]

# In a process of its own, since a failed assertion leaves the device unusable.
BAD_INDEX = """
import sys, torch, fulgurite
table, ids = torch.randn(4, 8, device="cuda"), torch.tensor([0, int(sys.argv[1])], device="cuda")
embed = lambda ids, table: torch.nn.functional.embedding(ids * 1, table)
fulgurite.lower(embed).run_passes("default{target=nvfuser}")(ids, table)
torch.cuda.synchronize()
"""


@checks.each_check
def test_conformance(name):
    is_narrow = name.endswith(("-i8", "-u8", "-i16"))
    try:
        CHECKS[name](TARGET, "cuda:0")
    except Skipped as skipped:
        op = OPERATORS.get(str(skipped).removeprefix("nvfuser cannot fuse "))
        assert is_narrow or (op and op.optional)
    else:
        assert not is_narrow


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12, 400))
def test_many_generated_regions(seed):
    check_case(generated_case(seed), TARGET, "cuda:0")


@pytest.mark.parametrize("index", ["4", "-1"])
def test_bad_index_is_a_device_assertion(index):
    run = subprocess.run([sys.executable, "-c", BAD_INDEX, index], capture_output=True, text=True)
    assert run.returncode != 0
    assert "out of bounds" in run.stderr + run.stdout


@pytest.mark.skipif("VIRTUAL_GPU_BUILD" not in os.environ, reason="reads the simulator's log")
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: F.layer_norm(x, w.shape, w), [(4, 32, 768), (768,)]),
        (lambda x, y: ((x * y).sum(), x.sum()), [(4096,), (4096,)]),
        (lambda a, b, c: (a + 1, b * 2, c.sin()), [(), (), ()]),
        (lambda x: torch.cat((-x[..., 32:], x[..., :32]), -1) * x, [(8, 4, 64)]),
    ],
    ids=["norm", "totals", "unrelated", "rotation"],
)
def test_one_launch(function, shapes):
    import virtual_gpu

    inputs = [torch.randn(shape, device="cuda") for shape in shapes]
    program = fulgurite.lower(function, inputs).run_passes(checks.PIPELINE)
    with virtual_gpu.log() as entries:
        actual = program(*inputs)
    torch.testing.assert_close(actual, function(*inputs), rtol=1e-4, atol=1e-3)
    assert [(entry.kind, entry.launches) for entry in entries] == [("kernel", 1)]


@pytest.mark.parametrize("seed", [1, 2])
def test_generated_programs_agree_with_eager(seed):
    counts = generated_kernels.sweep("nvfuser", 20, seed)
    assert (counts["agree"], counts["refused"]) == (20, 0)
