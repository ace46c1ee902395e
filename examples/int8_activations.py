"""Keeps the activations that backward needs as int8, a quarter of their size.

python examples/int8_activations.py
"""

import torch
from torch import Tensor, nn
from xdsl.dialects.builtin import ModuleOp

import fulgurite


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
    return (x / scale).round().to(torch.int8), scale


def dequantize(packed: tuple[Tensor, Tensor]) -> Tensor:
    whole, scale = packed
    return whole * scale


@fulgurite.module_pass(changes_values=True)
def int8_activations(module: ModuleOp, *, min_bytes: int = 4096) -> None:
    for saved in fulgurite.saved_tensors(module):
        if saved.type.dtype.is_floating_point and saved.bytes >= min_bytes:
            saved.pack(quantize, dequantize)


PIPELINE = fulgurite.insert_pass(int8_activations, after="rematerialize")


def main() -> None:
    blocks = [(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in "ab"]
    model, x = nn.Sequential(*blocks[0], *blocks[1]), torch.randn(128, 64)
    program = fulgurite.lower(model, (x,))
    plain, packed = program.run_passes("default"), program.run_passes(PIPELINE)
    before, after = plain.explain().saved_bytes, packed.explain().saved_bytes
    print(f"{before:,} saved bytes became {after:,}")

    torch.testing.assert_close(packed(x), model(x))
    got, wanted = (
        torch.autograd.grad(f(x).square().sum(), [*model.parameters()]) for f in (packed, model)
    )
    error = max((a - b).norm() / b.norm() for a, b in zip(got, wanted, strict=True))
    print(f"the gradients are within {error:.1%} of eager's")
    assert after < 0.3 * before and 0 < error < 0.02


if __name__ == "__main__":
    main()
