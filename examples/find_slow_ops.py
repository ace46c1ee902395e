"""Find out where the time of a compiled training step goes."""

import torch
from torch import nn

import fulgurite


def profile(compiled: nn.Module, x: torch.Tensor) -> fulgurite.Explanation:
    report = fulgurite.explain(compiled, measure=lambda: compiled(x).sum().backward())
    print(report)
    slowest = max(report.calls, key=lambda call: call.seconds)
    print(f"\nThe slowest call is {slowest.name} of module {slowest.modules[0]}")
    print(f"The slowest pass is {max(report.pass_seconds, key=report.pass_seconds.get)}")
    return report


def main() -> None:
    model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
    compiled, x = torch.compile(model, backend="fulgurite"), torch.randn(128, 256)
    report = profile(compiled, x)

    assert set(report.seconds_by_module) == {"", "0", "1", "2"}
    assert report.compilations == 1 and report.fusions > 0
    torch.testing.assert_close(compiled(x), model(x))


if __name__ == "__main__":
    main()
