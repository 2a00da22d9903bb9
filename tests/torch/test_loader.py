import itertools
import json
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ray_equal_split import SplitError, StateError, pack, streaming_split
from ray_equal_split.torch import PackedCollator, data_loader

pytestmark = [
    pytest.mark.usefixtures("cluster"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


def uneven():
    """103 rows, numbered in order, in blocks of very different sizes."""
    bounds = itertools.pairwise([0, 1, 41, 44, 101, 103])
    return ray.data.from_arrow([pa.table({"id": np.arange(*pair)}) for pair in bounds])


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def only_split(ds, **options):
    return streaming_split(ds, 1, **options)[0]


@pytest.fixture(scope="module")
def splits(cluster):
    """Deterministic, so that `set_epoch` can read any epoch again."""
    return streaming_split(uneven(), 2, deterministic=True)


@pytest.fixture(scope="module")
def whole(cluster):
    """One split with all the rows, for tests that do not mind which epoch they read."""
    return only_split(uneven())


def two_epochs(split, **options):
    loader = data_loader(split, 8, **options)
    loader.set_epoch(0)
    return [ids(loader), ids(loader)]


BATCHINGS = [
    {"drop_last": drop_last, **shuffle}
    for drop_last in (False, True)
    for shuffle in ({}, {"local_shuffle_buffer_size": 16, "local_shuffle_seed": 5})
]


@pytest.mark.parametrize("batching", BATCHINGS)
def test_ranks_get_equal_batches_of_their_own_rows(splits, batching):
    first, second = (two_epochs(split, **batching)[0] for split in splits)
    sizes = [8] * 6 + ([] if batching["drop_last"] else [3])
    assert [len(batch) for batch in first] == [len(batch) for batch in second] == sizes
    assert len(data_loader(splits[0], 8, **batching)) == len(sizes)
    rows = [row for batch in first for row in batch]
    assert len({row for batch in first + second for row in batch}) == 2 * sum(sizes)
    assert (rows != sorted(rows)) == ("local_shuffle_seed" in batching)


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("workers", [1, 3])
def test_forked_workers_change_no_batch(splits, workers, persistent, batching):
    how = {"num_workers": workers, "persistent_workers": persistent, **batching}
    for split in splits:
        expected = two_epochs(split, **batching)
        assert two_epochs(split, multiprocessing_context="fork", **how) == expected


# A spawned worker takes seconds to import torch, so these cover each value and not each mixture.
@pytest.mark.parametrize(
    ("workers", "persistent", "batching"), [(1, False, BATCHINGS[0]), (3, True, BATCHINGS[3])]
)
@pytest.mark.stress
def test_spawned_workers_change_no_batch(splits, workers, persistent, batching):
    def local_function(table):  # Plain pickle refuses it, like any function of a Ray Train script.
        return {"id": torch.tensor(table["id"].to_pylist())}

    how = {"num_workers": workers, "persistent_workers": persistent, "collate_fn": local_function}
    found = two_epochs(splits[0], multiprocessing_context="spawn", **how, **batching)
    assert found == two_epochs(splits[0], **batching)


def test_workers_collate_and_get_only_their_rows():
    def collate(table):
        return os.getpid(), get_worker_info().id, table.get_total_buffer_size()

    split = only_split(ray.data.from_arrow(pa.table({"id": np.arange(100_000)})))
    loader = data_loader(split, 10, num_workers=2, collate_fn=collate)
    pids, workers, sizes = zip(*itertools.islice(loader, 4), strict=True)
    assert isinstance(loader, DataLoader)
    assert os.getpid() not in pids and workers == (0, 1, 0, 1)
    assert max(sizes) < 1000


@pytest.mark.parametrize(("saving", "loading"), [(0, 3), (3, 0)])
def test_a_state_counts_only_received_batches(saving, loading):
    loader = data_loader(only_split(uneven(), deterministic=True), 16, num_workers=saving)
    batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    assert [state["rows"] for state in states] == [16, 32, 48, 64, 80, 96, 103]
    resumed = data_loader(only_split(uneven(), deterministic=True), 16, num_workers=loading)
    for done, state in enumerate(states, start=1):
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert ids(resumed) == ids(batches[done:])
    assert ids(resumed) == ids(batches)


def test_a_state_needs_determinism_and_frameworks_see_none(whole):
    loader = data_loader(whole, 8)
    assert not hasattr(loader, "state_dict")
    with pytest.raises(StateError, match="deterministic=True"):
        loader.state_dict()
    with pytest.raises(StateError, match="deterministic=True"):
        loader.load_state_dict({})


@pytest.mark.parametrize("persistent", [False, True])
def test_an_epoch_left_early_leaks_nothing_into_the_next(whole, persistent):
    loader = data_loader(whole, 50, num_workers=2, persistent_workers=persistent)
    held = iter(loader)
    next(held)
    assert ids(loader) == [list(range(103))[start : start + 50] for start in (0, 50, 100)]
    with pytest.raises(SplitError, match="can no longer be used"):
        next(held)


def test_iter_alone_uses_up_no_epoch():
    split = only_split(uneven())
    loader = data_loader(split, 64, num_workers=1)
    iter(loader)
    assert len(ids(loader)) == 2 and split.summary().epoch == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_a_collate_error_reaches_the_loop(whole, workers):
    def collate(table):
        if table["id"][0].as_py() == 16:
            raise KeyError("no such label")
        return len(table)

    batches = iter(data_loader(whole, 8, num_workers=workers, collate_fn=collate))
    assert [next(batches), next(batches)] == [8, 8]
    with pytest.raises(KeyError, match="no such label"):
        next(batches)


def test_a_dead_worker_is_an_error(whole):
    loader = data_loader(whole, 200, num_workers=1, collate_fn=lambda _: os._exit(3))
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        ids(loader)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pipeline_error_reaches_the_loop(workers):
    def fail(batch):
        raise ValueError("a corrupt file")

    loader = data_loader(only_split(uneven().map_batches(fail)), 8, num_workers=workers)
    with pytest.raises(Exception, match="a corrupt file"):
        ids(loader)


def test_the_length_is_never_a_guess():
    filtered = uneven().map_batches(lambda batch: {"id": batch["id"][::2]})
    with pytest.raises(TypeError, match="rows_per_split"):
        len(data_loader(only_split(filtered), 8))
    loader = data_loader(only_split(filtered, rows_per_split=20), 8)
    assert len(loader) == len(list(loader)) == 3


def test_the_default_collation():
    columns = {"weight": [0.5, 2.0], "tokens": [[1, 2], [3, 4]], "name": ["a", "b"]}
    images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    for ds in (ray.data.from_arrow(pa.table(columns)), ray.data.from_pandas(pd.DataFrame(columns))):
        (batch,) = data_loader(only_split(ds), 2)
        assert batch["name"] == ["a", "b"]
        assert batch["weight"].tolist() == columns["weight"]
        assert torch.equal(batch["tokens"], torch.tensor(columns["tokens"]))
    batches = data_loader(only_split(ray.data.from_numpy(images)), 1, num_workers=1)
    assert torch.equal(torch.cat([batch["data"] for batch in batches]), torch.tensor(images))


def test_ragged_rows_need_a_collator():
    ds = ray.data.from_items([{"input_ids": [7] * n} for n in (1, 2, 3)])
    with pytest.raises(ValueError, match=r"'input_ids' has rows of shapes \(1,\) and \(3,\)"):
        list(data_loader(only_split(ds), 3))
    packs = only_split(pack(ds, 6, shuffle=False))
    (batch,) = data_loader(packs, 1, num_workers=1, collate_fn=PackedCollator())
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 0]]


