"""The benchmarks' losses on derivatives, at small sizes."""

import pytest
import torch
from parity.harness import SLOW_DEVICES, leaf

import fulgurite
from benchmarks import derivatives

pytestmark = pytest.mark.models


def force_field(device):
    source = torch.arange(24, device=device) % 6
    target = (source + torch.arange(24, device=device) // 6 + 1) % 6
    return derivatives.ForceField(), leaf(6, 3, device=device), source[:6], source, target


def per_sample(device):
    x, labels = torch.randn(4, 256, device=device), torch.arange(4, device=device)
    return derivatives.ClippedGradients(), x, labels


PROGRAMS = {
    "pinn": lambda device: (derivatives.Burgers(), leaf(16, 2, device=device)),
    "force_field": force_field,
    "gradient_penalty": lambda device: (
        derivatives.GradientPenalty(),
        leaf(2, 3, 32, 32, device=device),
    ),
    "laplacian": lambda device: (derivatives.Poisson(), torch.randn(8, 3, device=device)),
    "per_sample": per_sample,
}


@pytest.mark.parametrize("device", SLOW_DEVICES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_one_graph_with_eagers_gradients(name, device):
    model, *inputs = PROGRAMS[name](device)
    leaves = [x for x in (*model.to(device).parameters(), *inputs) if x.requires_grad]

    def observed(model):
        y = model(*inputs)
        return [y, *(torch.autograd.grad(y, leaves, allow_unused=True) if y.requires_grad else ())]

    program = fulgurite.lower(model, fullgraph=True, fallback=False).run_passes("default")
    for actual, expected in zip(observed(program), observed(model), strict=True):
        assert (actual is None) == (expected is None)
        assert expected is None or (actual - expected).norm() <= 1e-4 * expected.norm() + 1e-9
    assert len(program.graphs) == 1
