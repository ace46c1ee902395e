"""Checks a pipeline that quantizes on purpose, and still finds the pass that is wrong by mistake.

python examples/check_lossy_pass.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fulgurite


def to_int8_and_back(x: Tensor) -> Tensor:
    scale = x.detach().abs().amax(-1, keepdim=True) / 127
    return x + ((x / scale).round() * scale - x).detach()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


@fulgurite.pattern(linear, changes_values=True)
def fake_quantize(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, to_int8_and_back(weight), bias)


@fulgurite.pattern(lambda x: F.gelu(x), keeps_values=True)
def wrong_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def main() -> None:
    model, x = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)), torch.randn(8, 16)
    program = fulgurite.lower(model, (x,))
    quantized = program.run_passes([fake_quantize, "default"], check=True)
    for remark in quantized.explain().remarks:
        print(remark.by, remark.message)

    weights = {name: to_int8_and_back(w) for name, w in model.named_parameters() if w.ndim == 2}
    torch.testing.assert_close(quantized(x), torch.func.functional_call(model, weights, x))

    try:
        program.run_passes([fake_quantize, wrong_gelu], check=True)
    except fulgurite.CheckFailed as error:
        print(error)


if __name__ == "__main__":
    main()
