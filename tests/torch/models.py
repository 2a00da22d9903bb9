"""Tiny models of any family, with weights large enough for a leak to show."""

import torch
import transformers
from transformers import AutoConfig

SIZES = {
    "vocab_size": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
OWN = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "qwen3_next": EXPERTS
    | {"num_experts": 4, "layer_types": ["linear_attention", "full_attention"]},
    "gpt_oss": {"num_local_experts": 4},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": EXPERTS | {"q_lora_rank": 8, "kv_lora_rank": 8},
    "gptj": {"rotary_dim": 8},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32},
    "distilbert": {"hidden_dim": 32},
}
ENCODERS = ("bert", "distilbert", "electra", "modernbert", "roberta")
VISION = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
IMAGE = 60


WINDOW = 6


def tiny(family, window=None, **options):
    """With a `window`, a family that can have a sliding window has one of so many tokens."""
    torch.manual_seed(0)
    if family in VISION:
        auto, config = transformers.AutoModelForImageTextToText, _with_vision(family)
    else:
        auto = transformers.AutoModelForCausalLM
        auto = transformers.AutoModelForMaskedLM if family in ENCODERS else auto
        config = AutoConfig.for_model(
            family, **SIZES | OWN.get(family, {}) | _sliding(family, window)
        )
    return auto.from_config(config, **options).eval()


def _sliding(family, window):
    usual = AutoConfig.for_model(family)
    if not (window and hasattr(usual, "sliding_window")):
        return {}
    options = {"local_attention" if family == "modernbert" else "sliding_window": window}
    if hasattr(usual, "use_sliding_window"):
        options["use_sliding_window"] = True
    if getattr(usual, "layer_types", None) and "layer_types" not in OWN.get(family, {}):
        options["layer_types"] = ["full_attention", "sliding_attention"]
    return options


def _with_vision(family):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "num_heads": 2, "hidden_size": 32, "patch_size": 2}
    vision |= {"embed_dim": 32} if family == "qwen2_vl" else {"out_hidden_size": 32}
    return AutoConfig.for_model(
        family,
        text_config=SIZES | {"rope_parameters": rope, "head_dim": 16},
        vision_config=vision | {"intermediate_size": 32, "deepstack_visual_indexes": []},
        image_token_id=IMAGE,
        video_token_id=61,
        vision_start_token_id=62,
        vision_end_token_id=63,
    )
