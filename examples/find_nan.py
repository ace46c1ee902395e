"""Names the first op, of forward or of backward, whose result is not finite."""

import torch
from torch import Tensor, nn
from xdsl.dialects.builtin import ModuleOp

import fulgurite


@torch.library.custom_op("example::require_finite", mutates_args=())
def require_finite(x: Tensor, label: str) -> None:
    if not x.isfinite().all():
        raise FloatingPointError(f"{label} gives a value that is not finite")


require_finite.register_fake(lambda x, label: None)


@fulgurite.module_pass
def find_nan(module: ModuleOp) -> None:
    for direction in ("forward", "backward"):
        for op in fulgurite.ops(module, direction=direction):
            code = op.stack[-1].code if op.stack else "no source line"
            label = f"{op.name}, in {direction} of {op.module!r} at `{code}`,"
            with fulgurite.Builder.after(op):
                for y in op.values:
                    if y.is_tensor and y.dtype.is_floating_point:
                        fulgurite.emit(require_finite, y, label)


class Length(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (x * x).sum(-1).sqrt()


if __name__ == "__main__":
    model = nn.Sequential(nn.Linear(8, 8, bias=False), Length())
    program = fulgurite.lower(model).run_passes(fulgurite.insert_pass(find_nan, after="autodiff"))

    x, weight = torch.randn(4, 8), model[0].weight
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), weight) for f in (program, model)))
    for bad in (torch.full((4, 8), 1e30), torch.zeros(4, 8)):
        try:
            program(bad).sum().backward()
        except FloatingPointError as error:
            print(error)
