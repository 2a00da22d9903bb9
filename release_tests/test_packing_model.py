"""Packing on real weights."""

import inspect
import textwrap

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from ray_equal_split.torch import PackedCollator
from release_tests.one_by_one import differences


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
