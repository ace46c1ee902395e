"""Gives the linear layers of one submodule int8 weights, with or without autocast."""

import torch
from torch import Tensor, nn

import fulgurite
from fulgurite import Op, Value, aten


def quantized(weight: Tensor) -> tuple[Tensor, Tensor]:
    scale = weight.abs().amax(1).clamp(min=1e-8) / 127
    return (weight / scale[:, None]).round().clamp(-127, 127).to(torch.int8), scale


def int8_linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    return x @ weight.T.to(x.dtype) * scale + (0 if bias is None else bias)


@fulgurite.rewrite(aten("linear"))
def quantize(op: Op, x: Value, weight: Value, bias: Value | None, *, path: str) -> Value | None:
    if not op.is_in(path):
        return None
    return fulgurite.emit(int8_linear, x, *fulgurite.derive(quantized, weight), bias)


if __name__ == "__main__":
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)) for _ in range(3))
    model, x = nn.Sequential(*blocks), torch.randn(8, 64)
    program = fulgurite.lower(model).run_passes("quantize{path='1'},default")
    for enabled in (False, True):
        with torch.no_grad(), torch.autocast("cpu", enabled=enabled):
            torch.testing.assert_close(program(x), model(x), atol=0.01, rtol=0.02)
        left = [op.module for op in fulgurite.ops(program.graphs[-1].ir, "linear")]
        assert left == ["0.0", "0.2", "2.0", "2.2"]
    print(program.explain())
