"""A pass that swaps `silu(gate) * up` for a kernel of one's own, with its gradient.

python examples/custom_kernel.py
ir-opt model.mlir --load examples/custom_kernel.py -p use-swiglu,default --check
"""

import numpy as np
import torch
from torch import nn

import fulgurite
from fulgurite import Op, TensorType, Value, aten, prim, producer


def swiglu_kernel(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """Anything that PyTorch cannot see into would do here: Triton, CUDA or a C extension."""
    g, u = gate.numpy(), up.numpy()
    return torch.as_tensor(g * u * (np.tanh(g / 2) + 1) / 2)


@fulgurite.kernel_op("example.swiglu", swiglu_kernel, fresh=True)
def swiglu(gate: Value, up: Value) -> TensorType:
    return gate.type


@fulgurite.gradient(swiglu)
def _(grad: Value, out: Value, gate: Value, up: Value) -> tuple[Value, Value]:
    # These are `prim` ops, so backward fuses.
    sigmoid = 1 / (1 + prim.exp(-gate))
    return grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid


@fulgurite.rewrite(aten("mul.Tensor"), keeps_values=True)
def use_swiglu(op: Op, a: Value, b: Value | float) -> Value | None:
    """Run `silu(gate) * up` as one kernel."""
    for activated, up in ((a, b), (b, a)):
        silu = producer(activated)
        if silu and silu.operator is aten("silu") and _fits(activated, up):
            return swiglu(silu.argument("self"), up)
    return None


def _fits(*operands: Value | float) -> bool:
    tensors = [x for x in operands if isinstance(x, Value) and x.is_tensor]
    alike = len(tensors) == 2 and tensors[0].shape == tensors[1].shape
    return alike and all(x.dtype == torch.float32 and x.device.type == "cpu" for x in tensors)


class FeedForward(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def main() -> None:
    model, x = FeedForward(), torch.randn(8, 32)
    # `check` holds the kernel and its gradient to the ops that they replace.
    fast = fulgurite.lower(model, (x,)).run_passes([use_swiglu, "default"], check=True)
    fast(x).sum().backward()
    print(*(line.strip() for line in str(fast).splitlines() if "example.swiglu" in line), sep="\n")


if __name__ == "__main__":
    main()
