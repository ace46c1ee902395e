"""Losses that hold derivatives."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, func, nn
from torch.fx.experimental.proxy_tensor import make_fx


def mlp(*widths: int, activation: type[nn.Module] = nn.Tanh) -> nn.Sequential:
    layers = [x for pair in itertools.pairwise(widths) for x in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


class Burgers(nn.Module):
    """The residual of Burgers' equation."""

    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(2, 32, 32, 32, 32, 1)

    def forward(self, points: Tensor) -> Tensor:
        u = self.net(points)[:, 0]
        u_t, u_x = slope(u, points).unbind(1)
        return (u_t + u * u_x - 0.003 * slope(u_x, points)[:, 1]).square().mean()


class ForceField(nn.Module):
    """A loss on forces, which are the gradient of a message-passing energy."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.read = nn.Embedding(8, 64), mlp(64, 32, 1, activation=nn.SiLU)
        self.filters, self.updates = (
            nn.ModuleList(mlp(width, 64, 64, activation=nn.SiLU) for _ in range(2))
            for width in (32, 64)
        )

    def forward(self, positions: Tensor, kinds: Tensor, source: Tensor, target: Tensor) -> Tensor:
        distance = (positions[source] - positions[target]).norm(dim=1, keepdim=True)
        basis = torch.exp(-4 * (distance - torch.linspace(0, 5, 32, device=distance.device)) ** 2)
        h = self.embed(kinds)
        for weigh, update in zip(self.filters, self.updates, strict=True):
            messages = h[source] * weigh(basis.to(h.dtype)) * torch.cos(distance / 4)
            h = h + update(torch.zeros_like(h).index_add(0, target, messages))
        return slope(self.read(h), positions).square().mean()


class GradientPenalty(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        blocks = (
            nn.Sequential(nn.Conv2d(a, b, 4, 2, 1), nn.GroupNorm(1, b), nn.LeakyReLU(0.2))
            for a, b in itertools.pairwise((3, 32, 64, 128))
        )
        self.critic = nn.Sequential(*blocks, nn.Conv2d(128, 1, 4))

    def forward(self, images: Tensor) -> Tensor:
        return (slope(self.critic(images), images).flatten(1).norm(dim=1) - 1).square().mean()


class Poisson(nn.Module):
    """By `torch.func`: forward mode over reverse mode, under `vmap`."""

    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(3, 32, 32, 32, 1)

    def forward(self, points: Tensor) -> Tensor:
        hessians = func.vmap(func.hessian(lambda point: self.net(point)[0]))(points)
        return (hessians.diagonal(dim1=1, dim2=2).sum(1) - points.sin().prod(1)).square().mean()


class ClippedGradients(nn.Module):
    """Private training: each example's gradient is clipped before the sum."""

    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(256, 256, 256, 10, activation=nn.ReLU)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        def loss(weights: dict[str, Tensor], row: Tensor, label: Tensor) -> Tensor:
            return F.cross_entropy(func.functional_call(self.net, weights, row[None]), label[None])

        weights = {name: p.detach() for name, p in self.net.named_parameters()}
        found = func.vmap(func.grad(loss), (None, 0, 0))(weights, x, labels)
        grads = [g.flatten(1) for g in found.values()]
        scale = (1 / sum(g.square().sum(1) for g in grads).sqrt()).clamp(max=1)
        return torch.cat([(g * scale[:, None]).sum(0) for g in grads])


def traced_inductor(model: nn.Module) -> Callable[..., Any]:
    """The usual workaround: trace the derivative to plain ops, and compile those."""
    parameters, compiled = dict(model.named_parameters()), []

    def call(**inputs: Tensor) -> Any:
        if not compiled:
            trace = make_fx(lambda weights, given: func.functional_call(model, weights, (), given))
            traced = trace(parameters, inputs)
            # Saved tensors are traced as detached, which would cut the second derivative.
            for node in traced.graph.nodes:
                if node.target is torch.ops.aten.detach.default:
                    node.replace_all_uses_with(node.args[0])
            traced.graph.eliminate_dead_code()
            traced.recompile()
            compiled.append(torch.compile(traced))
        return compiled[0](parameters, inputs)

    return call