def test_tensors_move_to_the_device(whole):
    def collate(table):
        return {"nested": [torch.ones(2)], "name": "kept"}

    (batch,) = data_loader(whole, 200, collate_fn=collate, device="meta")
    assert batch["nested"][0].device.type == "meta" and batch["name"] == "kept"


def test_workers_get_new_seeds_without_drawing_from_the_global_generator(whole):
    def seed(table):
        return get_worker_info().seed

    loader = data_loader(whole, 200, num_workers=1, collate_fn=seed)
    before = torch.get_rng_state()
    assert list(loader) != list(loader)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": None}, "batch_size"),
        ({"shuffle": True}, "local_shuffle_buffer_size"),
        ({"in_order": False}, "timing"),
        ({"sampler": range(3)}, "sampler"),
        ({"num_workers": -1}, "num_workers"),
        ({"split": [1, 2]}, "must be a SplitIterator, not a list"),
    ],
)
def test_bad_options_are_refused_at_the_call(splits, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        data_loader(**{"split": splits[0], "batch_size": 8} | options)


class Wrapped(IterableDataset):
    def __init__(self, split):
        self.split = split

    def __iter__(self):
        return iter(self.split.iter_rows())


@pytest.mark.timeout(60)
@pytest.mark.filterwarnings("ignore:Got pickle error")
@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.parametrize("wrap", [lambda split: split, Wrapped], ids=["direct", "wrapped"])
def test_a_plain_loader_with_workers_is_refused(whole, wrap, start):
    with pytest.raises((SplitError, TypeError), match=r"use ray_equal_split\.torch\.data_loader"):
        next(iter(DataLoader(wrap(whole), num_workers=2, multiprocessing_context=start)))
    assert len(list(whole.iter_rows())) == 103


def test_a_loader_rebuilt_around_the_dataset_is_refused(splits):
    with pytest.raises(SplitError, match="second time"):
        next(iter(DataLoader(data_loader(splits[0], 8).dataset)))
