"""Equal rows and equal steps, under each option."""

import itertools

import pandas as pd
import pyarrow as pa
import pytest
import ray

from ray_equal_split import SplitError, streaming_split
from tests.helpers import SKEWED, batches, blocks_of, distinct, flat, ids, numbered, streamed

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.mark.parametrize(
    "make", [blocks_of, streamed, lambda sizes: blocks_of(sizes, pd.DataFrame)]
)
def test_skewed_blocks_give_equal_rows(make):
    splits = streaming_split(make(SKEWED), 4)
    rows = [ids(split) for split in splits]
    assert list(map(len, rows)) == [250] * 4
    assert distinct(rows) == 1000
    summary = splits[3].summary()
    assert (summary.epoch, summary.rows_per_split) == (0, 250)
    assert (summary.total_dropped, summary.total_padded) == (3, 0)
    assert summary.waited_s > 0


@pytest.mark.parametrize("remainder", ["drop", "pad"])
def test_an_empty_dataset_ends_at_once(remainder):
    splits = streaming_split(ray.data.range(9).filter(lambda _: False), 3, remainder=remainder)
    assert [ids(split) for split in splits] == [[], [], []]
    assert splits[0].peek() == []
    assert splits[0].materialize().count() == 0


def test_fewer_rows_than_splits_end_at_once_and_warn():
    splits = streaming_split(ray.data.range(3), 4)
    with pytest.warns(UserWarning, match='all 3 rows were dropped.*remainder="pad"'):
        assert [ids(split) for split in splits] == [[]] * 4


@pytest.mark.parametrize(
    ("sizes", "kind", "multiple_of", "each"),
    [([10], pa.table, 1, 3), ([1], pd.DataFrame, 1, 1), ([4, 4, 1], pa.table, 8, 8)],
)
def test_padding_loses_no_row_and_marks_the_repeats(sizes, kind, multiple_of, each):
    splits = streaming_split(
        blocks_of(sizes, kind), 4, remainder="pad", padding_column="pad", multiple_of=multiple_of
    )
    assert splits[0].schema().names == ["id", "pad"]
    assert splits[0].schema().types[1] == pa.bool_()
    rows = [list(split.iter_rows()) for split in splits]
    assert list(map(len, rows)) == [each] * 4
    assert sorted(row["id"] for row in flat(rows) if not row["pad"]) == list(range(sum(sizes)))
    assert splits[0].summary().total_padded == 4 * each - sum(sizes)


def test_a_padding_column_never_replaces_a_column():
    (split,) = streaming_split(blocks_of([4]), 1, remainder="pad", padding_column="id")
    with pytest.raises(SplitError, match="padding_column='id' is already a column"):
        ids(split)


def test_multiple_of_gives_whole_steps():
    splits = streaming_split(blocks_of(SKEWED), 4, multiple_of=16)
    assert splits[0].summary() is None
    assert [split.num_rows() for split in splits] == [240] * 4
    assert [len(ids(split)) for split in splits] == [240] * 4
    assert splits[0].summary().total_dropped == 43


def test_steps_are_equal_and_replicas_agree_at_any_prefetch_and_shuffle():
    splits = streaming_split(streamed(SKEWED), 4, replicas=2)
    seen = []
    for how in (
        {"prefetch_batches": 0},
        {"prefetch_batches": 8},
        {"local_shuffle_buffer_size": 100},
        {"local_shuffle_buffer_size": 100, "local_shuffle_seed": 1, "prefetch_batches": 3},
        {"local_shuffle_buffer_size": 10, "drop_last": True},
    ):
        a, a2, b, b2 = (batches(split, 48, **how) for split in splits)
        assert (a, b) == (a2, b2)
        sizes = [48] * 10 + ([] if how.get("drop_last") else [21])
        assert list(map(len, a)) == list(map(len, b)) == sizes
        assert distinct(a + b) == 2 * sum(sizes)
        seen.append(a[0])
    assert seen[2] != sorted(seen[2])


def test_batches_come_in_the_order_dealt_at_any_prefetch_depth():
    (split,) = streaming_split(blocks_of([3] * 200), 1)
    for depth in (0, 1, 16):
        assert ids(split, batch_size=2, prefetch_batches=depth) == list(range(600))


