"""What is known of a row upstream is honoured by the collator and the loss, or refused."""

import pickle

import pyarrow as pa
import pytest
import torch
import transformers
from byte_tokenizer import byte_tokenizer
from fine_tuning import tiny_llama

from ray_equal_split import Packer
from ray_equal_split.text import ExampleTokenizer
from ray_equal_split.torch import (
    PackedCollator,
    optimizer_steps,
    sdpa_mask,
    segment_ids,
    sequence_logprobs,
)
from tests.torch.models import SIZES, tiny

PAIR = {"prompt": ["Hi"], "chosen": [" there"], "rejected": [" no"]}


def packs_of(length=64, **columns):
    return Packer(length, shuffle=False)(pa.table(columns))


def tokens(*lengths):
    return [[3 + (n + i * i) % 50 for i in range(n)] for n in lengths]


def alone(model, sequences):
    """The summed loss."""
    inputs = (torch.tensor([ids]) for ids in sequences)
    return sum(model(ids, labels=ids, num_items_in_batch=1).loss for ids in inputs)


@pytest.mark.parametrize("share_prefix", [False, True])
@pytest.mark.parametrize("way", ["plain", "steps", "moved", "from a worker"])
def test_pairs_take_no_language_model_loss(way, share_prefix):
    model = transformers.LlamaForCausalLM(tiny_llama())
    rows = ExampleTokenizer(byte_tokenizer())(pa.table(PAIR))
    batch = PackedCollator.for_model(model)(Packer(64, share_prefix=share_prefix)(rows))
    if way == "steps":
        ((batch,),) = optimizer_steps([batch])
    elif way == "moved":
        batch["labels"] = batch["labels"].to("cpu", copy=True)
    elif way == "from a worker":
        batch = pickle.loads(pickle.dumps(batch))
    sequence_logprobs(model(**batch).logits, batch).diff().sum().backward()
    with pytest.raises(ValueError, match='train_on="chosen"'):
        model(**batch).loss.backward()


def test_the_chosen_side_does():
    model = transformers.LlamaForCausalLM(tiny_llama())
    rows = ExampleTokenizer(byte_tokenizer(), train_on="chosen")(pa.table(PAIR))
    model(**PackedCollator.for_model(model)(Packer(64)(rows))).loss.backward()
    assert model.lm_head.weight.grad.any()


@pytest.mark.parametrize("unpack", [False, True])
@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "response_mask"])
def test_a_known_mask_is_applied(name, unpack):
    packs = packs_of(input_ids=[[5, 6, 7, 8]], **{name: [[0, 0, 0, 1]]})
    assert PackedCollator(unpack=unpack)(packs)["labels"].tolist() == [[-100, -100, -100, 8]]
    assert PackedCollator(mask_column=[])(packs)["labels"].tolist() == [[-100, 6, 7, 8]]


def test_another_mask_is_refused_and_the_advice_works():
    packs = packs_of(input_ids=[[5, 6, 7]], action_mask=[[0, 0, 1]])
    with pytest.raises(ValueError, match=r"mask_column=\['action_mask'\]"):
        PackedCollator()(packs)
    assert PackedCollator(mask_column=["action_mask"])(packs)["labels"].tolist() == [
        [-100, -100, 7]
    ]


@pytest.mark.parametrize("labels", [[6, 7, -100], [6, 7, 2], [-100, 7, -100]])
def test_labels_that_are_shifted_already_are_refused(labels):
    with pytest.raises(ValueError, match="shifted already"):
        PackedCollator()(packs_of(input_ids=[[5, 6, 7]], labels=[labels]))


def test_a_run_of_equal_tokens_is_not_taken_for_a_shift():
    batch = PackedCollator()(packs_of(input_ids=[[5, 5, 5]], labels=[[5, 5, -100]]))
    assert batch["labels"].tolist() == [[-100, 5, -100]]


@pytest.mark.parametrize("unpack", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_padding_on_either_side_changes_no_loss(family, unpack):
    model, (left, right) = tiny(family), tokens(5, 4)
    packs = packs_of(
        input_ids=[[0, 0, 0, *left], [*right, 0, 0]],
        attention_mask=[[0] * 3 + [1] * 5, [1] * 4 + [0] * 2],
    )
    batch = PackedCollator.for_model(model, unpack=unpack)(packs)
    found = model(**batch, num_items_in_batch=1).loss
    torch.testing.assert_close(found, alone(model, [left, right]))


def test_tokenize_removes_the_padding_of_stored_tokens():
    rows = pa.table({"input_ids": [[0, 0, 5, 6]], "attention_mask": [[0, 0, 1, 1]]})
    assert ExampleTokenizer(byte_tokenizer())(rows)["input_ids"].to_pylist() == [[5, 6]]


def test_padding_does_not_switch_longrope():
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 32}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    lengths = {"max_position_embeddings": 128, "original_max_position_embeddings": 32}
    config = transformers.Phi3Config(**SIZES, **lengths, rope_parameters=rope)
    model, sequences = transformers.Phi3ForCausalLM(config).eval(), tokens(30, 29, 8)
    batch = PackedCollator.for_model(model)(packs_of(input_ids=sequences))
    assert batch["position_ids"].max() < 32
    torch.testing.assert_close(model(**batch, num_items_in_batch=1).loss, alone(model, sequences))


