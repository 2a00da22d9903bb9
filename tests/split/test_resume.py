"""Resume through real iterators. test_dealing.py has the same properties for many more cases."""

import contextlib
import copy
import itertools
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from pyarrow import csv
from ray.data import RandomSeedConfig

from ray_equal_split import StateError, pack, streaming_split
from ray_equal_split.split.resume.fingerprint import Sampler
from ray_equal_split.split.resume.migrations import content_of
from tests.helpers import (
    SKEWED,
    batches,
    blocks_of,
    distinct,
    flat,
    ids,
    load,
    record,
    splits_of,
    streamed,
)

pytestmark = pytest.mark.usefixtures("cluster")

SIZES = [1, 0, 30, 3, 17, 2, 14]  # 67 rows


def real(steps):
    return [row["id"] for row in flat(flat(steps)) if not row.get("pad")]


@pytest.mark.parametrize(
    ("n", "options", "depth"),
    [
        (3, {}, 0),
        (4, {"replicas": 2, "multiple_of": 8}, 8),
        (4, {"remainder": "pad", "padding_column": "pad", "multiple_of": 8}, 1),
        (3, {"interleave": True, "remainder": "pad", "prefetch_next_epoch": True}, 2),
    ],
)
def test_a_stop_at_every_step_resumes_exactly(n, options, depth):
    ds = blocks_of(SIZES)
    steps, states = record(splits_of(ds, n, **options), 4, prefetch_batches=depth)
    resumed = splits_of(ds, n, **options)
    for step, state in enumerate(states):
        load(resumed, state)
        assert record(resumed, 4, prefetch_batches=depth) == (steps[step:], states[step:])
    assert record(resumed, 4)[0] == steps
    assert resumed[0].summary().epoch == 1


@pytest.mark.parametrize(("sizes", "remainder"), [((4, 3, 2), "drop"), ((2, 5, 3), "pad")])
def test_other_world_sizes_and_blocks_repeat_and_miss_no_row(sizes, remainder):
    options = {"remainder": "pad", "padding_column": "pad"} if remainder == "pad" else {}
    cuts = [SIZES, [67], [5] * 13 + [2]]
    first, second, third = (
        splits_of(blocks_of(cut), n, **options) for n, cut in zip(sizes, cuts, strict=True)
    )
    steps, states = record(first, 4)
    for step, state in enumerate(states):
        load(second, state)
        more, later = record(second, 4)
        half = len(more) // 2
        load(third, later[half])
        count = distinct([real(steps[:step] + more[:half] + record(third, 4)[0])])
        assert count == 67 if remainder == "pad" else 67 - sizes[-1] < count <= 67


def test_packs_resume_in_a_later_epoch_with_its_shuffle():
    def packs(seed=0):
        rows = [{"id": i, "input_ids": [i] * (1 + i * 7 % 11)} for i in range(120)]
        ds = ray.data.from_items(rows, override_num_blocks=4)
        return pack(ds.randomize_block_order(seed=RandomSeedConfig(3)), 16, window=50, seed=seed)

    unbroken = splits_of(packs(), 2)
    epochs = [record(unbroken, 4) for _ in range(3)]
    assert epochs[0][0] != epochs[1][0] != epochs[2][0]

    resumed = splits_of(packs(), 2, state := epochs[1][1][2])
    for split in resumed:
        split.set_epoch(1)
    assert record(resumed, 4)[0] == epochs[1][0][2:]
    between = resumed[0].state_dict()
    assert (between["epoch"], between["rows"]) == (2, 0)
    assert record(resumed, 4)[0] == epochs[2][0]
    load(resumed, between)
    assert record(resumed, 4)[0] == epochs[2][0]

    for split in splits_of(packs(seed=1), 2, state):
        with pytest.raises(StateError, match=f"stream differs.*{content_of(state)['fingerprint']}"):
            next(iter(split.iter_rows()))


@pytest.mark.parametrize("way_out", ["break", "error"])
def test_a_state_after_a_loop_names_the_rows_that_it_was_given(way_out):
    (split,) = splits_of(blocks_of(SIZES), 1)
    with contextlib.suppress(KeyError):
        for row in split.iter_rows():
            if row["id"] == 9:
                state = split.state_dict()
                if way_out == "error":
                    raise KeyError
                break
    assert split.state_dict() == state
    load([split], state)
    assert ids(split) == list(range(10, 67))


