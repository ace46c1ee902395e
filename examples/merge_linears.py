"""A pass that merges linear layers which read the same input, such as attention's q, k and v.

python examples/merge_linears.py
ir-opt model.mlir --load examples/merge_linears.py -p merge-linears,default --check
"""

from collections import defaultdict

import torch
from torch import nn
from xdsl.dialects.builtin import ModuleOp

import fulgurite
from fulgurite import Op, Value, aten, producer


@fulgurite.module_pass(keeps_values=True)
def merge_linears(module: ModuleOp, *, at_least: int = 2) -> None:
    """Turn linear layers with one input into one wider matmul, and split its result."""
    siblings = defaultdict(list)
    for op in fulgurite.ops(module, aten("linear")):
        x, weight, bias = op.arguments
        # Parameters are arguments of the function, so they exist before the first sibling.
        if weight.ndim == 2 and not producer(weight) and not producer(bias) and _fits(weight, bias):
            # Siblings have to agree on `grad` and on their checkpoint region.
            key = x, bias is None, op.values[0].grad, op.attributes.get("torch.checkpoint")
            siblings[key].append(op)
    for ops in siblings.values():
        if len(ops) >= at_least:
            _merge(ops)


def _fits(weight: Value, bias: Value | None) -> bool:
    return bias is None or bias.shape == weight.shape[:1]


def _merge(ops: list[Op]) -> None:
    (x, *_), weights, biases = zip(*(op.arguments for op in ops), strict=True)
    with fulgurite.Builder.before(ops[0]):
        bias = None if biases[0] is None else aten("cat")(biases)
        wide = aten("linear")(x, aten("cat")(weights), bias)
        parts = aten("split_with_sizes")(wide, [weight.shape[0] for weight in weights], -1)
    for op, part in zip(ops, parts, strict=True):
        fulgurite.replace(op, part)


class Attention(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores = self.q(x) @ self.k(x).mT / x.shape[-1] ** 0.5
        return self.out(scores.softmax(-1) @ self.v(x))


def main() -> None:
    model, x = Attention(), torch.randn(4, 16, 32)
    program = fulgurite.lower(model, (x,))
    merged = program.run_passes(merge_linears, check=True)
    before, after = (len([*fulgurite.ops(stage.ir, aten("linear"))]) for stage in (program, merged))
    print(f"{before} linear layers became {after}")
    torch.testing.assert_close(merged.run_passes("default")(x), model(x))


if __name__ == "__main__":
    main()
