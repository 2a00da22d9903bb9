"""`global_batch`: step `k` has the same rows on any number of splits."""

import pandas as pd
import pyarrow as pa
import pytest
import ray

from ray_equal_split import (
    SplitError,
    StateError,
    estimate,
    pack,
    read_corpus,
    source_rows,
    streaming_split,
)
from tests.corpus.files import write_source
from tests.helpers import blocks_of, flat, ids, load, record, streamed

SIZES = [1, 0, 30, 3, 17, 2, 14]  # 67 rows
STEPS = [list(range(first, min(67, first + 8))) for first in range(0, 67, 8)]


def real(step):
    return sorted(row["id"] for row in flat(step) if not row["repeat"])


@pytest.mark.parametrize("n", [1, 3, 4, 11])
def test_each_step_has_its_rows(cluster, n):
    splits, own = streaming_split(streamed(SIZES), n, global_batch=8), -(-8 // n)
    last = -(-3 // n)  # The last step has three rows.
    assert splits[0].num_rows() == 8 * own + last
    steps, _ = record(splits, None)
    assert list(map(real, steps)) == STEPS
    assert [set(map(len, step)) for step in steps] == [{own}] * 8 + [{last}]
    summary = splits[-1].summary()
    assert (summary.total_dropped, summary.total_padded) == (0, (8 * own + last) * n - 67)


def test_a_last_step_that_divides_has_no_padding_row(cluster):
    steps, _ = record(streaming_split(ray.data.range(300), 4, global_batch=256), None)
    assert [len(batch) for batch in steps[-1]] == [11] * 4
    assert not any(row["repeat"] for step in steps for row in flat(step))


@pytest.mark.parametrize("n", [1, 2, 3])
def test_epoch_rows_never_adds_a_step_of_padding(cluster, n):
    splits = streaming_split(blocks_of([10]), n, global_batch=4, epoch_rows=24)
    rows = splits[0].num_rows()
    steps, _ = record(splits, None)
    assert list(map(real, steps)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert rows == sum(len(step[0]) for step in steps)


def test_a_stream_that_ends_before_the_length_that_was_told_is_refused(cluster):
    (split,) = streaming_split(streamed([10]), 1, global_batch=4, epoch_rows=24)
    assert ids(split) == list(range(10))  # Nobody has asked for this epoch's length.
    assert (split.num_rows(0), split.num_rows(1)) == (10, 24)
    with pytest.raises(SplitError, match=r'epoch 1 has only 10 rows.*epoch_rows="count"'):
        ids(split)


@pytest.mark.parametrize("kind", [pa.table, pd.DataFrame])
def test_no_batch_reaches_across_two_steps(cluster, kind):
    split = streaming_split(blocks_of(SIZES, kind), 3, global_batch=8)[2]
    batches = list(split.iter_batches(batch_size=2))
    assert [len(batch["id"]) for batch in batches] == [2, 1] * 8 + [1]
    assert [batch["repeat"].tolist() for batch in batches[:2]] == [[False, False], [True]]


def test_a_chain_of_world_sizes_has_the_steps_of_an_unbroken_run(cluster):
    state, found = None, []
    for n in (4, 3, 1, 5, 3):
        splits = streaming_split(streamed(SIZES), n, global_batch=8)
        if state:
            load(splits, state)
        steps, states = record(splits, None)
        found, state = found + steps[:2], states[:3][-1]
    assert list(map(real, found)) == STEPS


def test_a_state_within_a_step_lies_before_it(cluster):
    (split,) = streaming_split(blocks_of(SIZES), 1, global_batch=8)
    _, states = record([split], 3)
    assert [state["rows"] for state in states[:7]] == [0, 0, 0, 8, 8, 8, 16]


def test_another_global_batch_needs_a_remix(cluster):
    state = record(streaming_split(blocks_of(SIZES), 2, global_batch=8), None)[1][2]
    splits = streaming_split(blocks_of(SIZES), 2, global_batch=5)
    with pytest.raises(StateError, match=r"saved with global_batch=8, and this job has .*=5"):
        load(splits, state)
    load(splits, state, remix=True)
    steps, _ = record(splits, None)
    assert len(steps) == 11 and real(steps[0]) == list(range(16, 21))


def test_the_splits_of_each_list_get_the_same_rows(cluster):
    for options in ({"global_batch": 8}, {"deterministic": True}, {}):
        a, b, c, d = streaming_split(blocks_of(SIZES), 4, replicas=[[0, 2], [1, 3]], **options)
        assert ids(a) == ids(c) != ids(b) == ids(d)


def test_a_replica_that_does_not_read_has_no_state(cluster):
    reader, idle = streaming_split(blocks_of(SIZES), 2, replicas=2, global_batch=8)
    assert idle.state_dict()["rows"] == 0
    for _ in reader.iter_batches():
        with pytest.raises(StateError, match="split 1 has not read, and its replica 0 has"):
            idle.state_dict()


def test_estimate_and_source_rows_agree_with_the_job(cluster, tmp_path):
    corpus = read_corpus(write_source(tmp_path / "a", 0, 2, 50), provenance=True)
    splits = streaming_split(packs := pack(corpus, 64, balance=5), 3, global_batch=5)
    steps, states = record(splits, None)
    planned = estimate(corpus, 64, balance=5, global_batch=5, world_size=3)
    assert planned.steps_per_epoch == len(steps)
    assert planned.rows_per_split == sum(len(step[0]) for step in steps)
    listed = [row for row in source_rows(packs, states[2]).to_pylist() if not row["repeat"]]
    trained = (row["source_row"] for row in flat(steps[2]) if not row["repeat"])
    assert [row["source_row"] for row in listed] == flat(trained)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"remainder": "drop"}, "contradicts global_batch"),
        ({"deterministic": False}, "contradicts global_batch"),
        ({"interleave": False}, "contradicts global_batch"),
        ({"multiple_of": 2}, "contradicts global_batch"),
        ({"rows_per_split": 8}, "contradicts global_batch"),
        ({"equal": False}, "needs equal splits"),
        ({"replicas": [[0, 1], [1, 2]]}, "name each of the 4 splits once"),
        ({"replicas": [[0, 1, 2], [3]]}, "lists of one length"),
    ],
)
def test_options_that_contradict_it(options, message):
    with pytest.raises(ValueError, match=message):
        streaming_split(None, 4, global_batch=8, **options)


@pytest.mark.parametrize("how", [{"drop_last": True}, {"local_shuffle_buffer_size": 9}])
def test_batching_that_contradicts_it(cluster, how):
    (split,) = streaming_split(ray.data.range(9), 1, global_batch=8)
    with pytest.raises(ValueError, match="contradicts global_batch"):
        ids(split, **how)
    assert split.next_epoch() == 0
