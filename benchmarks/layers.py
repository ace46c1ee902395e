"""The small modules that the workloads are made of."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class AddRMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        h = (x + residual).float()
        return self.weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class DropoutAddNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(width))
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.norm(F.dropout(x + self.bias, 0.1) + residual)


class SwiGLU(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up


class CrossEntropy(nn.Module):
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.float(), labels)


class GPTBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm1(x)).chunk(3, -1)
        q, k, v = (t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)
        x = x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), 0.1)
        return x + F.dropout(self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh")), 0.1)


class LossOnly(nn.Module):
    """Returns a language model's loss without its logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.model(**inputs).loss


def distances(q: Tensor) -> Tensor:
    positions = torch.arange(q.shape[2], device=q.device)
    return positions[:, None] - positions


class BiasedAttention(nn.Module):
    """With a learned bias for each relative position."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.bias = nn.Embedding(129, heads)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        bias = self.bias(distances(q).clamp(-64, 64) + 64).permute(2, 0, 1)
        return (q @ k.mT / 8 + bias).softmax(-1) @ v


class WindowedAttention(nn.Module):
    """With capped scores and a causal window of 256."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores, apart = 30 * torch.tanh(q @ k.mT / 240), distances(q)
        return scores.masked_fill((apart < 0) | (apart >= 256), -torch.inf).softmax(-1) @ v


class GraphAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.score = nn.Linear(64, 64), nn.Linear(16, 2)

    def forward(self, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        h = self.project(x).unflatten(1, (4, 16))
        score = self.score(h)
        weight = F.leaky_relu(score[source, :, 0] + score[target, :, 1], 0.2).exp()
        weight = weight / weight.new_zeros(len(x), 4).index_add(0, target, weight)[target]
        return torch.zeros_like(h).index_add(0, target, h[source] * weight[..., None])
