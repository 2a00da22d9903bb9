"""Faults and locality on several nodes. The head has no CPUs, so it makes no blocks."""

import json
import random
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray
from local_ray import local_ray, no_cloud_probe
from ray.cluster_utils import Cluster
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_equal_split import EqualSplitConfig, SplitError, pack, streaming_split
from ray_equal_split.split.coordinator import nodes
from release_tests.bench_ranks import fetched_over_used
from tests.helpers import (
    blocks_of,
    coordinator_of,
    distinct,
    eventually,
    flat,
    ids,
    in_coordinator,
    numbered,
    streamed,
)

STORE = {"object_store_memory": 200 * 2**20}


@pytest.fixture(scope="module")
def cluster():
    with no_cloud_probe():
        head = {"num_cpus": 0, "include_dashboard": False, **STORE}
        # A dead node is noticed sooner. A slow one still has the usual time to answer each check.
        head["_system_config"] = {"health_check_period_ms": 300, "health_check_initial_delay_ms": 0}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            cluster.workers = [cluster.add_node(num_cpus=2, **STORE).node_id for _ in range(3)]
            with local_ray(cluster.address):
                yield cluster
        finally:
            cluster.shutdown()


def on(node, soft=False):
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=soft)}


def payload(ds, **where):
    """Each row of `ds` becomes 100 rows in a block of 200 KB, too large for Ray to inline."""

    def inflate(batch):
        (block,) = batch["id"]
        return {
            "id": np.arange(block * 100, block * 100 + 100),
            "node": [ray.get_runtime_context().get_node_id()] * 100,
            "data": np.zeros((100, 2000), np.uint8),
        }

    return ds.map_batches(inflate, batch_size=None, **where)


def lose_a_node(cluster):
    """Adds an idle node and kills it. Returns the words in which a warning names it."""
    doomed = cluster.add_node(num_cpus=0, **STORE)
    cluster.remove_node(doomed, allow_graceful=False)
    eventually(lambda: doomed.node_id not in {n["NodeID"] for n in ray.nodes() if n["Alive"]})
    return f"node {doomed.node_id[:8]} was lost"


@ray.remote(num_cpus=0)
class Consumer:
    def begin(self, split):
        self.rest = iter(split.iter_batches(batch_size=100))
        return next(self.rest)["id"].tolist()

    def end(self):
        return [row for batch in self.rest for row in batch["id"].tolist()]


@pytest.mark.quick
def test_training_across_nodes(cluster, tmp_path):
    def loop():
        import torch

        from ray_equal_split.torch import PackedCollator

        split, steps = ray.train.get_dataset_shard("train"), []
        for _ in range(2):
            steps.append(0)
            for _ in split.iter_torch_batches(batch_size=4, collate_fn=PackedCollator()):
                torch.distributed.all_reduce(ranks := torch.ones(1))
                assert ranks.item() == 3
                steps[-1] += 1
        (tmp_path / f"{ray.get_runtime_context().get_node_id()}.json").write_text(json.dumps(steps))

    ds = ray.data.range(2000, override_num_blocks=9).filter(lambda _: random.random() < 0.6)
    ds = ds.map(lambda row: {"input_ids": [1] * (1 + row["id"] % 40)})
    TorchTrainer(
        loop,
        datasets={"train": pack(ds, 64, window=500)},
        dataset_config=EqualSplitConfig(),
        scaling_config=ScalingConfig(num_workers=3, placement_strategy="STRICT_SPREAD"),
        run_config=RunConfig(storage_path=str(tmp_path)),
    ).fit()
    first, *others = (json.loads(path.read_text()) for path in tmp_path.glob("*.json"))
    assert others == [first, first]
    assert min(first) > 10


@pytest.mark.quick
def test_the_peers_of_a_killed_consumer_finish(cluster):
    consumers = [Consumer.options(**on(node)).remote() for node in cluster.workers]
    splits = streaming_split(payload(numbered(90)), 3)
    firsts = ray.get([c.begin.remote(s) for c, s in zip(consumers, splits, strict=True)])
    ray.kill(consumers.pop())
    rests = ray.get([consumer.end.remote() for consumer in consumers], timeout=120)
    assert list(map(len, rests)) == [2900, 2900]
    assert distinct(firsts + rests) == 6100


