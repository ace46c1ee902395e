"""Models with torchao's weights and layers. torchao is imported only when one is built."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LoRA(nn.Module):
    """A frozen, quantized weight, and an adapter of low rank that is trained."""

    def __init__(
        self, weight: Tensor, linear: Callable[[Tensor, Tensor], Tensor], rank: int = 16
    ) -> None:
        super().__init__()
        self.weight, self.linear = nn.Parameter(weight, requires_grad=False), linear
        self.down = nn.Linear(weight.shape[1], rank, bias=False, dtype=weight.dtype)
        self.up = nn.Linear(rank, weight.shape[0], bias=False, dtype=weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x, self.weight) + 2 * self.up(self.down(x))


def int8_lora(layer: nn.Linear) -> nn.Module:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(layer, Int8WeightOnlyConfig(set_inductor_config=False))
    return LoRA(layer.weight.detach(), F.linear)


def nf4_lora(layer: nn.Linear) -> nn.Module:
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

    return LoRA(to_nf4(layer.weight.detach()), linear_nf4)


def float8(layer: nn.Linear) -> nn.Module:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    emulate = not (layer.weight.is_cuda and torch.cuda.get_device_capability() >= (8, 9))
    return convert_to_float8_training(layer, config=Float8LinearConfig(emulate=emulate))


def convert(layers: nn.Module, change: Callable[[nn.Linear], nn.Module]) -> None:
    """Replace each linear layer."""
    for parent in list(layers.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, change(child))
