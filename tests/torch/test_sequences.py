"""What the collator gives for each sequence, and `sequence_logprobs`. No cluster."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from ray.data.extensions import ArrowVariableShapedTensorArray
from transformers import LlamaConfig, LlamaForCausalLM

from ray_equal_split import Packer
from ray_equal_split.torch import PackedCollator, sequence_logprobs

X = -100
ROWS = {"input_ids": [[1, 2, 3], [4, 5], [6, 7, 8, 9]], "id": [0, 1, 2]}


def packs_of(per_sequence=(), **columns):
    return Packer(5, shuffle=False, per_sequence=per_sequence)(pa.table(ROWS | columns))


def test_unpack_gives_each_sequence_a_row():
    batch = PackedCollator(9, unpack=True)(packs_of())
    assert {name: value.tolist() for name, value in batch.items()} == {
        "input_ids": [[6, 7, 8, 9], [1, 2, 3, 9], [4, 5, 9, 9]],
        "attention_mask": [[1, 1, 1, 1], [1, 1, 1, 0], [1, 1, 0, 0]],
        "labels": [[X, 7, 8, 9], [X, 2, 3, X], [X, 5, X, X]],
    }


@pytest.mark.parametrize("form", ["lists", "tensors"])
def test_sequence_columns_follow_the_sequences(form):
    images = [np.full((count, 3, 2), row, np.float32) for row, count in enumerate([2, 0, 1])]
    pixels = (
        ArrowVariableShapedTensorArray.from_numpy(images)
        if form == "tensors"
        else [x.tolist() for x in images]
    )
    packs = packs_of(["pixel_values"], pixel_values=pixels, labels=[7, 8, 9], name=list("abc"))
    batch = PackedCollator(unpack=True, sequence_columns=["labels", "name", "pixel_values"])(packs)
    assert (batch["labels"].tolist(), batch["name"]) == ([9, 7, 8], ["c", "a", "b"])
    assert batch["pixel_values"].shape == (3, 3, 2)
    assert batch["pixel_values"][:, 0, 0].tolist() == [2, 0, 0]


@pytest.mark.parametrize(
    ("packs", "options", "message"),
    [
        (packs_of(), {"sequence_columns": ["input_ids"]}, "an entry for each sequence"),
        (packs_of(), {"sequence_columns": "id"}, "a list of names"),
        (packs_of(id=[0, None, 2]), {"sequence_columns": ["id"]}, "has a null"),
        (packs_of(["v"], v=[[[1]], [[1, 2]], []]), {"sequence_columns": ["v"]}, "cannot be concat"),
        (packs_of(), {"unpack": True, "flatten": True}, "pick one"),
        (packs_of(), {"unpack": True, "pad_to": 3}, "a sequence takes 4 positions"),
    ],
)
def test_bad_input(packs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PackedCollator(**options)(packs)


@pytest.mark.filterwarnings("ignore:the batch does not say where its padding begins")
@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize("align", [1, 4])
@pytest.mark.parametrize("layout", [{}, {"pad_to": 40}, {"flatten": True}, {"unpack": True}])
def test_logprobs_equal_those_of_each_sequence_alone(layout, align, pairs):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes))
    tokens = [torch.randperm(50)[:n].tolist() for n in (9, 7, 4, 11, 3, 5, 6, 1 if pairs else 2)]
    labels = [[X, X, *ids[2:]][: len(ids)] for ids in tokens]  # The last has nothing to score.
    table = pa.table({"input_ids": tokens, "labels": labels, "id": range(8)})
    if pairs:
        joined = {
            n: [v[i] + v[i + 1] for i in range(0, 8, 2)]
            for n, v in (("input_ids", tokens), ("labels", labels))
        }
        parts = [[len(tokens[i]), len(tokens[i + 1])] for i in range(0, 8, 2)]
        table = pa.table(joined | {"part_lengths": parts, "id": range(4)})
    batch = PackedCollator(sequence_columns=["id"], **layout)(Packer(28, align=align)(table))
    order = batch.pop("id")
    found = sequence_logprobs(model(**batch).logits, batch)
    alone = [
        -model(torch.tensor([ids]), labels=torch.tensor([wanted]), num_items_in_batch=1).loss
        for ids, wanted in zip(tokens, labels, strict=True)
    ]
    expected = torch.stack(alone).view(len(order), -1)[order].flatten()
    torch.testing.assert_close(found, expected)
    assert found.requires_grad


def test_a_last_sequence_that_looks_like_padding_is_kept():
    packs, logits = Packer(4)(pa.table({"input_ids": [[1, 2, 3], [1]]})), torch.zeros(1, 4, 4)
    found = sequence_logprobs(logits, PackedCollator()(packs))
    assert found.exp().tolist() == pytest.approx([1 / 16, 1])
