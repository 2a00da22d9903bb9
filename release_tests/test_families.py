"""Holds `for_model` to each family's results without packing, and writes the manual's tables.

The models are tiny. Each that can have a sliding window has one that the sequences outgrow.
"""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import peft
import pytest
import torch
import transformers

from ray_equal_split import Packer
from ray_equal_split.torch import PackedCollator, check_isolation
from ray_equal_split.torch.collating import choice
from release_tests.one_by_one import differences, gradient_error, loss_error
from release_tests.report import Table, fill
from tests.torch import flash
from tests.torch.models import WINDOW, tiny
from tests.torch.sharing import check_like_alone, groups, in_order, table_of

pytestmark = pytest.mark.filterwarnings("ignore:Each sequence gets a row")

PAGE = Path(__file__).parents[1] / "docs/feeding-a-model.md"
IS_OLDEST = version("transformers").startswith("5.20.")
SEQUENCES = [[3 + (n + i * i) % 50 for i in range(n)] for n in (13, 9, 9, 6, 5, 2)]
CHOICES = {
    "Packs, also with shared prefixes": choice.DECODERS,
    "Packs, with `mrope`": choice.VISION,
    "Packs, with `causal=False` and the model's mask": choice.ENCODERS,
    "`unpack=True`": choice.UNPACKED,
}
PROMPT = {"num_virtual_tokens": 4}
IA3 = {"target_modules": ["k_proj", "down_proj"], "feedforward_modules": ["down_proj"]}
# Each of PEFT's methods on a Llama, and whether it must be unpacked.
PEFT = {
    "LoRA": (peft.LoraConfig, {}, False),
    "DoRA": (peft.LoraConfig, {"use_dora": True}, False),
    "IA3": (peft.IA3Config, IA3, False),
    "LN tuning": (peft.LNTuningConfig, {}, False),
    "prefix tuning": (peft.PrefixTuningConfig, PROMPT, True),
    "p-tuning": (peft.PromptEncoderConfig, PROMPT | {"encoder_hidden_size": 8}, True),
    "prompt tuning": (peft.PromptTuningConfig, PROMPT, True),
}


@pytest.mark.quick
@pytest.mark.parametrize("family", [family for group in CHOICES.values() for family in group])
def test_a_family_has_the_results_of_its_sequences_alone(family):
    model = tiny(family, WINDOW)
    collator, unchecked = map(PackedCollator.for_model, (model, model.config))
    leaks = family in choice.UNPACKED or (IS_OLDEST and family in ("falcon", "gpt_oss", "opt"))
    assert collator.unpack == unchecked.unpack == leaks
    assert loss_error(model, collator) < 1e-4
    assert collator.loss_marks == unchecked.loss_marks
    check_isolation(model, collator)
    if leaks:  # Plain packs would be wrong, and the check says so.
        with pytest.raises(ValueError, match="unpack=True"):
            check_isolation(model, PackedCollator(causal=collator.causal))
    elif family not in choice.ENCODERS:
        assert max(differences(model, SEQUENCES, collator, 20)) < 1e-3
    if family in choice.DECODERS and not leaks:
        packs = Packer(90, share_prefix=True)(table_of(groups()))
        check_like_alone(model, collator(packs), in_order(groups(), packs))


@pytest.mark.quick
@pytest.mark.parametrize("family", [*choice.DECODERS, *choice.VISION, *choice.ENCODERS])
def test_a_family_has_those_results_on_the_path_of_flash_attention(family, monkeypatch):
    flash.install(monkeypatch)
    model = tiny(family, WINDOW, attn_implementation=flash.NAME)
    collator, unchecked = map(PackedCollator.for_model, (model, model.config))
    assert loss_error(model, collator) < 1e-4 and loss_error(model, unchecked) < 1e-4
    leaks = IS_OLDEST and family == "gptj"
    assert collator.flatten != collator.unpack == (leaks or family in choice.ENCODERS)


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("method", PEFT)
def test_a_method_of_peft_has_the_gradient_of_its_sequences_alone(method):
    kind, options, is_unpacked = PEFT[method]
    model = peft.get_peft_model(tiny("llama"), kind(task_type="CAUSAL_LM", **options)).eval()
    collator = PackedCollator.for_model(model)
    assert collator.unpack == is_unpacked
    assert gradient_error(model, collator) < 1e-4


LIGER = """
import sys, types, torch
from liger_kernel.transformers.model import llama, loss_utils, qwen2_vl
from ray_equal_split.torch import PackedCollator
from ray_equal_split.torch.checking.running import Runner
from ray_equal_split.torch.checking.verdict import marks_for
from release_tests.one_by_one import loss_error
from tests.torch.models import tiny

def fused_loss(weights, hidden, targets, reduction, ignore_index, **_):
    how = {"reduction": reduction, "ignore_index": ignore_index}
    return torch.nn.functional.cross_entropy(hidden @ weights.T, targets, **how)

# Its kernel needs a GPU. All of its Python around that kernel runs.
loss_utils.F = types.SimpleNamespace(
    liger_fused_linear_cross_entropy=lambda hidden, weights, *rest, **how: fused_loss(
        weights, hidden, *rest, **how
    )
)
for family, module in {"llama": llama, "qwen2_vl": qwen2_vl}.items():
    model = tiny(family)
    model.forward = types.MethodType(module.lce_forward, model)
    collator = PackedCollator.for_model(model)
    assert not collator.unpack and not collator.loss_marks, collator
    assert loss_error(model.train(), collator) < 1e-4 and loss_error(model.eval(), collator) < 1e-4
    print(family, *marks_for(Runner(model), collator, training=False))
"""


@pytest.mark.timeout(1200)
def test_ligers_patched_forward(tmp_path):
    """Liger gets a folder of its own, because Transformers and TRL look for it."""
    packages = ["--no-deps", "--target", tmp_path, "liger-kernel==0.8.7", "triton"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *packages], check=True)
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{LIGER}"
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.splitlines()[-2:] == ["llama", "qwen2_vl averages"]


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_rounding_of_a_real_model_is_not_taken_for_a_leak(name, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    collator = PackedCollator.for_model(model)
    assert collator.mask_form and not (collator.unpack or collator.loss_marks)


def test_the_manual_lists_them():
    rows = [[name, ", ".join(f"`{family}`" for family in group)] for name, group in CHOICES.items()]
    for row, is_unpacked in ((rows[0], False), (rows[-1], True)):
        methods = [method for method, case in PEFT.items() if case[2] == is_unpacked]
        row[1] += f"; `llama` under PEFT's {', '.join(methods)}"
    header = ["`for_model` chooses", f"`model_type`, in Transformers {version('transformers')}"]
    fill(PAGE, "families", Table("families", header, rows).markdown())
    assert all(f"`{family}`" in PAGE.read_text() for family in choice.DECODERS)
