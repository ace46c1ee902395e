"""What is measured: bfloat16 at production sizes on CUDA, float32 at small sizes on the CPU."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
import transformers
from torch import Tensor, nn

from benchmarks import derivatives, layers, loops, quantized


@attrs.frozen
class Workload:
    # Returns one tensor, or a Hugging Face output.
    model: nn.Module
    inputs: dict[str, Tensor]
    # What a step is: "train" (forward and backward), "infer", "optimize", "generate", or
    # "whole_step" (forward, backward and AdamW as one function).
    task: str = "train"
    # Whether the first two dimensions of the inputs are compiled as symbols.
    symbolic: bool = False
    # It draws other numbers than eager, so gradients cannot be compared.
    is_random: bool = False
    # `torch.func` refuses the hooks by which saved tensors are counted.
    has_transform: bool = False
    # Its weights have their dtype already. Converting would dequantize them.
    is_quantized: bool = False
    # For a memory-bound step: how many tensors of its first input's size have to be moved.
    tensors_moved: int = 0


WORKLOADS: dict[str, Callable[[bool], Workload]] = {}


def workload(build: Callable[[bool], Workload]) -> Callable[[bool], Workload]:
    WORKLOADS[build.__name__] = build
    return build


def activations(shape: tuple[int, ...], *names: str) -> dict[str, Tensor]:
    return {name: torch.randn(shape, requires_grad=True) for name in names}


def tokens(vocabulary: int, batch: int, length: int) -> dict[str, Tensor]:
    ids = torch.randint(vocabulary, (batch, length))
    return {"input_ids": ids, "labels": ids}


@workload
def add_rms_norm(large: bool) -> Workload:
    shape = (16384, 4096) if large else (2048, 1024)
    # Forward reads two and writes two. Backward reads two and writes two gradients.
    return Workload(
        layers.AddRMSNorm(shape[1]), activations(shape, "x", "residual"), tensors_moved=8
    )


@workload
def dropout_add_norm(large: bool) -> Workload:
    shape = (32768, 1600) if large else (2048, 768)
    model, inputs = layers.DropoutAddNorm(shape[1]), activations(shape, "x", "residual")
    return Workload(model, inputs, is_random=True, tensors_moved=8)


@workload
def swiglu(large: bool) -> Workload:
    shape = (8192, 18944) if large else (1024, 2816)
    return Workload(layers.SwiGLU(), activations(shape, "gate", "up"), tensors_moved=8)


@workload
def cross_entropy(large: bool) -> Workload:
    rows, vocabulary = (4096, 152064) if large else (256, 32000)
    inputs = activations((rows, vocabulary), "logits")
    inputs["labels"] = torch.randint(vocabulary, (rows,))
    return Workload(layers.CrossEntropy(), inputs, tensors_moved=3)


@workload
def nanogpt_block(large: bool) -> Workload:
    batch, width, heads = (16, 1600, 25) if large else (4, 256, 4)
    inputs = activations((batch, 128, width), "x")
    return Workload(layers.GPTBlock(width, heads), inputs, is_random=True)


@workload
def qwen2(large: bool, depth: int = 2) -> Workload:
    """On CUDA, two layers of Qwen2.5-7B with its head and loss, at 4,096 tokens."""
    sizes = (152064, 3584, 18944, 28, 4) if large else (8192, 256, 704, 4, 2)
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")
    options: dict[str, Any] = dict(zip((*names, "num_key_value_heads"), sizes, strict=True))
    config = transformers.Qwen2Config(num_hidden_layers=depth, use_cache=False, **options)
    inputs = tokens(config.vocab_size, 1, 4096 if large else 512)
    return Workload(transformers.Qwen2ForCausalLM(config), inputs)


@workload
def gpt2(large: bool, depth: int = 4, width: int = 256) -> Workload:
    """On CUDA, GPT-2 small at 8 x 1,024 tokens."""
    small = {"vocab_size": 8191, "n_embd": width, "n_layer": depth, "n_head": width // 64}
    options: dict[str, Any] = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    options |= {"use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(**options, **({} if large else small))
    inputs = tokens(config.vocab_size, *((8, 1024) if large else (4, 128)))
    return Workload(transformers.GPT2LMHeadModel(config), inputs)


@workload
def bert(large: bool) -> Workload:
    """On CUDA, BERT base at 16 x 128 tokens, where launches take most of the time."""
    small = {"vocab_size": 8191, "hidden_size": 256, "intermediate_size": 1024}
    small |= {"num_hidden_layers": 4, "num_attention_heads": 4}
    options: dict[str, Any] = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**options, **({} if large else small))
    inputs = tokens(config.vocab_size, 16 if large else 4, 128)
    return Workload(transformers.BertForMaskedLM(config), inputs)


@workload
def resnet(large: bool) -> Workload:
    """On CUDA, ResNet-50 at 64 x 224 x 224, channels last."""
    small: dict[str, Any] = {"embedding_size": 16, "hidden_sizes": [32, 64, 128, 256]}
    small["depths"] = [1, 1, 1, 1]
    config = transformers.ResNetConfig(num_labels=1000, **({} if large else small))
    model = transformers.ResNetForImageClassification(config)
    batch, side = (64, 224) if large else (16, 64)
    images = torch.randn(batch, 3, side, side).to(memory_format=torch.channels_last)
    inputs = {"pixel_values": images, "labels": torch.randint(1000, (batch,))}
    return Workload(model.to(memory_format=torch.channels_last), inputs)


# The nine above are the standard set. Those below run when they are named.
STANDARD = tuple(WORKLOADS)


@workload
def biased_attention(large: bool) -> Workload:
    shape = (4, 16, 4096, 64) if large else (1, 4, 2048, 64)
    return Workload(layers.BiasedAttention(shape[1]), activations(shape, *"qkv"))


@workload
def windowed_attention(large: bool) -> Workload:
    return attrs.evolve(biased_attention(large), model=layers.WindowedAttention())


@workload
def bert_dropout(large: bool) -> Workload:
    """BERT with its default dropout, which makes PyTorch's attention quadratic on the CPU."""
    small = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 1024}
    small |= {"num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.BertConfig(**({} if large else small))
    inputs = tokens(config.vocab_size, 32 if large else 4, 512)
    return Workload(transformers.BertForMaskedLM(config), inputs, is_random=True)


@workload
def graph_attention(large: bool) -> Workload:
    """Message passing, with 16 edges for each node."""
    nodes = 200000 if large else 8000
    source, target = torch.randint(nodes, (2, nodes * 16))
    inputs = activations((nodes, 64), "x") | {"source": source, "target": target}
    return Workload(layers.GraphAttention(), inputs)


@workload
def experts(large: bool) -> Workload:
    rows, width = (16384, 2048) if large else (4096, 128)
    return Workload(loops.Experts(width), activations((rows, width), "x"))


@workload
def cell_loop(large: bool) -> Workload:
    """A layer-normalized LSTM, as a Python loop over 64 steps."""
    batch, width = (64, 512) if large else (16, 128)
    return Workload(loops.NormalizedLSTM(width), activations((64, batch, width), "x"))


@workload
def mamba(large: bool) -> Workload:
    options: dict[str, Any] = {"hidden_size": 768 if large else 128, "use_cache": False}
    config = transformers.MambaConfig(vocab_size=2048, num_hidden_layers=2, **options)
    inputs = tokens(config.vocab_size, *((8, 1024) if large else (2, 128)))
    return Workload(transformers.MambaForCausalLM(config), inputs)


@workload
def pinn(large: bool) -> Workload:
    return Workload(derivatives.Burgers(), activations((262144 if large else 16384, 2), "points"))


@workload
def force_field(large: bool) -> Workload:
    """Each atom has 24 neighbours."""
    atoms = 20000 if large else 500
    source = torch.randint(atoms, (atoms * 24,))
    target = (source + torch.randint(1, atoms, source.shape)) % atoms
    inputs = {"kinds": torch.randint(8, (atoms,)), "source": source, "target": target}
    return Workload(derivatives.ForceField(), activations((atoms, 3), "positions") | inputs)


@workload
def gradient_penalty(large: bool) -> Workload:
    images = activations((1024 if large else 32, 3, 32, 32), "images")
    return Workload(derivatives.GradientPenalty(), images)


@workload
def laplacian(large: bool) -> Workload:
    points = torch.randn(131072 if large else 8192, 3)
    return Workload(derivatives.Poisson(), {"points": points}, has_transform=True)


@workload
def per_sample(large: bool) -> Workload:
    batch = 4096 if large else 128
    inputs = {"x": torch.randn(batch, 256), "labels": torch.randint(10, (batch,))}
    return Workload(derivatives.ClippedGradients(), inputs, "infer")


@workload
def qwen2_loss_only(large: bool) -> Workload:
    whole = qwen2(large)
    return attrs.evolve(whole, model=layers.LossOnly(whole.model))


@workload
def qwen2_deep(large: bool) -> Workload:
    """Eight layers, so that activations are most of the memory."""
    whole = qwen2(large, depth=8)
    inputs = whole.inputs if large else tokens(8192, 4, 512)
    return Workload(layers.LossOnly(whole.model), inputs)


@workload
def gpt2_symbolic(large: bool) -> Workload:
    return attrs.evolve(gpt2(large), symbolic=True)


@workload
def bert_symbolic(large: bool) -> Workload:
    return attrs.evolve(bert(large), symbolic=True)


@workload
def gpt2_tenfold(large: bool) -> Workload:
    """Ten times the layers of the CPU's `gpt2`."""
    return gpt2(False, depth=40)


@workload
def bert_inference(large: bool) -> Workload:
    whole = bert(large)
    return Workload(whole.model, {"input_ids": whole.inputs["input_ids"]}, "infer")


@workload
def resnet_inference(large: bool) -> Workload:
    whole = resnet(large)
    return Workload(whole.model, {"pixel_values": whole.inputs["pixel_values"]}, "infer")


@workload
def adamw(large: bool) -> Workload:
    """One step of `torch.optim.AdamW` on the parameters of `gpt2`."""
    return attrs.evolve(gpt2(large), task="optimize")


@workload
def gpt2_step(large: bool) -> Workload:
    return attrs.evolve(gpt2(large), task="whole_step")


@workload
def mlp_step(large: bool) -> Workload:
    """Many parameters and few rows, so the optimizer's traffic takes much of the time."""
    width = 8192 if large else 1024
    stack = [layer for _ in range(6) for layer in (nn.Linear(width, width), nn.GELU())]
    return Workload(nn.Sequential(*stack[:-1]), {"input": torch.randn(32, width)}, "whole_step")


@workload
def gpt2_generation(large: bool) -> Workload:
    """A prompt of 16 tokens, then 32 more, one at a time with a cache of keys and values."""
    whole = gpt2(large)
    return Workload(
        whole.model, {"input_ids": whole.inputs["input_ids"][:1, :16].clone()}, "generate"
    )


@workload
def llama_generation(large: bool) -> Workload:
    """Four padded prompts, on SmolLM2-135M's architecture. On the CPU, a tenth of its size."""
    options: dict[str, Any] = {"hidden_size": 576, "intermediate_size": 1536}
    options |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    vocabulary, depth = (49152, 30) if large else (4915, 3)
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=depth, **options)
    mask = (torch.arange(16) >= 3 * torch.arange(4)[:, None]).long()
    inputs = {"input_ids": torch.randint(vocabulary, (4, 16)) * mask, "attention_mask": mask}
    return Workload(transformers.LlamaForCausalLM(config), inputs, "generate")


def _quantized_llama(large: bool, change: Callable[[nn.Linear], nn.Module]) -> Workload:
    """On CUDA, four layers of Llama 3 8B with its head and loss, at 4,096 tokens."""
    sizes = (128256, 4096, 14336, 32, 8) if large else (2048, 256, 704, 4, 2)
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")
    options: dict[str, Any] = dict(zip((*names, "num_key_value_heads"), sizes, strict=True))
    config = transformers.LlamaConfig(num_hidden_layers=4, use_cache=False, **options)
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16 if large else torch.float32)
    model.requires_grad_(change is quantized.float8)
    quantized.convert(model.model.layers, change)
    inputs = tokens(config.vocab_size, *((1, 4096) if large else (2, 256)))
    return Workload(model, inputs, is_quantized=True)


@workload
def int8_lora(large: bool) -> Workload:
    return _quantized_llama(large, quantized.int8_lora)


@workload
def nf4_lora(large: bool) -> Workload:
    return _quantized_llama(large, quantized.nf4_lora)


@workload
def float8(large: bool) -> Workload:
    return _quantized_llama(large, quantized.float8)
