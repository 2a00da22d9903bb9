"""Runs `check_isolation` on tiny models of many families, and writes the manual's table."""

from importlib.metadata import version
from pathlib import Path

from ray_equal_split.torch import PackedCollator, check_isolation
from release_tests.one_by_one import differences
from release_tests.report import Table, fill
from tests.torch.models import ENCODERS, VISION, tiny

PAGE = Path(__file__).parents[1] / "docs/feeding-a-model.md"
SEQUENCES = [[3 + (n + i * i) % 50 for i in range(n)] for n in (13, 9, 9, 6, 5, 2)]
FAMILIES = {
    "PackedCollator()": "cohere deepseek_v3 gemma gemma2 gemma3_text glm4 gpt2 gpt_neox gpt_oss "
    "granite llama mistral mixtral olmo2 olmoe phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe smollm3 "
    "stablelm starcoder2 falcon gptj opt",
    "PackedCollator(mrope=model.config)": " ".join(VISION),
    "PackedCollator(causal=False)": "bert distilbert electra modernbert",
    "PackedCollator(unpack=True)": "bamba bloom falcon_h1 lfm2 mamba mamba2 mpt qwen3_next roberta",
}


def first_that_isolates(family):
    model = tiny(family)
    collators = {"PackedCollator()": PackedCollator()}
    if family in VISION:
        collators = {"PackedCollator(mrope=model.config)": PackedCollator(mrope=model.config)}
    if family in ENCODERS:
        collators = {"PackedCollator(causal=False)": PackedCollator(causal=False)}
    check_isolation(model, PackedCollator(unpack=True))
    for name, collator in collators.items():
        try:
            check_isolation(model, collator)
        except ValueError as error:
            assert "unpack=True" in str(error)
        else:
            if family not in ENCODERS:  # A second opinion: logits, loss and gradients.
                assert max(differences(model, SEQUENCES, collator, 20)) < 1e-3, family
            return name
    return "PackedCollator(unpack=True)"


def test_which_families_are_isolated():
    expected = {family: name for name, group in FAMILIES.items() for family in group.split()}
    found = {family: first_that_isolates(family) for family in sorted(expected)}
    rows = [
        [f"`{name}`", ", ".join(f"`{family}`" for family in found if found[family] == name)]
        for name in FAMILIES
    ]
    header = ["isolated with", f"`model_type`, in Transformers {version('transformers')}"]
    fill(PAGE, "families", Table("families", header, rows).markdown())
    assert found == expected
