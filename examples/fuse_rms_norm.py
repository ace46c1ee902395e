"""Finds every RMS norm that a model writes out by hand, and calls a kernel in its place.

python examples/fuse_rms_norm.py
"""

from typing import Any

import torch
from torch import Tensor, nn

import fulgurite


@torch.library.custom_op("example::rms_norm", mutates_args=())
def rms_norm_kernel(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """A Triton or CUDA kernel would go here."""
    return nn.functional.rms_norm(x, weight.shape, weight, eps)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.eps = inputs[2]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    x, weight = ctx.saved_tensors
    scale = (x.square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
    normed, scaled = x * scale, grad * weight
    by_x = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * scale
    return by_x, (grad * normed).sum_to_size(weight.shape), None


rms_norm_kernel.register_fake(lambda x, weight, eps: torch.empty_like(x))
rms_norm_kernel.register_autograd(_backward, setup_context=_save)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    return weight * wide.to(x.dtype)


@fulgurite.pattern(rms_norm, keeps_values=True, must_match=True)
def fuse_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    if weight.shape != x.shape[-1:] or weight.dtype != x.dtype:
        return None
    return rms_norm_kernel(x, weight, eps)


class Norm(nn.Module):
    """The same as the pattern, but written by someone else."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.gain, self.eps = nn.Parameter(torch.rand(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        h = x.to(torch.float32)
        scale = (self.eps + (h**2).mean(dim=h.ndim - 1, keepdim=True)).rsqrt()
        return (scale * h).type_as(x) * self.gain


def main() -> None:
    model = nn.Sequential(Norm(32, 1e-6), nn.Linear(32, 16), Norm(16, 1e-5))
    x = torch.randn(2, 8, 32)
    fast = fulgurite.lower(model, (x,)).run_passes([fuse_rms_norm, "default"])
    gradients = (torch.autograd.grad(f(x).sum(), [*model.parameters()]) for f in (fast, model))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    print("in training:", fast.explain().matches)

    # In bf16 the pattern has two more ops, its casts.
    model, x = model.bfloat16(), x[0].bfloat16()
    with torch.no_grad():
        fast = fulgurite.lower(model, (x,)).run_passes(fuse_rms_norm)
        torch.testing.assert_close(fast(x), model(x), rtol=0.05, atol=0.05)
    print("in bf16:", fast.explain().matches)


if __name__ == "__main__":
    main()
