import pyarrow as pa
import pytest
import ray
import torch

from ray_equal_split import Packer, pack, streaming_split
from ray_equal_split._common.repeats import with_repeats
from ray_equal_split.torch import PackedCollator, data_loader, scored_tokens
from ray_equal_split.torch.labels import PAIRS, marks_of

X = -100
PACKS = pa.table({"input_ids": [[1, 2, 0, 4, 5], [6, 0]], "seq_lengths": [[3, 2], [2]]})


def collate(packs=PACKS, **options):
    return {name: value.tolist() for name, value in PackedCollator(**options)(packs).items()}


def with_columns(**columns):
    return pa.table(PACKS.to_pydict() | columns)


def test_padded_layout():
    """Token 0 ends two of the sequences. It is also the pad id, and is scored all the same."""
    assert collate() == {
        "input_ids": [[1, 2, 0, 4, 5], [6, 0, 0, 0, 0]],
        "position_ids": [[0, 1, 2, 0, 1], [0, 1, 0, 1, 2]],
        "labels": [[X, 2, 0, X, 5], [X, 0, X, X, X]],
        "use_cache": False,
        "cu_seq_lens_q": [0, 3, 5, 7, 10],
        "cu_seq_lens_k": [0, 3, 5, 7, 10],
        "max_length_q": 3,
        "max_length_k": 3,
    }
    assert scored_tokens(PackedCollator()(PACKS)) == 4


def test_flat_layout():
    batch = collate(flatten=True)
    assert batch["input_ids"] == [[1, 2, 0, 4, 5, 6, 0]]
    assert batch["position_ids"] == [[0, 1, 2, 0, 1, 0, 1]]
    assert batch["labels"] == [[X, 2, 0, X, 5, X, 0]]
    assert batch["cu_seq_lens_q"] == [0, 3, 5, 7]


def test_pad_to_is_the_width_of_a_row_in_both_layouts():
    assert collate(pad_token_id=9, pad_to=6)["input_ids"][1] == [6, 0, 9, 9, 9, 9]
    flat = collate(flatten=True, pad_to=12)
    assert (flat["cu_seq_lens_q"], flat["max_length_q"]) == ([0, 3, 5, 7, 12], 5)


def test_types_are_those_that_kernels_take():
    tokens = pa.array([[200]], pa.list_(pa.uint8()))
    batch = PackedCollator()(Packer(4)(pa.table({"input_ids": tokens})))
    assert {batch[name].dtype for name in ("input_ids", "position_ids", "labels")} == {torch.int64}
    assert batch["cu_seq_lens_q"].dtype == torch.int32


def test_aligned_packs_get_their_filler():
    packs = Packer(12, align=4)(pa.table({"input_ids": [[1, 2, 3, 4, 5], [6, 7]]}))
    batch = collate(packs, pad_token_id=9)
    assert batch["input_ids"] == [[1, 2, 3, 4, 5, 9, 9, 9, 6, 7, 9, 9]]
    assert batch["labels"] == [[X, 2, 3, 4, 5, X, X, X, X, 7, X, X]]
    assert batch["position_ids"] == [[*range(8), *range(4)]]
    assert batch["cu_seq_lens_q"] == [0, 8, 12]


def test_prompt_masks_are_respected():
    expected = [[X, X, 0, X, 5], [X, X, X, X, X]]
    assert collate(with_columns(labels=[[X, X, 0, 4, 5], [X, X]]))["labels"] == expected
    masked = with_columns(answer=[[False, False, True, True, True], [False, False]])
    assert collate(masked, mask_column="answer")["labels"] == expected


def test_every_mask_must_allow_a_token_and_padding_is_never_scored():
    packs = with_columns(a=[[1, 1, 0, 1, 1], [1, 1]], b=[[1, 0, 1, 1, 1], [1, 1]])
    assert collate(packs, mask_column=["a", "b"])["labels"][0] == [X, X, X, X, 5]
    padded = with_columns(attention_mask=[[1, 1, 0, 1, 1], [1, 0]])
    assert collate(padded)["labels"] == [[X, 2, X, X, 5], [X] * 5]


@pytest.mark.filterwarnings("error")
def test_positions_that_restart_divide_a_row():
    rows = {"input_ids": [[1, 2, 3, 4, 5], [6, 7]], "position_ids": [[0, 1, 0, 1, 2], [8, 9]]}
    packs = Packer(12, align=4)(pa.table(rows))
    batch = collate(packs)
    assert batch["position_ids"] == [[0, 1, 0, 1, 2, 3, 4, 5, 0, 1, 2, 3]]
    assert batch["labels"] == [[X, 2, X, 4, 5, X, X, X, X, 7, X, X]]
    assert batch["cu_seq_lens_q"] == [0, 2, 8, 12]
    assert collate(packs, unpack=True)["input_ids"] == [
        [1, 2, 0, 0, 0, 0],
        [3, 4, 5, 0, 0, 0],
        [6, 7, 0, 0, 0, 0],
    ]