def test_rows_per_split_cuts_off_an_endless_stream():
    def endless(_):
        for start in itertools.count(step=5):
            yield pa.table({"id": range(start, start + 5)})

    ds = numbered(1).map_batches(endless, batch_size=None)
    ds.context.target_max_block_size = 1
    splits = streaming_split(ds, 2, rows_per_split=6)
    assert splits[0].num_rows() == 6
    assert sorted(flat(ids(split) for split in splits)) == list(range(12))


def test_rows_per_split_counts_what_it_cuts_off():
    splits = streaming_split(blocks_of(SKEWED), 2, rows_per_split=6)
    assert distinct(ids(split) for split in splits) == 12
    assert splits[0].summary().total_dropped == 1003 - 12


def test_rows_per_split_pads_a_short_stream_or_fails():
    ds = streamed([3, 4])
    for split in streaming_split(ds, 2, rows_per_split=4):
        with pytest.raises(SplitError, match=r"has 7 rows.*rows_per_split=4"):
            ids(split)
    rows = [ids(split) for split in streaming_split(ds, 2, rows_per_split=20, remainder="pad")]
    assert list(map(len, rows)) == [20, 20]
    assert set(flat(rows)) == set(range(7))


def test_deterministic_rows_do_not_depend_on_timing():
    def jitter(batch):
        import random
        import time

        time.sleep(random.random() / 10)
        return batch

    ds = streamed(SKEWED * 2).map_batches(jitter, batch_size=None)
    first = [ids(split) for split in streaming_split(ds, 3, deterministic=True)]
    hints = ["a", "b", ray.get_runtime_context().get_node_id()]
    again = streaming_split(ds, 3, deterministic=True, locality_hints=hints)
    assert [ids(split, batch_size=7) for split in reversed(again)] == first[::-1]
    assert not ds.context.execution_options.preserve_order


@pytest.mark.parametrize("kind", [pa.table, pd.DataFrame])
def test_interleave_deals_row_by_row(kind):
    splits = streaming_split(blocks_of(SKEWED, kind), 6, replicas=2, interleave=True)
    assert [ids(split) for split in splits] == [list(range(i // 2, 1002, 3)) for i in range(6)]


def test_unequal_splits_go_first_come_and_drop_nothing():
    a, b = streaming_split(streamed(SKEWED), 2, equal=False)
    assert a.num_rows() is None
    held = iter(a.iter_batches(batch_size=None, prefetch_batches=0))
    first = next(held)["id"].tolist()
    assert sorted(first + ids(b)) == list(range(1003))
    assert list(held) == []
    assert (a.summary().rows_per_split, a.summary().total_dropped) == (len(first), 0)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: blocks_of([0]), {}, "epoch 0 is empty: the dataset gave 0 rows"),
        (lambda: streamed([0]), {"equal": False}, "epoch 0 is empty"),
        (lambda: blocks_of([100]), {"multiple_of": 32}, "uses 64 of 100 rows, and 36 are dropped"),
        (lambda: blocks_of([10] * 100), {"rows_per_split": 50}, "uses 100 of 1,000 rows.*=50"),
        (
            lambda: streamed([10] * 100),
            {"rows_per_split": 150},
            r"uses 300 of (about|at least) [\d,]+ rows",
        ),
        (
            lambda: blocks_of([20] * 50),
            {"rows_per_split": 1500, "remainder": "pad"},
            "1,000 rows and 2,000 of padding.*last 20 rows, about 100 x each",
        ),
    ],
)
def test_an_epoch_far_from_the_length_of_its_stream_warns(make, options, message):
    with pytest.warns(UserWarning, match=message):
        for split in streaming_split(make(), 2, **options):
            ids(split)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("remainder", ["drop", "pad"])
def test_an_ordinary_remainder_does_not_warn(remainder):
    splits = streaming_split(blocks_of(SKEWED), 4, multiple_of=8, remainder=remainder)
    assert len(ids(splits[0])) == {"drop": 248, "pad": 256}[remainder]


@pytest.mark.timeout(60)
def test_endless_padding_is_made_as_it_is_read():
    split, _ = streaming_split(blocks_of([5, 5]), 2, rows_per_split=10**9, remainder="pad")
    with pytest.warns(UserWarning, match="10 rows and 1,999,999,990 of padding"):
        steps = list(itertools.islice(split.iter_batches(batch_size=500), 4))
    assert [len(step["id"]) for step in steps] == [500] * 4
    assert split.num_rows() == 10**9
