"""Count the FLOPs and bytes of a training step by module, and compare with PyTorch's counter."""

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fulgurite
from fulgurite import analysis


def count(model: nn.Module, x: torch.Tensor) -> dict[str, analysis.Cost]:
    program = fulgurite.lower(model, (x,)).run_passes("default")
    costs = analysis.cost_by_module(program.ir)  # Forward and backward, inside kernels too.
    for path, cost in sorted(costs.items()):
        print(f"{path or '<model>':8} {cost.flops:>12,} FLOPs {cost.bytes:>12,} bytes")
    return costs


def main() -> None:
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)
    model, x = nn.Sequential(*layers), torch.randn(4, 3, 8, 8)
    costs = count(model, x)

    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    assert costs[""].matmul_flops == counter.get_total_flops()
    # All the work has an owner.
    assert costs[""] == sum((cost for path, cost in costs.items() if path), analysis.Cost())


if __name__ == "__main__":
    main()
