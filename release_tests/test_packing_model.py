"""Packing on real weights, and on the model families that docs/feeding-a-model.md names."""

import inspect
import textwrap

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ray_equal_split.torch import PackedCollator
from release_tests.one_by_one import differences

ISOLATED = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3", "olmo2", "gpt2", "gpt_neox"]
LEAKY = ["bloom", "mpt", "mamba", "lfm2"]


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_distilgpt2(attention, flatten):
    """In float64: these logits are near 100, where float32's own rounding reaches 1e-4."""
    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation=attention).double()
    tokenizer = AutoTokenizer.from_pretrained(name)
    lines = [line for line in inspect.getdoc(textwrap.TextWrapper).splitlines() if line][:10]
    sequences = [[*tokenizer(line)["input_ids"], tokenizer.eos_token_id] for line in lines]
    collator = PackedCollator(tokenizer.eos_token_id, flatten=flatten)
    assert max(differences(model.eval(), sequences, collator, 64)) < 1e-4


@pytest.mark.parametrize("family", ISOLATED + LEAKY)
def test_which_families_are_isolated(family):
    config = AutoConfig.for_model(
        family,
        vocab_size=50,
        pad_token_id=0,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        initializer_range=0.2,
        **({"layer_types": ["conv", "full_attention"]} if family == "lfm2" else {}),
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    sequences = [torch.randint(1, 50, (n,)).tolist() for n in (13, 9, 9, 6, 5, 2)]
    largest = max(differences(model, sequences, PackedCollator(), 20))
    assert largest < 1e-4 if family in ISOLATED else largest > 1e-2
