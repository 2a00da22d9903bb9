"""`PackedCollator.for_model` needs nothing else. The release tests have every family."""

import gc
import weakref

import pyarrow as pa
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny_lm import TinyLM
from transformers import AutoModelForSequenceClassification, LlamaForCausalLM

from ray_equal_split import Packer
from ray_equal_split.torch import PackedCollator, check_isolation
from ray_equal_split.torch.checking.isolation import check_mask
from ray_equal_split.torch.checking.running import Runner
from ray_equal_split.torch.collating.attention import MaskForm
from release_tests.one_by_one import loss_error
from tests.torch.models import IMAGE, WINDOW, tiny
from tests.torch.test_shared_prefixes import flash_config

pytestmark = pytest.mark.filterwarnings("ignore:Each sequence gets a row")


@pytest.mark.parametrize("from_config", [False, True])
@pytest.mark.parametrize(
    ("family", "unpack"),
    [
        ("mistral", False),
        ("qwen2_vl", False),
        ("modernbert", False),
        ("bloom", True),
        ("roberta", True),
    ],
)
def test_a_known_family_has_the_loss_of_its_sequences_alone(family, unpack, from_config):
    model = tiny(family, WINDOW)
    collator = PackedCollator.for_model(model.config if from_config else model)
    assert collator.unpack == unpack
    assert loss_error(model, collator) < 1e-5
    check_isolation(model, collator)


def test_the_check_sees_a_window_that_a_mask_has_replaced():
    with pytest.raises(ValueError, match=r"replaced its sliding window. Use .*for_model"):
        check_isolation(tiny("modernbert", 128), PackedCollator(causal=False))
    with pytest.raises(ValueError, match="replaced its sliding window"):
        check_mask(Runner(tiny("mistral", 40)), PackedCollator(mask_form=MaskForm()), shares=True)


def test_a_mask_has_the_models_dtype():
    model = tiny("bert", attn_implementation="eager").bfloat16()
    packs = Packer(8)(pa.table({"input_ids": [[3, 4], [5]], "labels": [[3, 4], [5]]}))
    batch = PackedCollator.for_model(model)(packs)
    assert batch["attention_mask"].dtype == torch.bfloat16 and model(**batch).loss.isfinite()


class Mine(LlamaForCausalLM):
    pass


class Leaky(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, **_):
        return super().forward(input_ids, attention_mask=attention_mask)


class Maskless(LlamaForCausalLM):
    def forward(self, attention_mask=None, **inputs):
        return super().forward(**inputs)


def test_an_unknown_model_gets_what_the_check_proves():
    def chosen(model):
        collator = PackedCollator.for_model(model)
        return "rows" if collator.unpack else "sharing" if collator.mask_form else "packs"

    config = tiny("llama").config
    assert chosen(Mine(config)) == chosen(tiny("olmo")) == "sharing"
    assert chosen(Maskless(config)) == chosen(TinyLM(50, 32)) == "packs"
    assert chosen(Leaky(config)) == chosen(tiny("olmo").config) == "rows"
    assert chosen(AutoModelForSequenceClassification.from_config(config)) == "rows"


def test_wrappers_options_and_flash_attention():
    model = get_peft_model(tiny("llama"), LoraConfig(task_type="CAUSAL_LM"))
    assert PackedCollator.for_model(model, pad_to=9).pad_to == 9
    assert PackedCollator.for_model(flash_config()).flatten
    assert not PackedCollator.for_model(flash_config(), unpack=True).flatten
    assert not PackedCollator.for_model(tiny("mamba"), flatten=True).flatten
    with pytest.raises(TypeError, match="a torch model or a Transformers config"):
        PackedCollator.for_model("llama")


def test_data_parallel_gets_no_bounds():
    model = torch.nn.DataParallel(tiny("llama"))
    assert PackedCollator.for_model(model).unpack
    with pytest.raises(ValueError, match=r"nn.DataParallel cuts every tensor"):
        check_isolation(model)


@pytest.mark.parametrize("family", ["llama", "olmo", "qwen2_vl"])
def test_the_collator_does_not_keep_the_model(family):
    model = tiny(family)
    collator, alive = PackedCollator.for_model(model), weakref.ref(model)
    del model
    gc.collect()
    assert collator and alive() is None


@pytest.mark.filterwarnings("error")
def test_images_reach_a_vision_model_unasked():
    model, pixels, ids = tiny("qwen2_vl"), torch.randn(4, 24), [5, 62, IMAGE, 63, 7]
    row = {"input_ids": ids, "pixel_values": pixels.tolist(), "image_grid_thw": [[1, 2, 2]]}
    packs = Packer(10, per_sequence=list(row)[1:])(pa.Table.from_pylist([row] * 2))
    ids = torch.tensor([ids])
    images = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 2, 2]])}
    alone = model(ids, labels=ids, mm_token_type_ids=(ids == IMAGE).int(), **images).loss
    torch.testing.assert_close(model(**PackedCollator.for_model(model)(packs)).loss, alone)
