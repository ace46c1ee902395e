"""The benchmark models, trained for a step from their saved exports."""

import attrs
import pytest
import torch
from lowering.stablehlo.running import WithSeed, on_iree, on_xla, run

import fulgurite

pytestmark = [pytest.mark.one_torch, pytest.mark.models]
MODELS = ("nanogpt_block", "qwen2", "gpt2", "bert", "resnet")
UP_TO_FUSION = "canonicalize,recover-attention,autodiff,decompose,rematerialize,cse,fuse"


def assert_close(found, expected, scale, error):
    assert (found - expected).abs().max() <= error * (expected.abs().max() + 1e-2 * scale)


def assert_step_is_eagers(model, inputs, exported, call, error=1e-3):
    given = {("input", name): x for name, x in inputs.items()} | {("seed", "seed"): 7}
    with WithSeed(7):
        returned = model(**inputs)
    results = [returned] if torch.is_tensor(returned) else [returned.loss, returned.logits]
    cotangents = [torch.randn_like(results[0]), *map(torch.zeros_like, results[1:])]
    given |= {("cotangent", str(i)): cotangent for i, cotangent in enumerate(cotangents)}
    found = run(exported, call, given)

    torch.testing.assert_close(found["result", "0"], results[0], rtol=1e-4, atol=1e-4)
    trained = {
        name: x for name, x in (*model.named_parameters(), *inputs.items()) if x.requires_grad
    }
    grads = torch.autograd.grad(results[0], list(trained.values()), cotangents[0])
    assert {name for role, name in found if role == "gradient"} == trained.keys()
    largest = max(grad.abs().max() for grad in grads)
    for name, grad in zip(trained, grads, strict=True):
        assert_close(found["gradient", name], grad, largest, error)
    for name, buffer in model.named_buffers():
        if ("buffer", name) in found:
            torch.testing.assert_close(found.get(("updated", name), found["buffer", name]), buffer)


def saved(name, passes, folder, dynamic=(), dtype=torch.float32):
    from safetensors.torch import load_file

    from benchmarks.workloads import WORKLOADS

    workload = WORKLOADS[name](False)
    model, inputs = workload.model.train().to(dtype), {}
    for key, x in workload.inputs.items():
        copy = x.detach().to(dtype if x.is_floating_point() else x.dtype, copy=True)
        inputs[key] = copy.requires_grad_(x.requires_grad)
    for x in inputs.values():
        torch._dynamo.mark_dynamic(x, list(dynamic))
    exported = fulgurite.to_stablehlo(fulgurite.lower(model, kwargs=inputs).run_passes(passes))
    exported.save(folder)
    weights = load_file(folder / "model.safetensors")
    assert dict(model.named_parameters()).keys() <= weights.keys()
    return model, inputs, attrs.evolve(exported, weights=weights)


@pytest.mark.parametrize("name", MODELS)
def test_iree_gives_eagers_loss_and_gradients(name, tmp_path):
    model, inputs, exported = saved(name, "autodiff", tmp_path)
    # In f32, rounding can flip a ReLU or a pooling's choice, which moves the gradients before it.
    error = 2e-2 if name == "resnet" else 1e-3
    assert_step_is_eagers(model, inputs, exported, on_iree(exported), error)


@pytest.mark.parametrize(
    "name", ["gpt2", *(pytest.param(x, marks=pytest.mark.sweep) for x in MODELS if x != "gpt2")]
)
def test_xla_gives_eagers_loss_and_gradients_after_fusion(name, tmp_path):
    dtype, error = (torch.float64, 1e-9) if name == "resnet" else (torch.float32, 1e-3)
    model, inputs, exported = saved(name, UP_TO_FUSION, tmp_path, dtype=dtype)
    assert_step_is_eagers(model, inputs, exported, on_xla(exported), error)


@pytest.mark.sweep
def test_one_compilation_takes_any_batch_and_length(tmp_path):
    model, _, exported = saved("gpt2", "autodiff", tmp_path, dynamic=(0, 1))
    call = on_iree(exported)
    for shape in ((2, 9), (3, 20)):
        ids = torch.randint(8191, shape)
        assert_step_is_eagers(model, {"input_ids": ids, "labels": ids}, exported, call)
