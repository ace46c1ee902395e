"""What a release has printed parses and runs in every later one. Never regenerate these files.

A file is named for its version, its function in `programs.py`, and the pipeline or its last pass.
"""

import json
from pathlib import Path

import pytest
import torch
from ir.stored import programs

import fulgurite

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("pipeline", ["", "default"])
@pytest.mark.parametrize("path", ["0.1-captured.mlir", "0.1-default.mlir"])
def test_stored_module(path, pipeline):
    """An embedding, LayerNorm, GELU times a symbolic scalar, a linear layer, cross entropy and a
    counter that is written to. The values are eager's, at other sizes than the hints."""
    path = STORED / path
    expected = json.loads((STORED / "values.json").read_text())
    module = fulgurite.parse_module(path.read_text(), path.name)
    fulgurite.run_pipeline(module, pipeline)
    arguments = [torch.tensor(x) if isinstance(x, list) else x for x in expected["arguments"]]
    leaves = [arguments[at].requires_grad_() for at in expected["with_grad"]]
    results = fulgurite.Executable(module)(*arguments)
    actual = {
        "results": results,
        "gradients": torch.autograd.grad(results[0], leaves),
        "written": [arguments[at] for at in expected["written_to"]],
    }
    for name, values in actual.items():
        torch.testing.assert_close(list(values), list(map(torch.tensor, expected[name])))


def check_against_eager(path, pipeline):
    name = path.stem.split("-")[1]
    module = fulgurite.parse_module(path.read_text(), path.name)
    fulgurite.run_pipeline(module, pipeline)
    upgraded = fulgurite.parse_module(fulgurite.format_module(module))

    def observe(function):
        arguments = programs.arguments(name)
        results, leaves = function(*arguments), [x for x in arguments if x.requires_grad]
        seen = [*results, *arguments]
        if leaves:
            total = sum(y.sin().sum() for y in results)
            seen += torch.autograd.grad(total, leaves, retain_graph=True)
            if name != "attention":  # Its custom Function has no second derivative.
                first = torch.autograd.grad(total, leaves, create_graph=True)
                seen += torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)
        return seen

    actual, expected = observe(fulgurite.Executable(upgraded)), observe(getattr(programs, name))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("pipeline", ["", "default"])
@pytest.mark.parametrize("path", sorted(STORED.glob("*-*-*.mlir")), ids=lambda path: path.name)
def test_stored_program(path, pipeline):
    check_against_eager(path, pipeline)


def test_upgrade_lets_backward_read_a_weight_without_copying_it():
    module = fulgurite.parse_module((STORED / "0.1-attention-default.mlir").read_text())
    snapshots = len(list(fulgurite.ops(module, "torch.snapshot")))
    fulgurite.run_pipeline(module, "bufferize")
    assert len(list(fulgurite.ops(module, "torch.snapshot"))) == snapshots
    assert "torch.shared" in fulgurite.format_module(module)
