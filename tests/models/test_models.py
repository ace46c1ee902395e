"""Models of `transformers` match eager, as one graph that padded batches compile at most twice."""

import pytest
import torch
import transformers
from models import batches
from models.architectures import ARCHITECTURES, BASE, build, without_dropout
from models.comparison import Trio

import fulgurite

pytestmark = [pytest.mark.one_torch, pytest.mark.models]
PUBLISHED = {
    "gpt2": "openai-community/gpt2",
    "bert": "google-bert/bert-base-uncased",
    "t5": "google-t5/t5-small",
    "vit": "google/vit-base-patch16-224",
    "resnet": "microsoft/resnet-50",
    "whisper": "openai/whisper-tiny",
}
IN_CI = (*PUBLISHED, "llama", "qwen2")
# Dynamo breaks wav2vec2 where its first call installs hooks.
NOT_ONE_GRAPH = ("wav2vec2",)


def assert_one_graph(program, compilations):
    report = program.explain()
    assert not report.graph_breaks and "in eager" not in str(report.fallbacks), str(report)
    assert report.fusions and report.compilations <= compilations, str(report)


def check_lengths(trio, batch, lengths=(11, 14, 32, 7), padding="right", autocast=None):
    for length in lengths:
        trio.check(batch(trio.eager.config, 3, length, padding), autocast)
    trio.assert_as_accurate(autocast)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in IN_CI else pytest.mark.sweep) for n in ARCHITECTURES],
)
def test_architecture(name):
    model, batch = build(name)
    check_lengths(trio := Trio(model), batch)
    if name not in NOT_ONE_GRAPH:
        assert_one_graph(trio.program, 2)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "dtype"),
    # In float32, ReLUs that round to the other side of zero would hide a small fault in ResNet.
    [*((name, "float32") for name in PUBLISHED), ("resnet", "float64")],
)
def test_published_weights(name, dtype):
    (auto, batch), _ = ARCHITECTURES[name]
    config = without_dropout(transformers.AutoConfig.from_pretrained(PUBLISHED[name]))
    trio = Trio(auto.from_pretrained(PUBLISHED[name], config=config, dtype=dtype).train())
    check_lengths(trio, batch, (11, 14, 32))
    assert_one_graph(trio.program, 2)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "llama", "qwen2", "whisper"])
@pytest.mark.parametrize("way", ["left", "autocast", "plain attention", "checkpointing"])
def test_other_ways_to_train(name, way):
    model, batch = build(name, attn_implementation="eager" if way == "plain attention" else None)
    if way == "checkpointing":
        model.activation_checkpointing_enable()
    padding = "left" if way == "left" else "right"
    autocast = torch.bfloat16 if way == "autocast" else None
    check_lengths(trio := Trio(model), batch, padding=padding, autocast=autocast)
    assert_one_graph(trio.program, 2)


@pytest.mark.parametrize(
    ("name", "reentrant"),
    [
        *(("llama", False), ("qwen2", True)),
        *(pytest.param(*x, marks=pytest.mark.sweep) for x in (("llama", True), ("qwen2", False))),
    ],
)
def test_checkpointing_is_one_graph_that_saves_less(name, reentrant):
    model, batch = build(name)
    plain = fulgurite.lower(model).run_passes("autodiff,decompose,rematerialize")
    plain(**batch(model.config, 3, 11, "right"))
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    check_lengths(trio := Trio(model), batch, lengths=[11])
    assert_one_graph(trio.program, 1)
    assert trio.program.explain().saved_bytes < plain.explain().saved_bytes / 2


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(n, marks=pytest.mark.sweep) for n in ("gpt2", "bert", "t5"))]
)
def test_batches_with_and_without_padding_and_a_last_short_one(name):
    model, batch = build(name)
    trio = Trio(model)
    for rows, length, padding in ((4, 9, None), (4, 12, "right"), (4, 5, None), (3, 7, "right")):
        trio.check(batch(model.config, rows, length, padding))
    trio.assert_as_accurate()
    assert_one_graph(trio.program, 3)


@pytest.mark.sweep
def test_mamba2_at_lengths_of_several_chunks_and_of_one():
    """It is not among the others, since a number of chunks may compile again."""
    settings = {"state_size": 4, "num_heads": 4, "head_dim": 16, "n_groups": 2, "chunk_size": 8}
    config = transformers.Mamba2Config(**BASE, **settings, use_cache=False)
    trio = Trio(transformers.Mamba2ForCausalLM(config).train())
    check_lengths(trio, batches.text, (11, 7))
    assert_one_graph(trio.program, 2)
