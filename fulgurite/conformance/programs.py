"""PyTorch programs whose kernels are checked, forward and backward."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor


@attrs.frozen
class ProgramCase:
    function: Callable[..., Any]
    # Given a batch size and makers of float and integer tensors, the arguments.
    arguments: Callable[..., Any]
    is_random: bool = False

    def inputs(self, batch: int, dtype: torch.dtype, device: str) -> list[Any]:
        def floats(*shape: int) -> Tensor:
            return torch.randn(shape, device=device).to(dtype)

        def integers(high: int, *shape: int) -> Tensor:
            return torch.randint(high, shape, device=device)

        made = self.arguments(batch, floats, integers)
        return [
            x.requires_grad_(x.is_floating_point()) if isinstance(x, Tensor) else x for x in made
        ]


def gpt_block(
    x: Tensor, gain: Tensor, bias: Tensor, qkv: Tensor, projection: Tensor, up: Tensor, down: Tensor
) -> Tensor:
    batch, length, width = x.shape
    heads = F.linear(F.layer_norm(x, (width,), gain, bias), qkv).split(width, 2)
    q, k, v = (each.view(batch, length, 2, width // 2).transpose(1, 2) for each in heads)
    future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
    scores = (q @ k.transpose(-2, -1) * 0.02).masked_fill(future, float("-inf")).softmax(-1)
    x = x + F.linear((scores @ v).transpose(1, 2).reshape(batch, length, width), projection)
    hidden = F.gelu(F.linear(F.layer_norm(x, (width,), gain, bias), up), approximate="tanh")
    return x + F.linear(hidden, down)


def rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    h = (x + residual).float()
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def dropout_norm(x: Tensor, residual: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(F.dropout(x, 0.25) + residual, gain.shape, gain, bias)


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    def rotate(x: Tensor) -> Tensor:
        return x * cos + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin

    shared = rotate(k)[:, :, None].expand(-1, -1, 2, -1, -1).reshape(q.shape)
    return rotate(q.transpose(1, 2).contiguous().transpose(1, 2)) * shared


def batch_norm(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, gain, bias, training=True).relu()


def masks(x: Tensor, counts: Tensor) -> tuple[Tensor, ...]:
    odd = (counts % 2 == 1) ^ (counts // 3 > 1)
    return torch.where(odd, x, x.cos()), (counts * odd).sum(0), odd.any(1)


PROGRAMS = {
    "gpt_block": ProgramCase(
        gpt_block,
        lambda n, f, i: (
            f(n, 5, 8),
            f(8),
            f(8),
            *(f(*s) / 4 for s in ((24, 8), (8, 8), (32, 8), (8, 32))),
        ),
    ),
    "rms_norm": ProgramCase(rms_norm, lambda n, f, i: (f(n, 16), f(n, 16), f(16))),
    "dropout_norm": ProgramCase(
        dropout_norm, lambda n, f, i: (f(n, 16), f(n, 16), f(16), f(16)), is_random=True
    ),
    "swiglu": ProgramCase(
        lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], lambda n, f, i: (f(n, 16),)
    ),
    "cross_entropy": ProgramCase(
        lambda x, labels: F.cross_entropy(x.float(), labels, ignore_index=1),
        lambda n, f, i: (f(2 * n, 11), i(11, 2 * n)),
    ),
    "embedding": ProgramCase(
        lambda ids, table: F.embedding(ids, table).tanh(), lambda n, f, i: (i(9, n, 4), f(9, 8))
    ),
    "rotary": ProgramCase(rotary, lambda n, f, i: (f(n, 4, 5, 8), f(n, 2, 5, 8), f(5, 8), f(5, 8))),
    "batch_norm": ProgramCase(
        batch_norm, lambda n, f, i: (f(n, 4, 5, 7).permute(0, 3, 1, 2), f(7), f(7))
    ),
    "strided": ProgramCase(
        lambda x, y, k: F.pad((x * k + y).exp()[1:, ::2], (1, 2), value=0.5),
        lambda n, f, i: (f(8, n).t(), f(n, 16)[:, ::2], 1 / n),
    ),
    "masks": ProgramCase(masks, lambda n, f, i: (f(n, 8), i(20, n, 8))),
}
# The dtype, and whether sizes and scalars are symbolic.
VARIANTS = {
    "f32": (torch.float32, False),
    "bf16": (torch.bfloat16, False),
    "symbolic": (torch.float32, True),
}
