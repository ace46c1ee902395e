"""Small models, and what one training step of them gives."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

import fulgurite
from fulgurite.runtime.pool import POOL


class Block(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.norm1, self.norm2, self.dropout = nn.LayerNorm(width), nn.LayerNorm(width), dropout
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = (
            t.unflatten(-1, (2, -1)).transpose(1, 2) for t in self.qkv(self.norm1(x)).chunk(3, -1)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + F.dropout(self.out(mixed), self.dropout)
        return x + F.dropout(self.down(F.gelu(self.up(self.norm2(x)))), self.dropout)


def transformer(depth, width=32, dropout=0.0):
    return nn.Sequential(*(Block(width, dropout) for _ in range(depth)))


def compile(model, pipeline="default", **options):
    return fulgurite.lower(model, **options).run_passes(pipeline)


def gradients(model, *inputs, leaves=()):
    torch.manual_seed(1)
    leaves = [*leaves, *(x for x in inputs if x.requires_grad)]
    leaves += model.parameters() if isinstance(model, nn.Module) else ()
    return torch.autograd.grad(model(*inputs).sin().sum(), leaves)


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-4, equal_nan=True)


def memory_over_time(function):
    """The bytes that tensors take after each allocation and release, above those at the start."""
    POOL.release()
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return list(itertools.accumulate(event.nbytes() for event in events))


def peak_bytes(model, *inputs):
    gradients(model, *inputs)
    return max(memory_over_time(lambda: gradients(model, *inputs)))


def held_bytes(model, *inputs):
    """What stays allocated between forward and backward, the output included."""
    model(*inputs)
    kept = []
    return memory_over_time(lambda: (kept.append(model(*inputs)), POOL.release()))[-1]
