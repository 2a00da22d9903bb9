"""A packed batch gives the logits, loss and gradients of its sequences run one by one."""

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

from ray_equal_split.torch import PackedCollator
from release_tests.one_by_one import differences

SIZES = {"vocab_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 32}
CONFIGS = {
    "llama": lambda: LlamaConfig(**SIZES, intermediate_size=64, initializer_range=0.2),
    "gpt2": lambda: GPT2Config(**SIZES, initializer_range=0.2),
}
SEQUENCES = [[(7 * n + i * i) % 50 for i in range(n - 1)] + [0] for n in (13, 9, 9, 6, 5, 2, 1)]


@pytest.fixture(params=[(c, a) for c in CONFIGS for a in ("eager", "sdpa")], ids="-".join)
def model(request):
    name, attention = request.param
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(CONFIGS[name](), attn_implementation=attention).eval()


@pytest.mark.parametrize("align", [1, 4])
@pytest.mark.parametrize("flatten", [False, True])
def test_packed_equals_one_by_one(model, flatten, align):
    assert model.config.use_cache
    collator = PackedCollator(flatten=flatten)
    assert max(differences(model, SEQUENCES, collator, 20, align=align)) < 1e-4


@pytest.mark.parametrize("flatten", [False, True])
def test_without_the_isolation_all_three_differ(model, flatten):
    def leaky(packs):
        batch = PackedCollator(flatten=flatten)(packs)
        return {name: batch[name] for name in ("input_ids", "position_ids", "labels")}

    assert min(differences(model, SEQUENCES, leaky, 20)) > 1e-3


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_training_with_gradient_checkpointing():
    model = AutoModelForCausalLM.from_config(CONFIGS["llama"]()).train()
    model.gradient_checkpointing_enable()
    assert max(differences(model, SEQUENCES, PackedCollator(), 20)) < 1e-4
