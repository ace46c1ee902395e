"""Architectures of `transformers` at toy sizes, with random weights."""

import torch
import transformers
from models import batches

BASE = {
    "vocab_size": 67,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = BASE | {"num_key_value_heads": 2, "head_dim": 8}
WINDOWED = GROUPED | {"sliding_window": 8}
SEQ2SEQ = {
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
    **{key: BASE[key] for key in ("vocab_size", "pad_token_id", "bos_token_id", "eos_token_id")},
    "d_model": 32,
    "decoder_start_token_id": 1,
}
T5 = {"vocab_size": 67, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
VISION = BASE | {"image_size": 16, "patch_size": 4}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1], "image_size": 32}
AUDIO = BASE | {
    "conv_dim": [8, 8],
    "conv_stride": [4, 2],
    "conv_kernel": [8, 3],
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "classifier_proj_size": 8,
    "mask_time_prob": 0.0,
}

CAUSAL = transformers.AutoModelForCausalLM, batches.text
MASKED = transformers.AutoModelForMaskedLM, batches.text
CLASSIFIER = transformers.AutoModelForSequenceClassification, batches.classified_text
TRANSLATOR = transformers.AutoModelForSeq2SeqLM, batches.translation
IMAGES = transformers.AutoModelForImageClassification, batches.images
CAPTIONS = transformers.AutoModel, batches.captioned_images
SPEECH = transformers.AutoModelForSpeechSeq2Seq, batches.spectrograms
SOUNDS = transformers.AutoModelForAudioClassification, batches.waveforms

# By `model_type`: the task, and the config.
ARCHITECTURES = {
    "llama": (CAUSAL, GROUPED),
    "qwen2": (CAUSAL, GROUPED),
    "gpt2": (CAUSAL, BASE),
    "bert": (MASKED, BASE),
    "t5": (TRANSLATOR, T5 | {"decoder_start_token_id": 0}),
    "vit": (IMAGES, VISION),
    "resnet": (IMAGES, STAGES | {"embedding_size": 8}),
    "whisper": (SPEECH, SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 12}),
    "mistral": (CAUSAL, WINDOWED),
    "gemma2": (CAUSAL, WINDOWED | {"num_hidden_layers": 2}),
    "phi": (CAUSAL, BASE),
    "opt": (CAUSAL, BASE | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "gpt_neox": (CAUSAL, BASE),
    "bloom": (CAUSAL, BASE),
    "falcon": (CAUSAL, BASE),
    "bart": (TRANSLATOR, SEQ2SEQ),
    "roberta": (CLASSIFIER, BASE),
    "distilbert": (MASKED, BASE | {"hidden_dim": 48}),
    "albert": (MASKED, BASE | {"embedding_size": 16, "num_hidden_layers": 2}),
    "deberta-v2": (
        MASKED,
        BASE | {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]},
    ),
    "mixtral": (CAUSAL, GROUPED | {"num_local_experts": 4}),
    "jetmoe": (CAUSAL, GROUPED | {"kv_channels": 8, "num_local_experts": 3}),
    "mamba": (CAUSAL, BASE | {"state_size": 4}),
    "clip": (CAPTIONS, {"text_config": BASE, "vision_config": VISION, "projection_dim": 8}),
    "swin": (
        IMAGES,
        {"image_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 4}
        | {"depths": [2, 1], "num_heads": [2, 2]},
    ),
    "convnext": (IMAGES, STAGES | {"num_stages": 2}),
    "mobilenet_v2": (IMAGES, {"image_size": 64, "depth_multiplier": 0.1}),
    "dinov2": (IMAGES, VISION),
    "qwen3": (CAUSAL, GROUPED),
    "gemma3_text": (CAUSAL, WINDOWED),
    "phi3": (CAUSAL, GROUPED),
    "gptj": (CAUSAL, BASE | {"rotary_dim": 4}),
    "gpt_bigcode": (CAUSAL, BASE),
    "olmo2": (CAUSAL, GROUPED),
    "electra": (MASKED, BASE | {"embedding_size": 16}),
    "mpnet": (MASKED, BASE),
    "modernbert": (MASKED, BASE | {"num_hidden_layers": 2, "local_attention": 8}),
    "marian": (TRANSLATOR, SEQ2SEQ),
    "beit": (IMAGES, VISION | {"use_relative_position_bias": True}),
    "regnet": (IMAGES, STAGES | {"embedding_size": 8, "groups_width": 4}),
    "poolformer": (IMAGES, STAGES | {"num_encoder_blocks": 2}),
    "wav2vec2": (SOUNDS, AUDIO),
}


def without_dropout(config):
    """Compiled code draws other numbers than eager."""
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            without_dropout(value)
        elif "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    return config


def build(name, depth=None, **options):
    """A model in train mode, and its maker of batches."""
    (auto, batch), settings = ARCHITECTURES[name]
    settings = settings | {key: depth for key in settings if depth and key.endswith("_layers")}
    config = without_dropout(transformers.AutoConfig.for_model(name, **settings))
    model = auto.from_config(config, **options).train()
    with torch.no_grad():
        # Fresh biases are zero and fresh scales are one, which would hide their misuse.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model, batch