@pytest.mark.quick
def test_a_killed_coordinator_fails_every_waiting_consumer(cluster):
    def stuck_after_the_first(batch):
        time.sleep(600 if batch["id"][0] else 0)
        return batch

    ds = ray.data.range(900, override_num_blocks=3).map_batches(
        stuck_after_the_first, batch_size=None
    )
    consumers = [Consumer.options(**on(node)).remote() for node in cluster.workers]
    splits = streaming_split(ds, 3)
    ray.get([c.begin.remote(s) for c, s in zip(consumers, splits, strict=True)])
    waiting = [consumer.end.remote() for consumer in consumers]
    ray.kill(coordinator_of(splits[0]))
    for result in waiting:
        with pytest.raises(SplitError, match=r"coordinator of split \d has died"):
            ray.get(result, timeout=10)


def test_blocks_of_a_removed_node_are_rebuilt(cluster):
    doomed = cluster.add_node(num_cpus=2, **STORE)
    splits = streaming_split(payload(numbered(60), **on(doomed.node_id, soft=True)), 3)
    rows = [list(splits[0].iter_rows())]
    assert {row["node"] for row in rows[0]} == {doomed.node_id}
    cluster.remove_node(doomed, allow_graceful=False)
    rows += [list(split.iter_rows()) for split in splits[1:]]
    assert list(map(len, rows)) == [2000] * 3
    assert distinct([row["id"] for row in part] for part in rows) == 6000
    assert any(row["node"] != doomed.node_id for row in rows[2])


@pytest.mark.parametrize("shuffle", ["of the dataset", "within a task"])
def test_a_node_lost_under_an_unseeded_shuffle_gives_the_right_rows_or_an_error(cluster, shuffle):
    special = {"num_cpus": 2, "resources": {"special": 1}, **STORE}
    doomed = cluster.add_node(**special)
    there = {"resources": {"special": 0.25}}
    ds = payload(numbered(12), **there)
    if shuffle == "of the dataset":
        ds = ds.random_shuffle(**there)
    else:
        ds = ds.map_batches(
            lambda table: table.take(np.random.default_rng().permutation(len(table))),
            batch_size=None,
            batch_format="pyarrow",
            **there,
        )
    first, second = streaming_split(ds, 2, interleave=True)  # They share every block.
    reader = Consumer.options(**on(doomed.node_id)).remote()  # So no other node gets a copy.
    rows = ray.get(reader.begin.remote(first)) + ray.get(reader.end.remote())
    cluster.remove_node(doomed, allow_graceful=False)
    replacement = cluster.add_node(**special)
    try:
        if shuffle == "of the dataset":
            assert sorted(rows + ids(second)) == list(range(1200))
        else:
            with pytest.raises(SplitError, match="lost and rebuilt with other rows"):
                ids(second)
    finally:
        cluster.remove_node(replacement)


@pytest.mark.quick
def test_a_node_fetches_only_its_own_heavy_rows(cluster):
    readers = [cluster.add_node(num_cpus=0, **STORE) for _ in range(2)]
    try:
        ratio = fetched_over_used([each.node_id for each in readers], 40, 4, global_batch=16)
    finally:
        for reader in readers:
            cluster.remove_node(reader)
    assert 1 <= ratio < 1.1


@pytest.mark.parametrize("is_seeded", [True, False])
def test_cutouts_that_are_lost_with_a_node_give_the_right_rows_or_an_error(cluster, is_seeded):
    def shuffled(table):
        return table.take(np.random.default_rng(0 if is_seeded else None).permutation(len(table)))

    special = {"num_cpus": 2, "resources": {"special": 1}, **STORE}
    doomed, there = cluster.add_node(**special), {"resources": {"special": 0.25}}
    ds = payload(numbered(8), **there).map_batches(
        lambda batch: batch | {"data": np.zeros((100, 20_000), np.uint8)}, batch_size=None, **there
    )
    ds = ds.map_batches(shuffled, batch_size=None, batch_format="pyarrow", **there)
    first, second = streaming_split(ds, 2, global_batch=100)
    rows = ids(first)
    cluster.remove_node(doomed, allow_graceful=False)
    replacement = cluster.add_node(**special)
    try:
        if is_seeded:
            assert sorted(rows + ids(second)) == list(range(800))
        else:
            with pytest.raises(SplitError, match="lost and rebuilt with other rows"):
                ids(second)
    finally:
        cluster.remove_node(replacement)


