"""`check_isolation`, and the collator's options for models that plain packs do not suit."""

import copy
import pickle

import pyarrow as pa
import pytest
import torch
from tiny_lm import TinyLM
from transformers import AutoModelForSequenceClassification

from ray_equal_split import Packer
from ray_equal_split.torch import PackedCollator, check_isolation, sequence_logprobs
from tests.torch.models import IMAGE, tiny

X = -100


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize("layout", [{}, {"flatten": True}, {"pad_to": 4, "mask_column": "m"}])
def test_isolated_models_pass(family, dtype, layout):
    assert check_isolation(tiny(family).to(dtype), PackedCollator(**layout)) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "distilbert", "bamba", "bloom"])
def test_a_leak_names_the_model_and_two_ways_out_that_work(family, dtype):
    model = tiny(family).to(dtype)
    with pytest.raises(ValueError, match=f"{type(model).__name__} lets .*for_model.*unpack=True"):
        check_isolation(model)
    check_isolation(model, PackedCollator.for_model(model))
    check_isolation(model, PackedCollator(unpack=True))


def test_positions_that_are_counted_in_another_way_are_found():
    with pytest.raises(ValueError, match="another output in a pack than alone"):
        check_isolation(tiny("roberta"), PackedCollator(causal=False))


def test_a_classifier_needs_a_row_for_each_sequence():
    model = AutoModelForSequenceClassification.from_config(tiny("llama").config)
    with pytest.raises(ValueError, match="one output for a row"):
        check_isolation(model)
    check_isolation(model, PackedCollator(unpack=True))


def test_a_model_of_ones_own_gets_what_it_takes():
    check_isolation(model := TinyLM(50, 32))
    with pytest.raises(ValueError, match="TinyLM lets"):
        check_isolation(model, lambda packs: {"input_ids": PackedCollator()(packs)["input_ids"]})


@pytest.mark.parametrize("family", ["gpt2", "qwen2_vl"])
def test_the_model_and_the_random_state_stay(family):
    model = tiny(family).train()
    model.lm_head.eval()
    model.register_forward_hook(lambda *_: torch.rand(1).sum() and None)
    modes, weights = [m.training for m in model.modules()], copy.deepcopy(model.state_dict())
    random = torch.get_rng_state()
    check_isolation(model, PackedCollator(mrope=model.config if "vl" in family else None))
    assert torch.equal(random, torch.get_rng_state())
    assert modes == [m.training for m in model.modules()]
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("layout", [{}, {"flatten": True}, {"unpack": True}])
@pytest.mark.parametrize("family", ["bert", "distilbert"])
def test_an_encoder_has_the_loss_of_its_sequences_alone(family, layout, attention):
    model = tiny(family, attn_implementation=attention)
    rows = [torch.randint(3, 60, (n,)).tolist() for n in (9, 2, 7, 5)]
    table = pa.table({"input_ids": rows, "labels": [ids[::-1] for ids in rows]})
    batch = PackedCollator(causal=False, **layout)(Packer(16, align=4)(table))
    alone = [model(torch.tensor([ids]), labels=torch.tensor([ids[::-1]])).loss for ids in rows]
    expected = sum(loss * len(ids) for loss, ids in zip(alone, rows, strict=True)) / 23
    torch.testing.assert_close(model(**batch).loss, expected)


@pytest.mark.parametrize("layout", [{}, {"flatten": True}, {"unpack": True}])
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_a_qwen_vision_model_has_the_loss_of_its_sequences_alone(family, layout):
    model, rows, alone = tiny(family), [], []
    for number, grids in enumerate([[[1, 4, 6]], [], [[1, 2, 4], [1, 4, 4]]]):
        images = [[62, *[IMAGE] * (h * w // 4), 63] for _, h, w in grids]
        ids = [5, *(token for image in images for token in image), 7 + number, 8, 9]
        pixels = torch.randn(sum(h * w for _, h, w in grids), 24)
        rows.append({"input_ids": ids, "pixel_values": pixels.tolist(), "image_grid_thw": grids})
        ids = torch.tensor([ids])
        seen = {"pixel_values": pixels, "image_grid_thw": torch.tensor(grids)} if grids else {}
        seen["mm_token_type_ids"] = (ids == IMAGE).int()
        alone.append(-model(ids, labels=ids, num_items_in_batch=1, **seen).loss)
    columns = ["pixel_values", "image_grid_thw"]
    packs = Packer(20, per_sequence=columns)(
        pa.Table.from_pylist(rows).append_column("id", [[0, 1, 2]])
    )
    how = {"mrope": model.config, "seq_starts": True, **layout}
    collator = PackedCollator(sequence_columns=["id", *columns], **how)
    batch = pickle.loads(pickle.dumps(collator))(packs)
    order = batch.pop("id")
    found = sequence_logprobs(model(**batch).logits, batch)
    torch.testing.assert_close(found, torch.stack(alone)[order])
    with pytest.raises(ValueError, match="'image_grid_thw'; add that column"):
        PackedCollator(mrope=model.config)(packs.drop_columns(columns))
    with pytest.raises(ValueError, match=r"mrope=model\.config"):
        PackedCollator(sequence_columns=columns)(packs)


def test_seq_idx_numbers_the_sequences_of_each_row():
    packs = pa.table({"input_ids": [[1, 2, 3, 4], [5, 6]], "seq_lengths": [[3, 1], [2]]})
    found = PackedCollator(seq_idx=True)(packs)["seq_idx"]
    assert (found.tolist(), found.dtype) == ([[0, 0, 0, 1], [0, 0, 1, 1]], torch.int32)
