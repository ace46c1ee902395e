"""Dynamo traces only the first layers of a model of `transformers`, and the rest are copies."""

import pytest
import torch
from models.architectures import build
from models.comparison import step

import fulgurite
from fulgurite.torch_internals.siblings.template import Template

pytestmark = [pytest.mark.one_torch, pytest.mark.models]
DEPTH = 4
# How many layers are traced in each stack. The first block of T5 alone has a bias for positions.
IN_CI = {"llama": [2], "gemma2": [2], "bert": [2], "t5": [3, 3]}
OTHERS = ("qwen2", "qwen3", "mistral", "phi3", "gpt2", "gpt_neox", "roberta", "vit")
TRACED = IN_CI | {name: [2] for name in OTHERS} | {"whisper": [2, 2]}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in IN_CI else pytest.mark.sweep) for x in TRACED]
)
def test_later_layers_are_copied(name, monkeypatch):
    stamp, copied = Template.stamp, []

    def watched(template, tx, module, call):
        result = stamp(template, tx, module, call)
        copied.append(module.value)
        return result

    monkeypatch.setattr(Template, "stamp", watched)
    model, make_batch = build(name, DEPTH)
    batch = make_batch(model.config, 3, 11) | {"use_cache": False}
    program = fulgurite.lower(model, fullgraph=True, fallback=False)
    torch.testing.assert_close(step(program, batch), step(model, batch), rtol=1e-3, atol=1e-4)
    stacks = [x for x in model.modules() if isinstance(x, torch.nn.ModuleList) and len(x) == DEPTH]
    assert [sum(layer not in copied for layer in stack) for stack in stacks] == TRACED[name]