@pytest.mark.parametrize(
    ("name", "values", "option"),
    [
        ("position_ids", [[0, 2, 4, 0, 1], [0, 1]], "extra_columns"),
        ("token_type_ids", [[0, 1, 1, 0, 1], [0, 1]], "extra_columns"),
        ("pixel_values", [[[0.5], [0.5]], [[0.5]]], "sequence_columns"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_input_that_the_model_would_not_get_is_named(name, values, option):
    packs = with_columns(**{name: values})
    with pytest.raises(ValueError, match=f"{name}.*{option}"):
        collate(packs)
    assert name in collate(packs, **{option: [name]})


@pytest.mark.filterwarnings("error")
def test_batch_after_batch_with_nothing_to_score_is_refused():
    collator, empty = PackedCollator(), with_columns(labels=[[X] * 5, [X] * 2])
    for packs in [*[empty] * 4, PACKS, *[with_repeats(PACKS, 2)] * 9, *[empty] * 4]:
        collator(packs)
    with pytest.raises(ValueError, match="5 batches in a row have no token in the loss"):
        collator(empty)


def test_repeats_are_never_scored():
    own = collate(with_columns(repeat=[True, False]), padding_column="repeat")
    assert own["labels"] == [[X] * 5, [X, 0, X, X, X]]
    assert collate(with_repeats(PACKS, 1))["labels"] == [collate()["labels"][0], [X] * 5]
    with pytest.raises(ValueError, match="cut or joined since the split marked them"):
        collate(with_repeats(PACKS, 1)[:1])


def test_extra_columns():
    packs = with_columns(w=[[0.5] * 5, [2.0] * 2], span=[[[1, 2]] * 5, [[3, 4]] * 2])
    batch = collate(packs, extra_columns=["w", "span"])
    assert batch["w"][1] == [2, 2, 0, 0, 0]
    assert batch["span"][1] == [[3, 4], [3, 4], [0, 0], [0, 0], [0, 0]]


def test_sliced_and_chunked_tables():
    assert collate(pa.concat_tables([PACKS, PACKS]).slice(1, 2)) == collate(PACKS.take([1, 0]))


@pytest.mark.parametrize(
    ("packs", "options", "message"),
    [
        (PACKS.drop_columns("seq_lengths"), {}, "no column 'seq_lengths'"),
        (PACKS, {"column": "tokens"}, "no column 'tokens'"),
        (PACKS, {"mask_column": "answer"}, "no column 'answer'"),
        (PACKS, {"padding_column": "repeat"}, "no column 'repeat'"),
        (PACKS, {"pad_to": 4}, "a pack takes 5 positions, more than pad_to=4"),
        (PACKS, {"pad_token_id": None}, "pad_token_id must be an integer"),
        (PACKS.to_pydict(), {}, "takes a pyarrow.Table"),
        (with_columns(labels=[[1, 0], [1]]), {}, "'labels' does not have a value for each token"),
    ],
)
def test_bad_input(packs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        collate(packs, **options)


@pytest.mark.parametrize("flatten", [False, True])
def test_every_tensor_reaches_the_device(cluster, flatten, monkeypatch):
    """As in a Ray Train worker. The oldest Ray takes no `device` beside a `collate_fn`."""
    monkeypatch.setattr("ray.train.utils._in_ray_train_worker", lambda: True)
    monkeypatch.setattr("ray.train.torch.get_device", lambda: torch.device("meta"))
    collator = PackedCollator(flatten=flatten)
    ds = ray.data.from_arrow(PACKS)
    (batch,) = ds.iter_torch_batches(batch_size=2, collate_fn=collator)
    assert {tensor.device.type for tensor in batch.values()} == {"meta"}


@pytest.mark.parametrize("reader", ["iter_torch_batches", "workers"])
def test_what_is_known_of_the_loss_reaches_the_device(cluster, reader, monkeypatch):
    monkeypatch.setattr("ray.train.utils._in_ray_train_worker", lambda: True)
    monkeypatch.setattr("ray.train.torch.get_device", lambda: torch.device("meta"))
    (split,) = streaming_split(ray.data.from_arrow(PACKS), 1)
    how = {"batch_size": 2, "collate_fn": PackedCollator(loss_marks=frozenset([PAIRS]))}
    if reader == "workers":
        (batch,) = data_loader(split, device="meta", num_workers=1, **how)
    else:
        (batch,) = split.iter_torch_batches(**how)
    assert batch["labels"].is_meta and marks_of(batch) == {PAIRS}


@pytest.mark.parametrize("column", [None, "repeat"])
@pytest.mark.parametrize("buffer", [None, 2])
def test_padded_splits_score_each_token_once(cluster, column, buffer):
    packs = pack(ray.data.from_items([{"input_ids": [1, 2, 3]}] * 10), 6)
    splits = streaming_split(packs, 3, remainder="pad", padding_column=column)
    batches = [
        batch
        for split in splits
        for batch in split.iter_torch_batches(
            batch_size=1, collate_fn=PackedCollator(), local_shuffle_buffer_size=buffer
        )
    ]
    assert (len(batches), sum(map(scored_tokens, batches))) == (6, 20)


def test_a_boolean_column_of_the_users_own_is_not_taken_for_padding(cluster):
    ds = ray.data.from_arrow(with_columns(is_good=[True, True]))
    (split,) = streaming_split(ds, 1, multiple_of=3, remainder="pad", padding_column="extra")
    (batch,) = split.iter_torch_batches(batch_size=3, collate_fn=PackedCollator())
    assert (batch["labels"] != -100).any(1).tolist() == [True, True, False]


def test_the_width_is_rounded_up_to_a_multiple():
    usual = PackedCollator()(PACKS)
    for options in ({}, {"flatten": True}, {"unpack": True}):
        batch = PackedCollator(pad_to_multiple_of=64, **options)(PACKS)
        assert batch["input_ids"].shape[1] == 64
        assert (batch["labels"] != -100).sum() == (usual["labels"] != -100).sum()


def test_a_per_sequence_column_in_extra_columns_is_told_where_it_belongs():
    packs = PACKS.append_column("reward", PACKS["seq_lengths"])
    with pytest.raises(ValueError, match="name it in sequence_columns"):
        PackedCollator(extra_columns=["reward"])(packs)
