"""A model gives packs with shared prefixes the results of their sequences alone."""

import pickle

import pyarrow as pa
import pytest
import ray
import torch
from byte_tokenizer import byte_tokenizer
from torch.nn.attention.flex_attention import create_mask

from ray_equal_split import Packer, streaming_split
from ray_equal_split.text import ExampleTokenizer
from ray_equal_split.torch import PackedCollator, data_loader, scored_tokens
from ray_equal_split.torch.collating.attention import MaskForm
from tests.torch.models import WINDOW, tiny
from tests.torch.sharing import X, check_like_alone, groups, in_order, table_of

GROUPS = groups()
PACKS = Packer(90, share_prefix=True, align=2)(table_of(GROUPS))
PARTS = in_order(GROUPS, PACKS)


@pytest.mark.parametrize("layout", [{}, {"flatten": True}])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "gemma3_text"])
def test_loss_gradients_and_logprobs(family, attention, layout):
    model = tiny(family, WINDOW, attn_implementation=attention)
    batch = PackedCollator.for_model(model, **layout)(PACKS)
    check_like_alone(model, batch, PARTS)
    counts = [sum(label != X for label in labels) for _, labels in PARTS]
    assert scored_tokens(batch, per_sequence=True).tolist() == counts


def test_flex_attention(monkeypatch):
    """On a CPU it has no backward pass, and compiling it would take a minute."""
    model = tiny("gemma3_text", WINDOW, attn_implementation="flex_attention")
    batch = pickle.loads(pickle.dumps(PackedCollator.for_model(model)(PACKS)))
    batch["attention_mask"] = batch["attention_mask"].to("cpu")
    monkeypatch.setattr(
        "transformers.integrations.flex_attention.is_torchdynamo_compiling", lambda: True
    )
    with torch.no_grad():
        check_like_alone(model, batch, PARTS, reference=tiny("gemma3_text", WINDOW))


@pytest.mark.parametrize("reach", [None, 5, 150, 400])
@pytest.mark.parametrize("causal", [True, False])
def test_a_block_mask_is_the_dense_one(reach, causal):
    given = groups(7, longest=600)
    packs = Packer(1500, share_prefix=causal, overlong="drop")(table_of(given))
    blocks, dense = (
        PackedCollator(causal=causal, mask_form=MaskForm(dtype, {"": reach}))(packs)[
            "attention_mask"
        ]
        for dtype in (None, torch.float32)
    )
    rows, _, width, _ = dense.shape
    asked = create_mask(blocks.mask_mod, rows, 1, width, width, "cpu")

    def expanded(counts, indices):
        chosen = torch.arange(indices.shape[-1]) < counts[..., None]
        chosen = torch.zeros_like(chosen).scatter(-1, indices.long(), chosen)
        return chosen.repeat_interleave(128, -1).repeat_interleave(128, -2)[..., :width, :width]

    some = expanded(blocks.kv_num_blocks, blocks.kv_indices)
    every = expanded(blocks.full_kv_num_blocks, blocks.full_kv_indices)
    assert torch.equal(every | (some & asked), dense == 0)
    assert not (some | every).all() and (every.any() or reach in (5, 150))


@pytest.mark.parametrize(
    "make",
    [
        lambda: PackedCollator(),
        lambda: PackedCollator.for_model(tiny("llama"), unpack=True),
        lambda: PackedCollator.for_model(tiny("mamba")),
        lambda: PackedCollator.for_model(tiny("bert")),
        lambda: PackedCollator.for_model(flash_config()),
    ],
)
def test_a_collator_that_cannot_share_refuses(make):
    with pytest.raises(ValueError, match=r"share_prefix=True, which this collator cannot honour"):
        make()(PACKS)


def flash_config():
    config = tiny("llama").config
    config._attn_implementation = "flash_attention_2"
    return config


def test_the_mask_that_sharing_went_by_must_be_applied():
    rows = {
        "input_ids": [[1, 2, 3, 4] * 2],
        "part_lengths": [[4, 4]],
        "loss_mask": [[0, 0, 0, 1] * 2],
    }
    packs, model = Packer(8, share_prefix=True)(pa.table(rows)), tiny("llama")
    assert scored_tokens(PackedCollator.for_model(model, mask_column="loss_mask")(packs)) == 2
    with pytest.raises(ValueError, match="share prefixes that a mask kept out"):
        PackedCollator.for_model(model, mask_column=[])(packs)


FORGETFUL = (
    "{% for m in messages %}<{{ m.role }}>"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def test_each_turn_is_learned_with_its_reasoning_and_its_context_is_stored_once():
    def chat(thinks):
        turns = [
            [{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": f"A{n}"}]
            for n in range(3)
        ]
        for n, (_, answer) in enumerate(turns):
            answer |= {"reasoning_content": f"R{n}"} if thinks else {}
        return {"messages": [message for turn in turns for message in turn]}

    tokenizer, table = byte_tokenizer(), pa.Table.from_pylist([chat(True), chat(False)])
    tokens = ExampleTokenizer(tokenizer, chat_template=FORGETFUL, train_on="each")(table)
    (thinking, plain), context = tokens.to_pylist(), ""
    expected = ""
    for n in range(3):
        expected += f"{context}<user>Q{n}<end><assistant><think>R{n}</think>A{n}<end>"
        context += f"<user>Q{n}<end><assistant>A{n}<end>"
    assert (
        tokenizer.decode(thinking["input_ids"]) == expected and len(thinking["part_lengths"]) == 3
    )
    scored = tokenizer.decode([label for label in thinking["labels"] if label != X])
    assert scored == "".join(f"<think>R{n}</think>A{n}<end>" for n in range(3))
    usual = ExampleTokenizer(tokenizer, chat_template=FORGETFUL)(table[1:]).to_pylist()[0]
    assert plain == usual | {"part_lengths": [len(context)]}
    assert Packer(999, share_prefix=True)(tokens[:1])["seq_shared"].to_pylist() == [[0, 24, 55]]


@pytest.mark.parametrize("reader", ["data_loader", "iter_torch_batches"])
def test_a_split_moves_the_masks_of_each_layer(cluster, reader):
    (split,) = streaming_split(ray.data.from_arrow(PACKS), 1)
    collator = PackedCollator.for_model(tiny("gemma3_text", WINDOW))
    how = {"collate_fn": collator, "batch_size": 8, "device": "meta"}
    (batch,) = (
        data_loader(split, **how) if reader == "data_loader" else split.iter_torch_batches(**how)
    )
    moved = [batch["input_ids"], *batch["attention_mask"].values()]
    assert [tensor.device.type for tensor in moved] == ["meta"] * 3 and batch["use_cache"] is False
