"""A split keeps the promises of Ray's `DataIterator`, and fails loudly."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torch

from ray_equal_split import SplitError, streaming_split
from ray_equal_split.split.consumer import link
from tests.helpers import (
    SKEWED,
    blocks_of,
    coordinator_of,
    eventually,
    flat,
    ids,
    live_actors,
    numbered,
    streamed,
)

pytestmark = pytest.mark.usefixtures("cluster")


def test_every_way_to_read():
    split, _ = streaming_split(ray.data.range_tensor(20, shape=(2, 3), override_num_blocks=3), 2)
    assert isinstance(split, ray.data.DataIterator)
    assert split.world_size() == 2
    assert isinstance(split.get_context(), ray.data.DataContext)
    for name, kind in {"default": dict, "pandas": pd.DataFrame, "pyarrow": pa.Table}.items():
        (batch,) = split.iter_batches(batch_format=name)
        assert isinstance(batch, kind)
        assert len(batch["data"]) == 10

    iterable = split.iter_torch_batches(batch_size=4, dtypes=torch.float16, prefetch_batches=2)
    for _ in range(2):  # As in Ray, the result can be iterated again.
        tensors = [batch["data"] for batch in iterable]
        assert [tensor.shape for tensor in tensors] == [(4, 2, 3), (4, 2, 3), (2, 2, 3)]
        assert tensors[0].dtype == torch.float16
    shuffled = split.iter_batches(batch_size=4, local_shuffle_buffer_size=4)
    assert [len(batch["data"]) for batch in shuffled] == [4, 4, 2]
    assert [row["data"].shape for row in split.iter_rows()] == [(2, 3)] * 10
    assert sum(len(batch["data"]) for batch in split.iter_batches(batch_size=None)) == 10
    assert "ReadRange" in split.stats()
    assert "Rows handed out: 80" in split.stats()

    for bad in ({"batch_size": 0}, {"batch_size": None, "local_shuffle_buffer_size": 4}):
        with pytest.raises(ValueError, match="batch_size"):
            split.iter_batches(**bad)


@pytest.mark.own_process
def test_a_materialized_split_holds_its_own_rows_and_outlives_the_coordinator():
    splits = streaming_split(streamed(SKEWED), 2, deterministic=True)
    parts = [split.materialize() for split in splits]
    rows = [ids(split) for split in splits]
    ray.kill(coordinator_of(splits[0]))
    assert [part.count() for part in parts] == [501, 501]
    assert [sorted(ids(part)) for part in parts] == [sorted(part) for part in rows]


def test_peek_and_schema_use_up_no_epoch():
    ds = streamed([2, 0, 5, 5]).map(lambda row: row | {"half": row["id"] / 2})
    split, _ = streaming_split(ds, 2)
    assert split.schema().names == ["id", "half"]
    assert split.peek() == [{"id": 0, "half": 0.0}]
    held = iter(split.iter_batches(batch_size=1))
    next(held)
    assert split.schema().types == [pa.int64(), pa.float64()]
    assert [row["id"] for row in split.peek(4)] == [0, 1, 2, 3]
    assert len(split.peek(100)) == 12
    assert len(list(held)) == 5
    assert split.summary().epoch == 0


def test_num_rows_is_never_a_guess(tmp_path):
    filtered = ray.data.range(40).filter(lambda _: np.random.default_rng().random() < 0.5)
    list(filtered.iter_batches())  # Ray now remembers this run's count.
    doubled = ray.data.range(4).map_batches(lambda batch: {"id": np.repeat(batch["id"], 2)})
    for ds, expected in ((ray.data.range(41), 20), (filtered, None), (doubled, None)):
        assert streaming_split(ds, 2)[0].num_rows() == expected

    pq.write_table(pa.table({"id": range(10)}), tmp_path / "part.parquet")
    some = ray.data.read_parquet(tmp_path).filter(expr=ray.data.expressions.col("id") < 4)
    assert streaming_split(some, 2)[0].num_rows() is None


@pytest.mark.own_process
def test_an_iterator_pickles_small():
    ds = ray.data.from_items([{"blob": bytes([i]) * 2**20} for i in range(100)])
    splits = streaming_split(ds, 2)
    held = iter(splits[0].iter_batches(batch_size=1))
    next(held)
    # Pickling an actor handle by hand pins the actor for as long as the process lives.
    size = ray.remote(max_calls=1)(lambda split: len(ray.cloudpickle.dumps(split)))
    assert ray.get(size.remote(splits[0])) < 50_000


def test_an_upstream_error_reaches_every_split_in_every_epoch():
    def fail(batch):
        if 7 in batch["id"]:
            raise ValueError("row 7 is cursed")
        return batch

    splits = streaming_split(numbered(12).map_batches(fail, batch_size=None), 3)
    for _ in range(2):
        steps = []
        for split in splits:
            steps.append([])
            with pytest.raises(Exception, match="row 7 is cursed"):
                steps[-1].extend(split.iter_batches(batch_size=1))
        assert len(set(map(len, steps))) == 1
    assert splits[0].summary() is None


@pytest.mark.own_process
def test_a_dead_coordinator_is_an_error_that_says_so():
    reading, idle = streaming_split(blocks_of(SKEWED), 2)
    held = iter(reading.iter_batches(batch_size=10))
    next(held)
    ray.kill(coordinator := coordinator_of(idle))
    eventually(lambda: coordinator._actor_id.hex() not in live_actors("Coordinator"))
    for read in (lambda: flat(held), lambda: ids(idle), idle.schema):
        with pytest.raises(SplitError, match=r"coordinator of split . has died"):
            read()


def test_a_block_that_ray_has_lost_track_of_is_asked_for_again(cluster, monkeypatch):
    """Ray's race cannot be forced, so this gives its effect: no block until a second reference."""
    get, redeemed, received = ray.get, link.redeemed, []

    def forgetful_get(refs, timeout=None):
        if isinstance(refs, list) and len(received) <= len(refs):
            assert timeout and timeout < 1, "a few bytes must not hold up a step for long"
            raise ray.exceptions.GetTimeoutError
        return get(refs, timeout=timeout)

    (split,) = streaming_split(blocks_of([3, 2]), 1)
    monkeypatch.setattr(link, "redeemed", lambda each: received.append(each) or redeemed(each))
    monkeypatch.setattr(ray, "get", forgetful_get)
    assert ids(split) == [0, 1, 2, 3, 4]
    monkeypatch.undo()


def test_blocks_that_go_while_a_closed_split_fetches_them_are_not_blamed(cluster, monkeypatch):
    def closed_meanwhile(own, spans):
        copy.close()
        raise ray.exceptions.ObjectFreedError("", "", "")

    (split,) = streaming_split(blocks_of([3, 2]), 1)
    copy = ray.get(ray.put(split))
    monkeypatch.setattr(link.Link, "fetch", closed_meanwhile)
    with pytest.raises(SplitError, match="split 0 is closed"):
        ids(split)


def test_an_error_after_one_batch_is_not_taken_for_peeking(cluster, tmp_path):
    """The epoch would run again for the peer, and could then fail at another step."""

    def fail_once(batch):
        if batch["id"][0] and not (tmp_path / "failed").exists():
            eventually((tmp_path / "read").exists)
            (tmp_path / "failed").touch()
            raise ValueError("cursed")
        return {"id": [0, 1]}

    ds = numbered(2).map_batches(fail_once, batch_size=None)
    for split in streaming_split(ds, 2):
        held = iter(split.iter_batches(batch_size=1))
        next(held)
        (tmp_path / "read").touch()
        with pytest.raises(Exception, match="cursed"):
            next(held)
