import math

import pytest
import torch
import torch.nn.functional as F
from passes.stepping import assert_close, compile, gradients

PIPELINE = "autodiff,block-softmax{device=cpu widest=1024},default"


def test_cross_entropy_in_blocks_saves_only_its_statistics():
    logits, labels = (
        (torch.randn(5, 3000) * 9).requires_grad_(),
        torch.tensor([0, 2999, -100, 7, 1500]),
    )
    model = lambda logits, labels: F.cross_entropy(logits, labels)
    program = compile(model, PIPELINE)
    assert_close(gradients(program, logits, labels), gradients(model, logits, labels))
    assert "[5, 3, 1000]" in str(program) and program.explain().saved_bytes < 100


def test_masked_blocks_and_rows_are_as_in_eager():
    x = torch.randn(4, 2048)
    x[0, :1024], x[1], x[2, 5], x[3, 2000] = -math.inf, -math.inf, math.inf, math.nan
    assert_close(compile(lambda x: x.log_softmax(1), PIPELINE)(x), x.log_softmax(1))


@pytest.mark.cuda
def test_default_takes_in_blocks_what_the_target_cannot_hold():
    logits = torch.randn(8, 50257, device="cuda", requires_grad=True)
    model = lambda logits: F.cross_entropy(logits, torch.arange(8, device="cuda"))
    program = compile(model, "default{target=triton}")
    assert_close(gradients(program, logits), gradients(model, logits))
    assert "[8, 29, 1733]" in str(program)
