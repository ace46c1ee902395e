import math

import pytest
import torch
import torch.nn.functional as F
from lowering.tiled_programs import tiled_kernels
from passes.stepping import assert_close, compile, gradients

PIPELINE = "autodiff,block-softmax{device=cpu widest=1024},default"


def test_cross_entropy_in_blocks_saves_only_its_statistics():
    logits, labels = (
        (torch.randn(5, 3001) * 9).requires_grad_(),
        torch.tensor([0, 2999, -100, 7, 1500]),
    )
    model = lambda logits, labels: F.cross_entropy(logits, labels)
    program = compile(model, PIPELINE)
    assert_close(gradients(program, logits, labels), gradients(model, logits, labels))
    assert tiled_kernels(program) and program.explain().saved_bytes < 100


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax, torch.logsumexp])
def test_masked_blocks_and_rows_are_as_in_eager(function):
    x = torch.randn(5, 2048)
    x[0, :1024], x[1], x[2, 5], x[3, 2000] = -math.inf, -math.inf, math.inf, math.nan
    program = compile(lambda x: function(x, 1), f"decompose,{PIPELINE}")
    assert_close(program(x), function(x, 1))
    assert tiled_kernels(program)


def test_a_maximum_that_backward_looks_for_is_left_alone():
    def model(x):
        x = x.sin()
        return (x - x.amax(1, keepdim=True)).exp().sum(1).log()

    program, x = compile(model, f"autodiff,decompose,{PIPELINE}"), torch.randn(2, 2048)
    assert_close(gradients(program, x.requires_grad_()), gradients(model, x))
    assert not tiled_kernels(program)


@pytest.mark.cuda
def test_default_takes_in_blocks_what_the_target_cannot_hold_at_any_width():
    model = lambda logits: F.cross_entropy(logits, torch.arange(3, device="cuda"))
    program = compile(model, dynamic=True)
    for width in (270001, 50):
        logits = torch.randn(3, width, device="cuda", requires_grad=True)
        assert_close(gradients(program, logits), gradients(model, logits))
    assert len(program.graphs) == len(tiled_kernels(program)) == 1