def test_skipped_blocks_are_not_fetched(monkeypatch):
    ds = blocks_of([10] * 40)
    state = record(splits_of(ds, 2), 50)[1][3]
    resumed, fetched, get = splits_of(ds, 2, state), [], ray.get

    def spy(refs, **options):
        result = get(refs, **options)
        if isinstance(refs, list):
            fetched.extend(block["id"][0].as_py() for block in result)
        return result

    monkeypatch.setattr(ray, "get", spy)
    rows = flat(ids(split) for split in resumed)
    assert len(rows) == 100
    assert set(fetched) == {row // 10 * 10 for row in rows}


def test_another_stream_is_refused_unless_that_is_intended():
    state = record(splits_of(blocks_of(SKEWED), 2), 100)[1][2]
    with pytest.raises(StateError, match="has 67 rows, and the saved one had 1,003"):
        splits_of(blocks_of(SIZES), 2, state)
    with pytest.raises(StateError, match="ended after 67 rows"):
        ids(splits_of(streamed(SIZES), 2, state)[0])

    (split,) = splits_of(ray.data.from_arrow(pa.table({"id": range(1003, 0, -1)})), 1, state)
    with pytest.raises(StateError, match="fingerprint"):
        ids(split)
    split.load_state_dict(state, check_stream=False)
    assert len(ids(split)) == 603


def test_ranks_must_load_the_same_state():
    ds = blocks_of(SIZES)
    states = record(splits_of(ds, 3), 4)[1]
    a, b, c = splits_of(ds, 3)
    a.load_state_dict(states[1])
    with pytest.raises(StateError, match=r"split 0 loaded epoch 0, row 4.*1 loaded epoch 0, row 8"):
        b.load_state_dict(states[2])
    with pytest.raises(StateError, match="split 2 began to read without it"):
        ids(c)

    a, b = splits_of(ds, 2)
    ids(b)
    a.load_state_dict(states[1])
    with pytest.raises(StateError, match="split 1 began to read without it"):
        ids(a)


def test_what_cannot_resume_exactly_is_refused():
    ds = blocks_of(SIZES)
    (split,) = splits_of(ds, 1)
    state = record([split], 4)[1][2]
    held = iter(split.iter_batches(batch_size=40, local_shuffle_buffer_size=8))
    next(held)
    with pytest.raises(StateError, match="local_shuffle_buffer_size=8"):
        split.state_dict()
    assert len(list(held)) == 1
    assert split.state_dict()["epoch"] == 2

    with pytest.raises(StateError, match="saved mid-epoch with interleave=False"):
        splits_of(ds, 1, state, interleave=True)
    (loose,) = streaming_split(ds, 1)
    for call in (loose.state_dict, lambda: loose.load_state_dict(state)):
        with pytest.raises(StateError, match="needs deterministic=True"):
            call()

    for damaged, message in (
        (json.dumps(state), "not a str"),
        ({}, "damaged.*version is None"),
        (state | {"version": 5}, "version 5.*up to version 4"),
        (state | {"rows": 9}, "damaged.*at the same step"),
        (
            state | {"content": state["content"].replace('"earlier":0', '"earlier":1')},
            "damaged.*checksum",
        ),
        ({k: v for k, v in state.items() if k != "content"}, "damaged.*cannot be read"),
    ):
        with pytest.raises(StateError, match=message):
            split.load_state_dict(damaged)


def test_a_stored_version_1_state_still_resumes():
    """Never regenerate this file: it stands for the states that users have on disk."""
    stored = json.loads((Path(__file__).parents[1] / "released/state_v1.json").read_text())
    rows = [
        {"id": i, "text": f"é{i}", "ids": [i] * (i % 3), "blob": bytes([i]), "weight": i / 4}
        for i in range(67)
    ]
    table, edges = pa.Table.from_pylist(rows), [0, 1, 31, 34, 51, 53, 67]
    ds = ray.data.from_blocks([table[a:b] for a, b in itertools.pairwise(edges)])
    splits = splits_of(ds, 3, stored["state"], remainder="pad", multiple_of=4)
    assert [batches(split, 4) for split in splits] == stored["batches"]


def test_a_look_at_a_resumed_epoch_is_undone_by_naming_it():
    ds = blocks_of(SIZES)
    steps, states = record(splits_of(ds, 2), 4)
    splits = splits_of(ds, 2, states[3])
    next(iter(splits[0].iter_rows()))
    for split in splits:
        split.set_epoch(0)
    assert record(splits, 4)[0] == steps[3:]


def test_interleaved_global_batches_survive_a_change_of_world_size():
    def job(n, state=None):
        splits = splits_of(blocks_of(SIZES), n, state, interleave=True, multiple_of=8 // n)
        steps, states = record(splits, 8 // n)
        return [sorted(real([step])) for step in steps], states

    whole, states = job(2)
    assert whole == [list(range(start, start + 8)) for start in range(0, 64, 8)]
    rest, later = job(8, states[3])
    assert (rest, job(4, later[2])[0]) == (whole[3:], whole[5:])


def test_only_the_copy_that_iterates_has_a_state_in_mid_epoch():
    (split,) = splits_of(blocks_of(SIZES), 1)
    other = copy.copy(split)
    for _ in split.iter_batches(batch_size=4):
        with pytest.raises(StateError, match="another copy of split 0 is in the middle"):
            other.state_dict()
        assert split.state_dict()["rows"] == 4
        break
    split.summary()  # Waits until the coordinator knows that the loop was left.
    assert other.state_dict()["rows"] == 4


def test_a_rank_may_look_at_a_batch_and_load_the_state_again():
    ds = blocks_of(SIZES)
    steps, states = record(splits_of(ds, 3), 4)
    splits = splits_of(ds, 3, states[2])
    next(iter(splits[0].iter_rows()))
    load(splits[:1], states[2])
    assert record(splits, 4)[0] == steps[2:]


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_reordered_added_and_removed_files_are_refused_but_moved_ones_are_not(kind, tmp_path):
    def write(folder, parts):
        (folder := tmp_path / folder).mkdir()
        for place, part in enumerate(parts):
            table, path = pa.table({"id": range(part * 50, part * 50 + 50)}), f"{place:02}.{kind}"
            (pq.write_table if kind == "parquet" else csv.write_csv)(table, folder / path)
        return sorted(map(str, folder.iterdir()))

    read, parts = getattr(ray.data, f"read_{kind}"), list(range(20, 32))
    paths = write("saved", parts)
    steps, states = record(splits_of(read(paths), 1), 200)
    for other, message in (
        (write("swapped", [*parts[:10], 31, 30]), "12 files have another order"),
        ([*paths[:10], paths[11], paths[10]], "12 files have another order"),
        (write("added", [*parts, 32]), "has (13 files|650 rows), and the saved one had (12|600)"),
        (paths[1:], "has (11 files|550 rows), and the saved one had (12|600)"),
    ):
        for state in states[:2]:
            with pytest.raises(StateError, match=message):
                splits_of(read(other), 1, state)
    write("moved", parts)
    assert record(splits_of(read(str(tmp_path / "moved")), 1, states[1]), 200)[0] == steps[1:]


def test_files_that_could_not_be_opened_once_are_in_later_states(tmp_path):
    pq.write_table(pa.table({"id": range(10)}), path := tmp_path / "rows.parquet")
    (split,) = splits_of(ray.data.read_parquet(path), 1)
    path.rename(tmp_path / "away")
    assert not split.state_dict().get("files")
    (tmp_path / "away").rename(path)
    assert content_of(split.state_dict())["files"]


def test_a_shuffle_of_other_blocks_is_refused_with_a_way_out_that_works():
    def shuffled(blocks):
        return ray.data.range(160, override_num_blocks=blocks).random_shuffle(seed=1)

    steps, states = record(splits_of(shuffled(4), 1), 40)
    (split,) = splits_of(shuffled(8), 1, states[1])
    cause = r"random_shuffle.*CPUs.*had 4 blocks, and this one has 8.*override_num_blocks=4"
    with pytest.raises(StateError, match=cause) as caught:
        ids(split)
    assert "check_stream" not in str(caught.value)
    split.set_epoch(1)
    assert distinct([ids(split)]) == 160
    assert record(splits_of(shuffled(4), 1, states[1]), 40)[0] == steps[1:]


def test_rows_that_were_filtered_out_after_the_last_sampled_one_are_noticed():
    def rows(gone=range(0)):
        def keep(batch):
            return {"id": batch["id"][(batch["id"] < gone.start) | (batch["id"] >= gone.stop)]}

        return streamed([30_000]).map_batches(keep, batch_size=None)

    sampler = Sampler()
    sampled = sampler.add(20_000)[-1]
    (split,) = splits_of(rows(), 1, interleave=True)
    next(iter(split.iter_batches(batch_size=sampled + 200)))
    state = split.state_dict()
    assert ids(splits_of(rows(), 1, state, interleave=True)[0])[0] == sampled + 200
    with pytest.raises(StateError, match="rows near the saved place were added or removed"):
        ids(splits_of(rows(range(sampled + 50, sampled + 150)), 1, state, interleave=True)[0])
