"""LoRA on torchao's quantized weights, and its float8 training."""

import dataclasses

import pytest
import torch
from torch import nn

import fulgurite
from benchmarks import quantized
from tests.parity.harness import DEVICES

pytest.importorskip("torchao")
pytestmark = [pytest.mark.one_torch, pytest.mark.models]

WIDTH, ROWS = 256, 8


def int8_training(layer):
    from torchao.prototype.quantized_training import Int8QuantizedTrainingLinearWeight

    weight = Int8QuantizedTrainingLinearWeight.from_float(layer.weight.detach())
    return quantized.LoRA(weight, nn.functional.linear)


def model_of(change, depth, device="cpu"):
    torch.manual_seed(0)
    pairs = ((change(nn.Linear(WIDTH, WIDTH, bias=False)), nn.Tanh()) for _ in range(depth))
    return nn.Sequential(*(layer for pair in pairs for layer in pair)).to(device)


def step(model, x):
    model.zero_grad()
    (y := model(x := x.clone().requires_grad_())).square().sum().backward()
    return y, x.grad, [p.grad for p in model.parameters()]


def compiled(model):
    return fulgurite.lower(model, fallback=False).run_passes("default")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("change", "depth"),
    [(quantized.int8_lora, 2), (quantized.nf4_lora, 6), (int8_training, 2)],
    ids=["int8", "nf4", "int8 training"],
)
def test_lora_fuses_dequantization_and_does_not_save_it(change, depth, device):
    model, x = model_of(change, depth, device), torch.randn(ROWS, WIDTH, device=device)
    program, saved = compiled(model), []
    torch.testing.assert_close(step(program, x), step(model, x), rtol=1e-4, atol=1e-4)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        program(x.requires_grad_())
    assert max(x.numel() for x in saved if x.is_floating_point()) < WIDTH * WIDTH
    assert not program.explain().fallbacks
    assert ("torch.repeated" in str(program.graphs[0].ir)) == (depth > 5)


def test_gradient_is_that_of_the_int8_weight_that_forward_had():
    model, x = model_of(quantized.int8_lora, 1), torch.randn(ROWS, WIDTH, requires_grad=True)
    expected, y = torch.autograd.grad(model(x).sum(), x), compiled(model)(x)
    model[0].weight.qdata.zero_()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)


def test_backward_raises_after_an_nf4_weight_is_overwritten():
    model, x = model_of(quantized.nf4_lora, 1), torch.randn(ROWS, WIDTH, requires_grad=True)
    for run in (model, compiled(model)):
        y = run(x)
        model[0].weight.copy_(torch.randn(WIDTH, WIDTH))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_trained_int8_weight_gets_a_plain_gradient():
    model, x = model_of(int8_training, 1), torch.randn(ROWS, WIDTH)
    model[0].weight.requires_grad_()
    torch.testing.assert_close(step(compiled(model), x), step(model, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "without emulation"])
def test_float8_training_fuses_its_scaling(recipe, device):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    emulate = recipe != "without emulation"
    if device == "cuda" and not emulate and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs float8 matmuls")
    config = Float8LinearConfig.from_recipe_name(recipe if emulate else "tensorwise")
    config = dataclasses.replace(config, emulate=emulate)
    model = convert_to_float8_training(
        nn.Sequential(nn.Linear(32, 16, device=device)), config=config
    )
    x, cotangent = torch.randn(16, 32, device=device), torch.randn(16, 16, device=device)

    def run(model):
        y = model(x.requires_grad_())
        return y, torch.autograd.grad(y, [x, *model.parameters()], cotangent)

    torch.testing.assert_close(run(program := compiled(model)), run(model))
    assert all("_scaled_mm" in name or "view" in name for name in program.explain().fallbacks)
