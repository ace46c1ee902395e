"""What the kernels compute on a device."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lowering.nvfuser import checks

import fulgurite
from fulgurite.conformance import CASES, CHECKS, check_case
from fulgurite.conformance.cases import Input, case, s0, vector
from fulgurite.conformance.checks import checked_call
from fulgurite.conformance.generated import generated_case
from fulgurite.dialects import prim
from fulgurite.lowering.triton import TARGET, host, script

pytestmark = [pytest.mark.triton, pytest.mark.cuda]
DEVICE = "cuda:0"
each_bad_index = pytest.mark.parametrize(("size", "bad"), [(4, -1), (4, 4), (4, 2**32), (0, 0)])


def kernel_of(case):
    return TARGET.build([case.kernel(TARGET, DEVICE)])[0]


def run(case, **symbols):
    return kernel_of(case)(symbols, *case.operands(symbols, DEVICE))


def gather(size, index):
    indices = vector([0, index], torch.int64)
    return case(lambda x, i: prim.gather(x, 0, i), vector([7.0] * size, torch.float32), indices)


@checks.each_check
def test_conformance(name):
    CHECKS[name](TARGET, DEVICE)


@pytest.mark.parametrize("seed", [42, 55, 58, 61, 84, 87, 97])
def test_generated_kernel(seed):
    """These load what they have stored, under several masks."""
    check_case(generated_case(seed), TARGET, DEVICE)


@pytest.mark.parametrize("rows", [256, pytest.param(8192, marks=pytest.mark.real_gpu)])
def test_sums_are_reproducible(rows):
    large = case(CASES["norm-backward"].body, *[Input((rows, 1024))] * 2)
    kernel, operands = kernel_of(large), large.operands({}, DEVICE)
    assert all(map(torch.equal, kernel({}, *operands), kernel({}, *operands)))


def test_results_are_written_in_place():
    def step(weight, grad, x):
        total = (x @ weight).tanh() @ weight
        weight.sub_(grad, alpha=0.1)
        return total

    program = fulgurite.lower(step).run_passes("default{target=triton}")
    weight, grad, x = (torch.randn(129, 129, device=DEVICE) / 8 for _ in range(3))
    expected = step(copy := weight.clone(), grad, x)
    torch.testing.assert_close((program(weight, grad, x), weight), (expected, copy))
    assert "mem.reuse(" in str(program) and "mem.reuse_if_unique(" in str(program)


def test_unaligned_operand():
    x = torch.randn(1025, device=DEVICE)[1:]
    assert torch.equal(kernel_of(case(prim.neg, Input((1024,))))({}, x)[0], -x)


@pytest.mark.real_gpu
def test_more_elements_than_32_bits_can_number():
    x = torch.zeros(2**31 + 5, dtype=torch.uint8, device=DEVICE)
    x[-1] = 7
    largest = case(lambda x: prim.amax(x, [0]), Input(tuple(x.shape), x.dtype))
    assert kernel_of(largest)({}, x)[0].item() == 7


def test_elements_are_numbered_beyond_32_bits():
    def last(x):
        numbers = prim.reshape(prim.iota(s0 * 2**31, x.device), (s0, 2**31))
        return prim.slice(numbers, 1, 2**31 - 1, 2**31)

    (result,) = run(case(last, Input((s0,))), s0=3)
    assert result.flatten().tolist() == [row * 2**31 - 1 for row in (1, 2, 3)]


@pytest.mark.parametrize(
    "case",
    [CASES["norm-backward-looped"], CASES["held-in-scratch"], CASES["moves-f32"]],
)
def test_wide_indices_take_over_when_sizes_outgrow_the_narrow_ones(case, monkeypatch):
    monkeypatch.setattr(host, "NARROW_LIMIT", 8)
    region, symbols = case.kernel(TARGET, DEVICE), case.symbols[0]
    (kernel,) = TARGET.build([region])
    for narrow in kernel.kernels:
        monkeypatch.setattr(narrow, "addresses", None)
    assert checked_call(region, kernel, symbols, case.operands(symbols, DEVICE))


def test_backward_drops_what_forward_dropped():
    program = fulgurite.lower(lambda x: torch.dropout(x, 0.5, True)).run_passes(checks.PIPELINE)
    ones = torch.ones(2000, device=DEVICE, requires_grad=True)
    dropped = program(ones)
    assert torch.equal(torch.autograd.grad(dropped.sum(), ones)[0], dropped)
    assert 900 < dropped.count_nonzero() < 1100
    assert program.explain().fusions == 2


def output_of_failure(code):
    """In a process of its own, since a failed assertion leaves the device unusable."""
    command = [sys.executable, "-c", f"import torch, fulgurite\n{code}\ntorch.cuda.synchronize()"]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ended.returncode
    return ended.stderr + ended.stdout


@each_bad_index
def test_bad_index_stops_the_device(size, bad):
    code = f"from lowering.triton.test_cuda import gather, run\nrun(gather({size}, {bad}))"
    assert "index out of bounds" in output_of_failure(code)


def test_bad_index_stops_a_program_as_it_stops_eager():
    code = (
        f"embed = fulgurite.lower(torch.embedding).run_passes({checks.PIPELINE!r})\n"
        "embed(torch.ones(4, 8).cuda(), torch.tensor([0, 4]).cuda())"
    )
    assert "index out of bounds" in output_of_failure(code)


@each_bad_index
def test_bad_index_reads_no_foreign_memory(size, bad, monkeypatch):
    """After an assertion, other threads run on for a while. The simulator checks each address."""
    without_assertions = script._PRELUDE.replace('"debug": True', '"debug": False')
    monkeypatch.setattr(script, "_PRELUDE", without_assertions)
    (result,) = run(gather(size, bad))
    assert result.tolist() == [7, 7] or size == 0


def test_zero_divisor_spares_the_other_elements():
    (result,) = run(case(prim.div, vector([6, 2], torch.int32), vector([3, 0], torch.int32)))
    assert result[0].item() == 2


def test_smallest_integer_over_minus_one_wraps():
    operands = vector([-(2**63)], torch.int64), vector([-1], torch.int64)
    results = run(case(lambda a, b: (prim.div(a, b), prim.rem(a, b)), *operands))
    assert [result.item() for result in results] == [-(2**63), 0]


def test_source_needs_no_cache_folder(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FULGURITE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert run(case(prim.neg, vector([1.0], torch.float32)))[0].item() == -1
