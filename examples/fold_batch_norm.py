"""Folds batch norm into the convolution before it. It folds again when a weight changes."""

import torch
from torch import nn

import fulgurite
from fulgurite import Op, Value, aten


@fulgurite.rewrite(aten("_native_batch_norm_legit_no_training"), keeps_values=True)
def fold_batch_norm(op: Op, x: Value, *norm: Value | float | None) -> tuple | None:
    conv = fulgurite.producer(x)
    if not conv or conv.operator is not aten("convolution") or conv.argument("transposed"):
        return None

    def fold(weight, bias, gain, shift, mean, variance, _, eps):  # noqa: ANN001, ANN202
        scale = torch.rsqrt(variance + eps) * (1 if gain is None else gain)
        offset = ((0 if bias is None else bias) - mean) * scale + (0 if shift is None else shift)
        scale = scale.view(-1, *[1] * (weight.ndim - 1))
        return (weight * scale).to(weight.dtype), offset.to(weight.dtype)

    image, weight, bias, *options = conv.arguments
    weight, bias = fulgurite.derive(fold, weight, bias, *norm)
    return conv.operator(image, weight, bias, *options), None, None


if __name__ == "__main__":
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU())
    program = fulgurite.lower(model).run_passes([fold_batch_norm, "default"], check=True)
    for _ in range(2):
        model.train()(torch.randn(4, 3, 16, 16) * 3)  # This moves the running statistics.
        x = torch.randn(4, 3, 16, 16)
        with torch.no_grad():
            torch.testing.assert_close(program.eval()(x), model(x))
    assert "batch_norm" not in str(program) and len(program.graphs) == 1
    print(program.explain())
