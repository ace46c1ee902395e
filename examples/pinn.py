"""Trains a physics-informed net on the heat equation, compiled and in eager.

The equation is u_t = 0.1 u_xx for x and t from 0 to 1, with u = sin(pi x) at the start and u = 0 at
both ends. Neither net ever sees the solution, exp(-0.1 pi^2 t) sin(pi x).
"""

import argparse
import copy
import math
import time

import torch
from torch import Tensor, nn

import fulgurite

DIFFUSIVITY = 0.1


def slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


class Heat(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
        )

    def temperature(self, x: Tensor, t: Tensor) -> Tensor:
        """Whatever the net gives, this is right at the start and at both ends."""
        learned = self.net(torch.stack([x, t], 1))[:, 0]
        return torch.sin(math.pi * x) + 4 * t * x * (1 - x) * learned

    def forward(self, points: Tensor) -> Tensor:
        """How far the equation is from holding at these points."""
        x, t = (column.clone().requires_grad_() for column in points.unbind(1))
        u = self.temperature(x, t)
        return (slope(u, t) - DIFFUSIVITY * slope(slope(u, x), x)).square().mean()


@torch.no_grad()
def worst_error(model: Heat, device: str) -> float:
    x, t = torch.cartesian_prod(*[torch.linspace(0, 1, 101, device=device)] * 2).unbind(1)
    solution = torch.exp(-DIFFUSIVITY * math.pi**2 * t) * torch.sin(math.pi * x)
    return (model.temperature(x, t) - solution).abs().max().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--points", type=int, default=4096)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.manual_seed(0)
    eager = Heat().to(options.device)
    compiled = fulgurite.lower(copy.deepcopy(eager)).run_passes("default")
    print(f"before training, the worst error is {worst_error(eager, options.device):.4f}")
    for name, model in (("eager", eager), ("compiled", compiled)):
        torch.manual_seed(1)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
        times = []
        for _ in range(options.steps):
            start = time.perf_counter()
            loss = model(torch.rand(options.points, 2, device=options.device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            residual = loss.item()
            times.append(time.perf_counter() - start)
        error, step = worst_error(model, options.device), sorted(times)[len(times) // 2]
        print(f"{name:8}  loss {residual:.2e}  worst error {error:.4f}  step {1000 * step:.1f} ms")
    print(*str(compiled.explain()).splitlines()[:2], sep="\n")


if __name__ == "__main__":
    main()
