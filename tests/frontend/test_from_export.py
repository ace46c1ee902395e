"""`lower` of an `ExportedProgram`."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.export import Dim

import fulgurite
from fulgurite import aten


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.0), nn.ReLU())
        self.register_buffer("calls", torch.zeros(()))
        self.offset = torch.ones(4)

    def forward(self, x, *, scale):
        self.calls.add_(1)
        with torch.no_grad():
            frozen = x.sin()
            with torch.autocast("cpu"):
                frozen = (frozen @ self.net[0].weight).float()
        y = self.net(x) * scale + frozen + self.offset + torch.tensor([1.0, 2, 3, 4])
        return {"y": y, "more": (y.reshape(2 * x.shape[0], 2).to(torch.float64), None)}


def export(model):
    shapes = {"x": {0: Dim("rows", max=100)}, "scale": None}
    inputs = (torch.randn(4, 4),), {"scale": torch.ones(4)}
    return torch.export.export(copy.deepcopy(model), *inputs, dynamic_shapes=shapes)


def reloaded(exported):
    torch.export.save(exported, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


def test_it_trains_like_the_model_and_compiles_once():
    model = Model()
    exported = reloaded(export(model))
    program = fulgurite.lower(exported, fallback=False).run_passes("default")
    # The first size equals one that is static.
    for rows in (4, 7):
        x, scale, seen = torch.randn(rows, 4), torch.randn(4), []
        for each in (model, program):
            out = each(x, scale=scale)
            (out["y"].square().sum() + out["more"][0].sum()).backward()
            seen.append((out, {name: weight.grad for name, weight in each.named_parameters()}))
        torch.testing.assert_close(*seen, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(program.state_dict(), model.state_dict())
    assert program.explain().compilations == 1 and exported.state_dict["calls"] == 2
    assert {str(x.value.shape) for x in fulgurite.arguments(program.ir) if x.value.is_tensor} == {
        *("()", "(4,)", "(4, 4)", "(s0, 4)")
    }


@pytest.mark.filterwarnings("ignore:.*LeafSpec")
def test_a_functional_graph_trains_although_it_overwrites_what_backward_saved():
    model, x = Model().net, torch.randn(5, 4)
    exported = torch.export.export(copy.deepcopy(model), (x,)).run_decompositions({})
    assert exported.graph_signature.buffers_to_mutate
    program = fulgurite.lower(exported, fallback=False).run_passes("autodiff")
    for each in (program, model):
        each(x).square().sum().backward()
    grads = ({name: x.grad for name, x in each.named_parameters()} for each in (program, model))
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(program.state_dict(), model.state_dict())


def test_weights_keep_their_names_and_ops_their_modules_and_lines():
    model = Model()
    exported, x, scale = reloaded(export(model)), torch.randn(3, 4), torch.ones(4)
    module = fulgurite.lower(exported, (x,), {"scale": scale}).ir
    weights = {each.name: each.kind for each in fulgurite.arguments(module) if each.kind != "input"}
    kinds = dict.fromkeys(dict(model.named_parameters()), "parameter")
    assert weights == dict.fromkeys(model.state_dict(), "buffer") | kinds
    owners = {name: next(fulgurite.ops(module, aten(name))) for name in ("linear", "relu", "sin")}
    assert [op.module for op in owners.values()] == ["net.0", "net.3", ""]
    assert owners["sin"].stack[-1].code == "frozen = x.sin()"
    assert "self.net(x)" in owners["relu"].stack[-1].code
    # The ExportedProgram is as it was.
    assert "wrap_with_autocast" in exported.graph_module.print_readable(print_output=False)


@pytest.mark.parametrize("has_examples", [True, False])
def test_inputs_that_the_export_excludes_are_refused(has_examples):
    exported = export(Model())
    if not has_examples:
        exported._example_inputs = None
    program = fulgurite.lower(exported)
    program(torch.randn(3, 4), scale=torch.ones(4))
    for rows, width in ((101, 4), (3, 1)):
        with pytest.raises(AssertionError, match="Guard failed"):
            program(torch.randn(rows, 4), scale=torch.ones(width))
    assert program.calls == 1
