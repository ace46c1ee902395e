"""Convolutional nets run with the channels last, which their callers cannot see."""

import pytest
import torch
import torch.nn.functional as F
from parity.harness import layout, leaf, parity
from torch import nn

import fulgurite
from fulgurite.runtime import memory

FORMATS = [torch.contiguous_format, torch.channels_last]


class Net(nn.Module):
    """Down and up again, with a skip connection and one convolution of each kind."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(8, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)
        self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.grouped = nn.Conv2d(16, 8, 1, groups=2)
        self.up, self.head = nn.ConvTranspose2d(8, 8, 2, 2), nn.Conv2d(24, 3, 1)

    def forward(self, x):
        skip = F.relu(self.norm(self.stem(F.max_pool2d(x, 2))))
        low = self.grouped(F.avg_pool2d(self.depthwise(skip), 2))
        y = self.head(torch.cat([skip, self.up(low)], 1))
        return y, F.interpolate(low, scale_factor=2), low.flatten(1)


def observed(model, compiled, x):
    outputs = compiled(x)
    cotangents = [torch.randn(y.shape, dtype=y.dtype) / y.numel() ** 0.5 for y in outputs]
    grads = torch.autograd.grad(outputs, [x, *model.parameters()], cotangents)
    return [
        (y, [n for n, size in zip(y.stride(), y.shape, strict=True) if size > 1])
        for y in (*outputs, *grads)
    ]


@pytest.mark.parametrize(
    ("of_input", "of_weights"),
    [
        FORMATS[:1] * 2,
        *(pytest.param(*x, marks=pytest.mark.sweep) for x in (FORMATS, FORMATS[::-1])),
    ],
    ids=str,
)
@parity(devices=["cpu"])
def test_results_and_gradients_keep_their_strides(compile, device, of_input, of_weights):
    model = Net().to(memory_format=of_weights)
    x = torch.randn(2, 8, 16, 16).contiguous(memory_format=of_input).requires_grad_()
    return observed(model, compile(model), x)


@parity(devices=["cpu"])
def test_sizes_that_change(compile, device):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.Tanh(), nn.Conv2d(8, 5, 3, padding=2))
    compiled = compile(model, dynamic=True)
    inputs = (leaf(*shape, device=device) for shape in ((2, 3, 9, 12), (4, 3, 21, 5)))
    return [observed(model, lambda x: [compiled(x)], x) for x in inputs]


@parity(devices=["cpu"])
def test_one_convolution_of_a_volume(compile, device):
    model = nn.Conv3d(4, 8, 3, padding=1)
    compiled, x = compile(model), leaf(2, 4, 5, 5, 5, device=device)
    with torch.no_grad():
        y = compiled(x)
    return y, layout(y), observed(model, lambda x: [compiled(x)], x)


@parity(devices=["cpu"])
def test_under_autocast(compile, device):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=2), nn.Conv2d(8, 8, 1))
    compiled = torch.autocast(device, torch.bfloat16)(compile(model))
    seen = observed(model, lambda x: [compiled(x)], leaf(2, 3, 9, 9, device=device))
    return [(y.bfloat16(), strides) for y, strides in seen]


def test_nothing_is_reordered_between_the_layers(monkeypatch):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3)
    model = nn.Sequential(*layers, nn.Upsample(scale_factor=2), nn.Conv2d(16, 8, 1, bias=False))
    program = fulgurite.lower(lambda x: model(x).square().mean()).run_passes("default")
    copied, copy_as = [], memory.copy_as
    monkeypatch.setattr(memory, "copy_as", lambda x, *to: copied.append(x.shape) or copy_as(x, *to))
    program(x := torch.randn(2, 3, 18, 18)).backward()
    assert {shape for shape in copied if shape[0] == 2} == {x.shape}
