"""Hugging Face's `generate()` gives eager's tokens, and compiles at most three times."""

import pytest
import torch

import fulgurite

pytestmark = [pytest.mark.one_torch, pytest.mark.models]
transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 128, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
LAYERS |= {"num_attention_heads": 4, "num_key_value_heads": 2, **SIZES}
MODELS = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, **SIZES)
    ),
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**LAYERS)),
    "mistral": lambda: transformers.MistralForCausalLM(transformers.MistralConfig(**LAYERS)),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            d_model=32, d_kv=8, d_ff=64, num_layers=1, decoder_start_token_id=0, **SIZES
        )
    ),
}
# The batch size, the length, how much of the first row is padding, and further options.
PROMPTS = [
    (1, 7, 0, {}),
    (1, 12, 0, {"do_sample": True}),
    (3, 3, 1, {}),
    (2, 15, 4, {"do_sample": True}),
    (4, 5, 0, {}),
    (1, 1, 0, {}),
    (1, 9, 0, {"num_beams": 2}),
]


def generate(model, prompts, **options):
    torch.manual_seed(0)
    results = []
    for batch, length, padding, own in prompts:
        ids = torch.randint(2, 128, (batch, length))
        ids[0, :padding] = 0
        output = model.generate(
            input_ids=ids,
            attention_mask=ids.ne(0).long(),
            max_new_tokens=6,
            output_logits=True,
            return_dict_in_generate=True,
            **options | own,
        )
        results.append((output.sequences, output.logits))
    return results


@pytest.mark.parametrize(
    ("name", "cache"),
    [
        ("llama", "dynamic"),
        ("gpt2", "static"),
        *(pytest.param(x, "dynamic", marks=pytest.mark.sweep) for x in ("gpt2", "mistral", "t5")),
        pytest.param("llama", "static", marks=pytest.mark.sweep),
    ],
)
def test_prompts_of_any_size_take_three_compilations(name, cache):
    model = MODELS[name]().eval()
    program = fulgurite.lower(model).run_passes("default")
    actual, expected = (generate(x, PROMPTS, cache_implementation=cache) for x in (program, model))
    torch.testing.assert_close(actual, expected)
    report = program.explain()
    assert report.fusions and report.compilations <= 3 and not report.graph_breaks, str(report)
    in_eager = [reason for reason in report.fallbacks if " in eager" in reason]
    assert all("reads each prompt only once" in reason for reason in in_eager), str(report)


def test_without_fallbacks_the_prompt_is_compiled_too_for_all_lengths():
    model = MODELS["llama"]().eval()
    program = fulgurite.lower(model, fallback=False).run_passes("default")
    torch.testing.assert_close(generate(program, PROMPTS[:2]), generate(model, PROMPTS[:2]))
    assert program.explain().compilations == 2
