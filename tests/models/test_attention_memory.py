"""Published models build no matrix of scores, however they are told to attend."""

import pytest
import torch
import transformers
from lowering.tiled_programs import count_whole, tiled_kernels
from models.architectures import ARCHITECTURES

import fulgurite

pytestmark = [pytest.mark.one_torch, pytest.mark.models]
BATCH, HEADS, LENGTH = 2, 4, 257
# It takes the paths of dropout, and is 0 as a float32, so that nothing is dropped.
RARELY = 1e-60
DROPOUT = {
    "bert": {"attention_probs_dropout_prob": RARELY, "hidden_dropout_prob": 0.0},
    "gpt2": {"attn_pdrop": RARELY, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "t5": {"dropout_rate": RARELY, "num_layers": 2, "num_decoder_layers": 1},
    "gemma2": {"num_hidden_layers": 1, "sliding_window": 64},
    "llama": {"attention_dropout": RARELY},
    "vit": {"image_size": 64, "attention_probs_dropout_prob": RARELY},
}
IN_CI = [("bert", "sdpa"), ("t5", "eager"), ("gemma2", "flex_attention")]
OTHERS = [(name, "eager") for name in ("bert", "gpt2", "gemma2", "llama", "vit")]
OTHERS += [(name, "sdpa") for name in ("gpt2", "t5", "llama", "vit")]


def inputs_for(name, implementation):
    if name == "vit":
        return {"pixel_values": torch.randn(BATCH, 3, 64, 64), "labels": torch.arange(BATCH)}
    ids = torch.randint(3, 67, (BATCH, LENGTH))
    unpadded = torch.arange(LENGTH) < torch.tensor([[200], [LENGTH]])
    # To make a `BlockMask`, the model asks whether a mask hides anything, which breaks the graph.
    mask = None if implementation == "flex_attention" else unpadded.long()
    return {"input_ids": ids, "labels": ids, "attention_mask": mask}


def step(model, inputs):
    loss = model(**inputs).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize(
    ("name", "implementation"),
    [*IN_CI, *(pytest.param(*pair, marks=pytest.mark.sweep) for pair in OTHERS)],
)
def test_training_step_builds_no_scores(name, implementation):
    (task, _), sizes = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(name, **sizes | DROPOUT[name], use_cache=False)
    model = task.from_config(config, attn_implementation=implementation).train()
    program = fulgurite.lower(model, fallback=False).run_passes("default")
    inputs = inputs_for(name, implementation)
    actual = step(program, inputs)
    if implementation == "flex_attention":  # Eager's has no gradient on the CPU.
        model.set_attn_implementation("eager")
    torch.testing.assert_close(actual, step(model, inputs), rtol=1e-3, atol=1e-5)
    assert tiled_kernels(program) and not count_whole(program, HEADS * LENGTH * LENGTH)
