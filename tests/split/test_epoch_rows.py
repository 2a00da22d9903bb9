"""`epoch_rows`: one epoch length for every world size."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

from ray_equal_split import EqualSplitConfig, SplitError, pack, read_corpus, streaming_split
from ray_equal_split.split.dealing.dealer import Dealer
from ray_equal_split.split.dealing.history import History
from ray_equal_split.split.dealing.layout import Layout
from tests.helpers import SKEWED, distinct, flat, ids, load, numbered, record, splits_of, streamed
from tests.split.test_dealing import finish


@pytest.mark.parametrize("remainder", ["drop", "pad"])
def test_any_chain_of_world_sizes_deals_the_epochs_rows_once(remainder):
    for rng in map(random.Random, range(300)):
        sizes = [rng.choice([0, 1, 3, 10, 40]) for _ in range(8)] + [20]
        total, position, seen = rng.randint(1, sum(sizes)), None, []
        for is_last in (False, False, True):
            layout = Layout(rng.randint(1, 5), rng.randint(1, 3), remainder, epoch_rows=total)
            dealer, deals = Dealer(layout, position, history=(history := History())), []
            for size in sizes:
                if not dealer.full:
                    deals += dealer.add(size)
            shards = [[] for _ in range(layout.shards)]
            for deal in deals + finish(dealer):
                shards[deal.shard] += ((row, deal.padding) for row in deal.rows)
            assert len(set(map(len, shards))) == 1
            assert all(row < total for row, _ in flat(shards))
            steps = len(shards[0]) if is_last else rng.randint(0, len(shards[0]))
            seen += (row for shard in shards for row, repeat in shard[:steps] if not repeat)
            position = history.position(steps) if steps else position
        lost = total - distinct([seen])
        assert lost == 0 if remainder == "pad" else lost < layout.shards * layout.multiple_of


@pytest.mark.parametrize(("remainder", "share"), [("drop", 332), ("pad", 336)])
@pytest.mark.parametrize("epoch_rows", [1003, "count"])
def test_each_split_gets_its_share(cluster, epoch_rows, remainder, share):
    options = {"epoch_rows": epoch_rows, "multiple_of": 4, "remainder": remainder}
    splits = streaming_split(streamed(SKEWED), 3, **options)
    assert [split.num_rows() for split in splits] == [share] * 3
    rows = [ids(split) for split in splits]
    assert list(map(len, rows)) == [share] * 3
    assert len(set(flat(rows))) == min(1003, 3 * share)


def test_a_stream_that_is_too_short_is_an_error(cluster):
    with pytest.raises(SplitError, match="1,003 rows, too few for 1 shards with epoch_rows=2,000"):
        ids(streaming_split(streamed(SKEWED), 1, epoch_rows=2000)[0])


def changing(path):
    return ray.data.range(20, override_num_blocks=1).map_batches(
        lambda batch: {"id": batch["id"][: int(path.read_text())]}, batch_size=None
    )


@pytest.mark.parametrize("later", [8, 20])
def test_each_epoch_has_its_own_length(cluster, tmp_path, later):
    (length := tmp_path / "length").write_text("12")
    splits = streaming_split(changing(length), 2, epoch_rows="count")
    assert (splits[0].num_rows(), distinct(map(ids, splits))) == (6, 12)
    length.write_text(str(later))
    assert (splits[0].num_rows(), distinct(map(ids, splits))) == (later // 2, later)
    assert splits[1].num_rows(0) == 6


@pytest.mark.parametrize("later", [8, 20])
def test_an_epoch_that_differs_from_its_count_is_an_error(cluster, tmp_path, later):
    (length := tmp_path / "length").write_text("12")
    (split,) = streaming_split(changing(length), 1, epoch_rows="count")
    assert split.num_rows() == 12
    length.write_text(str(later))
    with pytest.raises(SplitError, match=f"had 12 rows when .* now has (at least )?{later}"):
        ids(split)


def test_nothing_is_counted_until_a_length_is_asked_for(cluster, tmp_path):
    (runs := tmp_path / "runs").touch()

    def note(batch):
        runs.write_text(runs.read_text() + "x")
        return batch

    (split,) = splits_of(numbered(1).map_batches(note), 1, epoch_rows="count")
    record([split], 1)
    assert runs.read_text() == "x"
    assert (split.num_rows(), split.num_rows(), runs.read_text()) == (1, 1, "xx")


def test_for_training_leaves_no_sequence_out_of_any_epoch(cluster, tmp_path):
    rng = random.Random(0)
    sequences = [[row] * rng.randint(1, 60) for row in range(3000)]
    pq.write_table(pa.table({"input_ids": sequences}), tmp_path / "a.parquet", row_group_size=50)
    packs = pack(read_corpus(tmp_path / "a.parquet", chunk_bytes=60_000), 64)
    config = EqualSplitConfig.for_training(batch_size=1)
    splits = [each["train"] for each in config.configure({"train": packs}, 2, None, None)]
    lengths = [splits[0].num_rows(epoch) for epoch in range(4)]
    assert len(set(lengths)) > 1
    for length in lengths:
        rows = [row for split in splits for row in split.iter_rows()]
        assert len(rows) == 2 * length
        assert distinct(set(row["input_ids"]) for row in rows if not row["repeat"]) == 3000


def test_a_resume_does_not_count_again(cluster, tmp_path):
    (length := tmp_path / "length").write_text("12")
    splits = splits_of(changing(length), 4, epoch_rows="count")
    splits[0].num_rows()
    steps, states = record(splits, 1)
    length.write_text("no number, so a run would fail")
    splits = splits_of(changing(length), 2, states[1], epoch_rows="count")
    assert (splits[0].num_rows(), splits[0].next_rows()) == (6, 4)
    length.write_text("12")
    assert distinct([[row["id"] for row in flat(steps[0])], *map(ids, splits)]) == 12


def test_a_count_that_has_failed_is_tried_again(cluster, tmp_path):
    (split,) = streaming_split(changing(length := tmp_path / "length"), 1, epoch_rows="count")
    with pytest.raises(Exception, match="No such file"):
        split.num_rows()
    length.write_text("12")
    assert split.num_rows() == 12


def test_rows_per_split_at_another_world_size_gets_a_warning(cluster):
    state = splits_of(streamed(SKEWED), 8, rows_per_split=100)[0].state_dict()
    with pytest.warns(UserWarning, match=r"had 800 rows.*now has 400.*epoch_rows=800"):
        load(splits_of(streamed(SKEWED), 4, rows_per_split=100), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch_rows": "all"}, 'an integer or "count"'),
        ({"epoch_rows": 0}, "at least 1"),
        ({"epoch_rows": 8, "rows_per_split": 4}, "pass one"),
        ({"epoch_rows": 8, "equal": False}, "needs equal splits"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        streaming_split(None, 2, **options)