@pytest.mark.parametrize("own_function", [pytest.param(True, marks=pytest.mark.quick), False])
def test_a_node_lost_under_a_function_that_may_be_unseeded_gets_a_warning(cluster, own_function):
    ds = payload(numbered(6)) if own_function else numbered(6).random_shuffle()
    first, second = streaming_split(ds, 2)
    ids(first)
    expected = lose_a_node(cluster)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for split in (second, first, second):
            ids(split)
    assert sum(expected in str(warning.message) for warning in seen) == own_function


def test_the_warning_of_a_lost_node_does_not_wait_for_the_epoch_to_end(cluster):
    first, second, third, _unread = streaming_split(payload(numbered(8)), 4)
    ids(first)
    expected = lose_a_node(cluster)
    in_coordinator(first, lambda: setattr(nodes, "_LOOK_EVERY_S", 0))
    with pytest.warns(match=expected):
        ids(second)
        ask = coordinator_of(first).__ray_call__
        eventually(lambda: ray.get(ask.remote(lambda actor: not actor._nodes._stage)))
        ids(third)


@pytest.mark.quick
def test_the_coordinator_runs_on_the_node_of_its_caller(cluster):
    def both_nodes():
        def node():
            return ray.get_runtime_context().get_node_id()

        (split,) = streaming_split(ray.data.range(1), 1)
        return node(), ray.get(split._link.coordinator.__ray_call__.remote(lambda _: node()))

    for _ in range(3):
        caller, coordinator = both_nodes()
        assert caller == coordinator not in cluster.workers
    there = ray.remote(num_cpus=0, **on(cluster.workers[1]))(both_nodes)
    assert ray.get(there.remote()) == (cluster.workers[1],) * 2


@pytest.mark.parametrize(
    ("stage", "cut"),
    [
        pytest.param("actors", "rows_per_split", marks=pytest.mark.quick),
        ("tasks", "rows_per_split"),
        ("actors", "limit"),
        ("tasks", "limit"),
        ("actors", "nothing"),
    ],
)
def test_blocks_of_a_stream_that_was_cut_off_are_rebuilt(cluster, stage, cut):
    """The one task that makes the blocks is still running when the epoch has all its rows."""

    def inflate(batch):
        for row in range(80 if cut == "nothing" else 200):
            yield {"id": np.array([row]), "data": np.zeros((1, 200_000), np.uint8)}
            time.sleep(0.02 * (row > 80))

    class Inflate:
        def __call__(self, batch):
            yield from inflate(batch)

    special = {"num_cpus": 2, "resources": {"special": 1}, **STORE}
    doomed = cluster.add_node(**special)
    ds = ray.data.from_items([0])
    ds.context.target_max_block_size = 100_000
    how = {"compute": ray.data.ActorPoolStrategy(size=1)} if stage == "actors" else {}
    ds = ds.map_batches(Inflate if how else inflate, resources={"special": 1}, **how)
    ds = ds.limit(80) if cut == "limit" else ds
    first, second = streaming_split(ds, 2, rows_per_split=40 if cut == "rows_per_split" else None)
    rows = ids(first)
    eventually(lambda: ray.available_resources().get("special") == 1)  # The pipeline has ended.
    cluster.remove_node(doomed, allow_graceful=False)
    replacement = cluster.add_node(**special)
    try:
        assert sorted(rows + ids(second)) == list(range(80))
    finally:
        cluster.remove_node(replacement)


