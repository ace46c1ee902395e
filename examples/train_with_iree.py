"""Export a model's forward and backward as StableHLO, and train it with IREE and NumPy alone."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import iree.compiler
import iree.runtime
import numpy as np
import safetensors.numpy
import torch
from torch import nn

import fulgurite

RATE = 0.1


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 3)
        )

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(x), labels)


def export(model: nn.Module, example: dict[str, torch.Tensor], folder: Path) -> None:
    for tensor in example.values():
        torch._dynamo.mark_dynamic(tensor, 0)
    program = fulgurite.lower(model, kwargs=example).run_passes("autodiff")
    fulgurite.to_stablehlo(program).save(folder)


def train(folder: Path, batches: Iterable[dict[str, np.ndarray]]) -> Iterator[float]:
    """This needs neither Fulgurite nor PyTorch."""
    options = {"input_type": "stablehlo", "extra_args": ["--iree-llvmcpu-target-cpu=host"]}
    binary = iree.compiler.compile_file(
        str(folder / "model.mlir"), target_backends=["llvm-cpu"], **options
    )
    module = iree.runtime.load_vm_flatbuffer(binary, driver="local-sync")
    functions = json.loads((folder / "signature.json").read_text())["functions"]
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    for batch in batches:
        values = {
            (role, name): x
            for role in ("parameter", "buffer", "input")
            for name, x in (weights | batch).items()
        }
        values["cotangent", "0"] = np.float32(1)
        for name, ports in functions.items():
            inputs, outputs = ([(x["role"], x["name"]) for x in side] for side in ports.values())
            results = module[name](*(np.asarray(values[key]) for key in inputs))
            values |= {key: np.array(y.to_host()) for key, y in zip(outputs, results, strict=True)}
        weights |= {name: x for (role, name), x in values.items() if role == "updated"}
        weights |= {
            name: weights[name] - RATE * x
            for (role, name), x in values.items()
            if role == "gradient"
        }
        yield float(values["result", "0"])


def main() -> None:
    model = Classifier()
    batches = [{"x": torch.randn(n, 8), "labels": torch.randint(3, (n,))} for n in (12, 5, 20)]
    with tempfile.TemporaryDirectory() as folder:
        export(model, batches[0], Path(folder))
        arrays = ({name: x.numpy() for name, x in batch.items()} for batch in batches)
        losses = list(train(Path(folder), arrays))

    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for batch, found in zip(batches, losses, strict=True):
        optimizer.zero_grad()
        (loss := model(**batch)).backward()
        optimizer.step()
        print(f"IREE {found:.5f}, eager {loss.item():.5f}")
        assert abs(found - loss.item()) < 1e-4


if __name__ == "__main__":
    main()