def test_padding_does_not_run_past_the_positions():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, n_positions=16)).eval()
    batch = PackedCollator.for_model(model, pad_to=64)(packs_of(input_ids=tokens(9)))
    torch.testing.assert_close(model(**batch, num_items_in_batch=1).loss, alone(model, tokens(9)))


def test_llama_4_attends_as_alone():
    own = {"floor_scale": 4, "attn_scale": 2.0, "no_rope_layers": [0, 0], "head_dim": 16}
    own |= {"intermediate_size_mlp": 32, "num_local_experts": 2}
    model = transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**SIZES, **own)).eval()
    batch = PackedCollator.for_model(model)(packs_of(input_ids=tokens(12, 9)))
    found = model(**batch, num_items_in_batch=1).loss
    torch.testing.assert_close(found, alone(model, tokens(12, 9)))


def test_images_reach_a_llava():
    vision = transformers.CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_attention_heads=2, image_size=4, patch_size=4
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**SIZES), image_token_index=60
    )
    model, image = transformers.LlavaForConditionalGeneration(config).eval(), torch.rand(1, 3, 4, 4)
    rows = pa.table({"input_ids": [[60, 5, 6]], "pixel_values": [image.tolist()]})
    packs = Packer(8, per_sequence=["pixel_values"])(rows)
    batch = PackedCollator.for_model(model)(packs)
    torch.testing.assert_close(batch["pixel_values"].float(), image)
    with pytest.raises(ValueError, match="which the model will not get"):
        PackedCollator()(packs)


def test_no_column_is_taken_for_a_repeat_by_its_name():
    packs = packs_of(input_ids=[[5, 6]]).append_column("needs_padding", [[True]])
    assert PackedCollator()(packs)["labels"].tolist() == [[-100, 6]]


def test_an_encoder_needs_labels():
    with pytest.raises(ValueError, match="have no 'labels'"):
        PackedCollator.for_model(tiny("bert"))(packs_of(input_ids=[[5, 6]]))


def test_a_run_that_scores_nothing_is_refused():
    batch = {"labels": torch.full((1, 3), -100)}
    with pytest.raises(ValueError, match="none of these 2 steps had a token"):
        list(optimizer_steps([batch, batch]))


@pytest.mark.parametrize("pad_to", [None, 8])
def test_a_sequence_of_one_token_has_its_entry(pad_to):
    batch = PackedCollator(pad_to=pad_to)(packs_of(input_ids=[[5, 6, 7], [8]]))
    logits = torch.zeros(*batch["input_ids"].shape, 9)
    assert len(sequence_logprobs(logits, batch)) == 2


def test_rollouts_that_share_a_prefix_are_a_segment_each():
    def group(prompt):
        ids = [token for answer in range(4) for token in (*prompt, 20 + answer, 30)]
        labels = [label for answer in range(4) for label in (-100, -100, -100, 20 + answer, 30)]
        return {"input_ids": ids, "labels": labels, "part_lengths": [5] * 4}

    rows = pa.Table.from_pylist([group([3, 4, 5]), group([6, 7, 8])])
    batch = PackedCollator.for_model(tiny("llama"))(Packer(64, share_prefix=True)(rows))
    assert len(segment_ids(batch["position_ids"]).unique()) == 8
    with pytest.raises(ValueError, match="use the batch's own attention_mask"):
        sdpa_mask(batch["position_ids"])


class Bert(transformers.BertForMaskedLM):
    """Not Transformers' own class, so it has to be probed."""


def with_router(model):
    model.config.output_router_logits = True
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiny("bert"), "ignores num_items_in_batch"),
        (lambda: Bert(tiny("bert").config), "ignores num_items_in_batch"),
        (lambda: with_router(tiny("mixtral")), "a term of its own"),
    ],
)
def test_a_loss_that_accumulation_would_change_is_refused(make, message):
    packs = packs_of(input_ids=tokens(4), labels=tokens(4))
    batches = [PackedCollator.for_model(make())(packs)] * 4
    with pytest.raises(ValueError, match=message):
        next(optimizer_steps(batches, 4))
    assert len(list(optimizer_steps(batches))) == 4
    assert len(list(optimizer_steps(batches, 4, own_loss=True))) == 1
