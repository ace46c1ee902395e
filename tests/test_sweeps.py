"""Seeded slices of the sweeps, and proof that they would notice a fault."""

import generated_programs
import generated_structures
import operator_database
import pytest
import torch

import fulgurite
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir.operator import GRADIENTS
from fulgurite.lowering.c import expressions

pytestmark = pytest.mark.one_torch


def wrong(outcomes):
    return [outcome for outcome in outcomes if outcome.startswith("WRONG")]


# A random sample of the database: those that reach a kernel, and those that ATen computes.
FUSED = """
arange copysign cos linalg.norm log2 masked.log_softmax masked.normalize nansum
native_dropout_backward nn.functional.embedding nn.functional.max_pool1d nn.functional.mish
nn.functional.softmin nn.functional.tanhshrink norm polygamma.polygamma_n_3 quantile remainder round
select_scatter sign signal.windows.hamming special.entr split_with_sizes_copy std sum_to_size
""".split()  # noqa: SIM905
COMPILED = """
T _chunk_cat bucketize conj expand expand_as fft.fftn isposinf linalg.multi_dot mT
max_pool2d_with_indices_backward nn.functional.conv1d nn.functional.interpolate.nearest ones_like
special.shifted_chebyshev_polynomial_t split_with_sizes unsqueeze_copy zeros
""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", FUSED + COMPILED)
def test_operator_compiles_and_agrees_with_eager(name):
    outcomes = set(operator_database.check_operator(name))
    assert outcomes <= {"fused", "compiled"}
    assert ("fused" if name in FUSED else "compiled") in outcomes


@pytest.mark.parametrize("seed", range(4))
def test_generated_programs_agree_with_eager_after_every_pass(seed):
    outcomes = []
    generated_programs.for_examples(
        25, seed, lambda each: outcomes.append(generated_programs.check(each))
    )
    assert outcomes.count("compiled") >= 20


def test_generated_structures_agree_with_eager_after_every_pass():
    outcomes = []
    check = lambda each: outcomes.append(generated_programs.check(each))
    generated_programs.for_examples(6, 0, check, **generated_structures.CHOICES)
    assert outcomes.count("compiled") >= 4


@pytest.mark.parametrize(
    ("statement", "pipeline", "trace"),
    [
        ("attend(v0, torch.ge)", "default", "is_causal = true"),
        ("head_loss(v0)", "default", "@chunk"),
        ("logits(v0)", generated_programs.ON_THE_CPU, "fusion.tiled"),
        ("logits(v0.bfloat16())", generated_programs.ON_THE_CPU, "[37, 16]"),
    ],
    ids=["recover-attention", "chunk-loss", "block-softmax", "pad-products"],
)
def test_generated_statements_reach_the_special_passes(statement, pipeline, trace):
    function = generated_programs.define(f"def program(v0): return {statement}")
    x = torch.randn(37, 9, requires_grad=True)
    assert trace in str(fulgurite.lower(function, (x,)).run_passes(pipeline))


@pytest.fixture(params=["gradient", "lowering"])
def planted_fault(request, monkeypatch):
    if request.param == "gradient":
        monkeypatch.setitem(
            GRADIENTS, aten("add.Tensor").name, lambda grad, *_: (aten("neg")(grad), grad)
        )
    else:
        monkeypatch.setitem(expressions.TEMPLATES[torch.float32], "add", "{0} - {1}")


def test_operator_database_notices(planted_fault):
    assert wrong(operator_database.check_operator("add"))


def test_generated_programs_notice(planted_fault):
    with pytest.raises(AssertionError, match="not close"):
        generated_programs.for_examples(60, 0, generated_programs.check)


def test_a_wrong_program_shrinks():
    def check(example):
        assert "sum" not in example.source

    drawn = []
    generated_programs.for_examples(10, 0, drawn.append)
    wrong = max((each for each in drawn if "sum" in each.source), key=lambda each: len(each.source))
    simplest = generated_programs.shrunk(wrong, 10, 0, check)
    assert simplest.source.count("\n") == 2 < wrong.source.count("\n")
