"""The functions behind the files named after them. Each uses its arguments in their order."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint


class Steep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def several(x, weight, total):
    hidden = checkpoint(lambda x, w: (x @ w).tanh(), x, weight, use_reentrant=False).exp()
    total += hidden.detach().sum(0)
    return hidden, hidden.t(), (hidden * x).sum()


def attention(x, weight, labels):
    mask = torch.ones(16, 16, dtype=torch.bool).tril()
    mixed = F.scaled_dot_product_attention(x, Steep.apply(x), x, mask)
    return (F.cross_entropy(F.linear(mixed.view(32, 8), weight), labels),)


def losses(x, weight, bias, labels):
    each = F.cross_entropy(F.linear(x, weight, bias), labels, reduction="none", ignore_index=3)
    return each, F.cross_entropy(F.linear(x.sin(), weight, bias), labels, reduction="sum") / 100


def convolution(x, weight, mean, variance):
    normed = F.batch_norm(F.conv2d(x, weight), mean, variance, training=True)
    return (F.max_pool2d(normed.relu(), 2),)


def update(cache, state, position):
    cache.index_copy_(0, position, state[:1])
    return (state.mul_(0.5).sum() + cache.sum(),)


def optimizer(weight, grad, denominator):
    return (weight.addcdiv_(grad, denominator, value=-0.5).addcmul_(grad, grad, value=0.25) * 2,)


def arguments(name):
    """The same at every call."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, grad=False):
        return torch.randn(shape, generator=generator).requires_grad_(grad)

    return {
        "several": lambda: (normal(3, 4, grad=True), normal(4, 4, grad=True), normal(4)),
        "attention": lambda: (
            normal(2, 1, 16, 8, grad=True),
            normal(1024, 8, grad=True),
            torch.arange(32),
        ),
        "losses": lambda: (
            normal(32, 4, grad=True),
            normal(1024, 4, grad=True),
            normal(1024, grad=True),
            torch.arange(32),
        ),
        "convolution": lambda: (
            normal(2, 3, 6, 6),
            normal(4, 3, 3, 3, grad=True),
            normal(4),
            normal(4).abs(),
        ),
        "optimizer": lambda: (normal(4), normal(4), normal(4)),
        "update": lambda: (normal(4, 256), normal(128, 256), torch.tensor([2])),
    }[name]()