@pytest.mark.parametrize("materialized", [False, True])
def test_blocks_are_read_where_they_are(cluster, materialized):
    def read(split):
        here, local, blocks = ray.get_runtime_context().get_node_id(), 0, Counter()
        for batch in split.iter_batches(batch_size=None):
            local += int((batch["node"] == here).sum())
            blocks.update((batch["id"] // 100).tolist())
        return local, blocks

    workers = cluster.workers
    ds = payload(numbered(240), scheduling_strategy="SPREAD")
    ds = ds.materialize() if materialized else ds
    splits = streaming_split(ds, 3, locality_hints=workers)
    tasks = [ray.remote(num_cpus=0, **on(node))(read) for node in workers]
    local, blocks = zip(
        *ray.get([t.remote(s) for t, s in zip(tasks, splits, strict=True)]), strict=True
    )
    assert [counts.total() for counts in blocks] == [8000] * 3
    print(f"read locally: {sum(local) / 24_000:.1%}; fetched: {sum(map(len, blocks)) / 240:.3f} x")
    assert sum(local) >= 0.9 * 24_000
    assert sum(map(len, blocks)) <= 1.1 * 240


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.quick), *range(1, 16)])
def test_soak(cluster, seed):
    rng = random.Random(seed)
    shards, replicas, multiple = rng.randint(1, 4), rng.randint(1, 2), rng.choice([1, 1, 4, 16])
    sizes = [
        rng.choice([0, 1, rng.randrange(50), rng.randrange(2000)])
        for _ in range(rng.randint(1, 40))
    ]
    total, pad, n = sum(sizes), rng.random() < 0.5, shards * replicas
    share = (-(-total // (shards * multiple)) if pad else total // (shards * multiple)) * multiple
    fixed = rng.randint(1, share // multiple) * multiple if share and rng.random() < 0.3 else None
    share = fixed or share
    splits = streaming_split(
        rng.choice([streamed, streamed, blocks_of])(sizes),
        n,
        replicas=replicas,
        multiple_of=multiple,
        rows_per_split=fixed,
        locality_hints=rng.choice([None, [rng.choice(cluster.workers) for _ in range(n)]]),
        **({"remainder": "pad", "padding_column": "pad"} if pad else {}),
        **{
            name: rng.random() < 0.4
            for name in ("deterministic", "interleave", "prefetch_next_epoch")
        },
    )
    size, buffer = rng.choice([7, 64, 500]), rng.choice([None, 100])
    stops = [rng.choice([None, None, rng.randint(2, 9)]) for _ in range(4)]  # In each epoch.

    def consume(index):
        """For each epoch: its batches, and whether it was read to its end."""
        own, result = random.Random(f"{seed} {index}"), []
        for stop in stops:
            if own.random() < 0.2 and share > size:
                next(iter(splits[index].iter_batches(batch_size=size)))  # A look costs nothing.
            seen = []
            for batch in splits[index].iter_batches(
                batch_size=size,
                prefetch_batches=own.choice([0, 1, 5]),
                local_shuffle_buffer_size=buffer,
            ):
                flags = batch["pad"] if pad else np.zeros(len(batch["id"]), bool)
                seen.append(list(zip(batch["id"].tolist(), flags.tolist(), strict=True)))
                if own.random() < 0.02:
                    time.sleep(own.random() / 2)
                if len(seen) == stop:
                    break
            result.append((seen, len(seen) != stop))
        return result

    # With fewer threads than splits, some splits start only when others are epochs ahead.
    with warnings.catch_warnings(), ThreadPoolExecutor(rng.randint(1, n)) as pool:
        warnings.simplefilter("ignore")
        results = list(pool.map(consume, range(n)))

    steps = [min(size, share - start) for start in range(0, share, size)]
    for epoch in zip(*results, strict=True):
        longest = []
        for first in range(0, n, replicas):
            longest.append(max((seen for seen, _ in epoch[first : first + replicas]), key=len))
            for seen, whole in epoch[first : first + replicas]:
                assert list(map(len, seen)) == (steps if whole else steps[: len(seen)])
                assert seen == longest[-1][: len(seen)]
        real = distinct([row for row, padding in flat(seen) if not padding] for seen in longest)
        if all(len(seen) == len(steps) for seen in longest):
            assert real == min(total, share * shards)
    assert all(len(ids(split)) == share for split in splits)
