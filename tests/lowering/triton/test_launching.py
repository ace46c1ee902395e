"""Which binaries are compiled and launched, and what becomes of Triton's errors."""

import ast
import importlib
import subprocess

import pytest
import torch

from fulgurite.conformance.cases import Input, case, s0
from fulgurite.dialects import prim
from fulgurite.lowering.triton import TARGET
from fulgurite.targets import KernelRefused

pytestmark = [pytest.mark.triton, pytest.mark.cuda]

SCALED = case(lambda x, k: prim.exp(x) * k, Input((s0,)), 0.5)
FAILURES = {
    "passes": lambda errors: RuntimeError("PassManager::run failed"),
    "ptxas": lambda errors: errors.PTXASError("ptxas fatal"),
    "resources": lambda errors: errors.OutOfResources(2, 1, "shared memory"),
    "cc": lambda errors: subprocess.CalledProcessError(1, "cc"),
}


@pytest.fixture
def triton():
    return importlib.import_module("triton")


@pytest.fixture
def sources(triton, monkeypatch):
    """What Triton has been asked to compile."""
    asked, compile = [], triton.compile
    monkeypatch.setattr(triton, "compile", lambda x, **rest: asked.append(x) or compile(x, **rest))
    return asked


def build():
    return TARGET.build([SCALED.kernel(TARGET, "cuda:0")])[0]


def launch():
    return build()({"s0": 5}, torch.ones(5, device="cuda"), 0.5)


def raising(error):
    def call(*arguments, **options):
        raise error

    return call


def test_arguments_follow_the_signature(sources):
    x = torch.randn(1000, device="cuda")
    (result,) = build()({"s0": 1000}, x, 0.25)
    assert list(sources[-1].signature.values()) == ["*fp32", "*fp32", "i32", "fp64"]
    torch.testing.assert_close(result, x.exp() * 0.25)


def test_only_alignment_selects_another_binary(sources):
    kernel, x = build(), torch.randn(100, device="cuda")
    assert len(sources) == 1
    for start, size, factor in (0, 16, 1), (4, 32, 2.0), (1, 32, 1), (0, 17, 1), (4, 19, 3.0):
        part = x[start : start + size]
        torch.testing.assert_close(kernel({"s0": size}, part, factor)[0], part.exp() * factor)
    assert [[at for (at,) in source.attrs] for source in sources] == [[0, 1, 2], [1, 2], [0, 1]]


@pytest.mark.parametrize("failure", FAILURES.values(), ids=FAILURES)
def test_failure_in_triton_is_a_refusal_with_a_reproducer(triton, failure, monkeypatch):
    error = failure(triton.runtime.errors)
    monkeypatch.setattr(triton.compiler.CompiledKernel, "__getitem__", raising(error))
    with pytest.raises(KernelRefused) as raised:
        launch()
    assert '[0, 1], [("*fp32", 20), ("*fp32", 20), ("i32", 5)' in raised.value.reproducer
    monkeypatch.setattr(triton, "compile", raising(error))
    refusal = build()
    assert str(error)[:20] in str(refusal)
    assert "def fused_exp_mul_0" in ast.unparse(ast.parse(refusal.reproducer))


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (RuntimeError("Triton Error [CUDA]: out of memory"), torch.OutOfMemoryError),
        (RuntimeError("Triton Error [CUDA]: device-side assert triggered"), RuntimeError),
        (TypeError("function takes exactly 16 arguments"), TypeError),
    ],
)
def test_other_errors_of_a_launch_are_raised(triton, error, raised, monkeypatch):
    monkeypatch.setattr(triton.compiler.CompiledKernel, "__getitem__", raising(error))
    with pytest.raises(raised, match=str(error)[-12:]):
        launch()


def test_wrong_source_is_our_error(triton, monkeypatch):
    monkeypatch.setattr("fulgurite.lowering.triton.table.apply", lambda *_: "undefined + 1")
    with pytest.raises(triton.CompilationError, match="undefined"):
        launch()
