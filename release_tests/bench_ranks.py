"""What `global_batch` costs as the ranks grow in number, and as their rows grow in size."""

import asyncio
import functools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from local_ray import local_ray, no_cloud_probe
from ray._private.internal_api import node_stats
from ray.cluster_utils import Cluster

from ray_equal_split import _ray, streaming_split
from ray_equal_split.split.budget import Budget
from ray_equal_split.split.coordinator.actor import Coordinator
from ray_equal_split.split.messages import Activity, report_every_s
from release_tests.report import Table, show

ROWS, WIDTH, OWN, RUNS = 256, 2048, 8, 5  # A block has 2 MB, and a rank has 8 rows in a step.
IMAGE_BYTES, TOKENS_PER_S = 150_000, 50_000


@ray.remote(num_cpus=0)
class Node:
    def read(self, splits: list[Any]) -> int:
        def rows(split: Any) -> int:
            return sum(map(len, split.iter_batches(batch_size=OWN, batch_format="pyarrow")))

        with ThreadPoolExecutor(len(splits)) as ranks:
            return sum(ranks.map(rows, splits))


def tokens(rows: int, width: int) -> pa.Table:
    values = np.random.default_rng(0).integers(0, 50_000, rows * width, np.int32)
    offsets = np.arange(rows + 1, dtype=np.int32) * width
    return pa.table({"input_ids": pa.ListArray.from_arrays(offsets, values)})


def in_coordinator(splits: list[Any], function: Any) -> Any:
    return ray.get(splits[0]._link.coordinator.__ray_call__.remote(function))


def cpu_s(splits: list[Any]) -> float:
    return in_coordinator(splits, lambda _: time.process_time())


def epochs(jobs: list[tuple[int, int, dict[str, Any]]]) -> np.ndarray:
    """For each job of so many blocks and splits: the median time and CPU time of an epoch."""
    nodes = [Node.remote() for _ in range(2)]  # type: ignore[attr-defined]

    def epoch(blocks: int, splits: list[Any]) -> tuple[float, float]:
        before, began = cpu_s(splits), time.perf_counter()
        rows = ray.get([node.read.remote(splits[n::2]) for n, node in enumerate(nodes)])
        assert sum(rows) == blocks * ROWS
        return time.perf_counter() - began, cpu_s(splits) - before

    block, made = tokens(ROWS, WIDTH), []
    for blocks, n, options in jobs:
        made.append((blocks, streaming_split(ray.data.from_blocks([block] * blocks), n, **options)))
    return np.median([[epoch(*job) for job in made] for _ in range(1 + RUNS)][1:], axis=0)


def growth(steps: int = 48) -> Table:
    ranks = np.array([16, 256])
    jobs = [(steps * n * OWN // ROWS, n, {"global_batch": n * OWN}) for n in ranks.tolist()]
    costs = epochs(jobs) / (steps * ranks[:, None])
    rows = [
        [
            f"{n}",
            f"{s * 1e6:.0f} µs",
            f"{s / costs[0, 0]:.1f}",
            f"{c * 1e6:.0f} µs",
            f"{c / costs[0, 1]:.1f}",
        ]
        for n, (s, c) in zip(ranks, costs, strict=True)
    ]
    header = ["ranks", "one rank's step", "times", "the coordinator's CPU", "times"]
    return Table("ranks-growth", header, rows)


def against_whole_blocks() -> Table:
    ways = {"whole blocks": {"deterministic": True}, "`global_batch=1024`": {"global_batch": 1024}}
    costs = epochs([(200, 128, options) for options in ways.values()])
    rows = [
        [name, f"{s:.2f} s", f"{s / costs[0, 0]:.1f}", f"{c:.2f} s", f"{c / costs[0, 1]:.1f}"]
        for name, (s, c) in zip(ways, costs, strict=True)
    ]
    header = ["dealing", "an epoch", "times whole blocks'", "the coordinator's CPU", "times"]
    return Table("ranks-dealing", header, rows)


@ray.remote(num_cpus=0)
class Simulated:
    """Makes the requests of many ranks, and fetches no block."""

    def __init__(self) -> None:
        self.ranks: list[tuple[Any, Any]] = []

    async def claim(self, splits: list[Any]) -> None:
        links = [split._link for split in splits]
        loops = await asyncio.gather(*(n.send(Coordinator.claim, n.split, 1) for n in links))
        self.ranks += zip(links, loops, strict=True)

    async def report(self) -> None:
        calls = (n.send(Coordinator.report, n.split, loop.id, Activity()) for n, loop in self.ranks)
        await asyncio.gather(*calls)

    async def read(self) -> int:
        @functools.cache
        def block_of(ticket: bytes) -> bytes:
            return _ray.redeemed(ticket).shared

        async def read(link: Any, loop: Any) -> int:
            spans, hashes, last = 0, {}, False
            while not last:
                sent, last, *_ = await link.send(
                    Coordinator.take, link.split, loop.id, hashes, False
                )
                spans, hashes = spans + len(sent), dict.fromkeys(map(block_of, sent), 0)
            return spans

        return sum(await asyncio.gather(*(read(*rank) for rank in self.ranks)))


def capacity(ranks: int = 4096, steps: int = 380) -> Table:
    """These blocks have the rows of a corpus's. Their bytes, and the limits, are scaled down."""
    block_rows, scale = 2**24 // (4 * WIDTH), 128
    tasks = steps * ranks * OWN // block_rows // 8

    def chunk(_: Any) -> Iterator[pa.Table]:
        return (tokens(block_rows, WIDTH // scale) for _ in range(8))

    def scale_limits(coordinator: Any) -> None:
        nodes = ranks // 8
        real = Budget.of(coordinator._options, nodes * 100 * 2**30, stored=False, nodes=nodes)
        scaled = replace(real, reply=real.reply // scale, fetch=real.fetch / scale)
        coordinator._data.budget = scaled

    def has_run(coordinator: Any) -> bool:
        return coordinator._feeders.latest.has_ended()

    source = ray.data.range(tasks, override_num_blocks=tasks).materialize()
    how = {"compute": ray.data.TaskPoolStrategy(size=8)}
    # With a known length, as on a corpus, the coordinator need not hash a row of every block.
    ds = _ray.map_blocks(source, chunk, how, known_rows=steps * ranks * OWN)
    splits = streaming_split(ds, ranks, global_batch=ranks * OWN)
    in_coordinator(splits, scale_limits)
    clients = [Simulated.remote() for _ in range(2)]  # type: ignore[attr-defined]
    times = [cpu_s(splits)]
    ray.get(clients[0].claim.remote(splits[:1]))  # The pipeline runs ahead, as it does of GPUs.
    while not in_coordinator(splits, has_run):
        time.sleep(0.5)
    times.append(cpu_s(splits))
    ray.get([client.claim.remote(splits[1 + n :: 2]) for n, client in enumerate(clients)])
    times.append(cpu_s(splits))
    ray.get([client.report.remote() for client in clients])
    times.append(cpu_s(splits))
    assert sum(ray.get([client.read.remote() for client in clients])) == ranks * steps
    pipeline, _, reports, dealing = np.diff([*times, cpu_s(splits)])
    gpu_s = ranks * steps * OWN * WIDTH / TOKENS_PER_S  # The training that all this stands for.
    reporting = reports / report_every_s(ranks)  # A share of its time, on any number of ranks.
    gpus = (0.5 - reporting) * gpu_s / (pipeline + dealing)
    header = ["Ray's executor", "requests for rows", "reports", "GPUs at half of its time"]
    costs = [f"{seconds / (ranks * steps) * 1e6:.1f} µs" for seconds in (pipeline, dealing)]
    return Table(
        "ranks-capacity", header, [[*costs, f"{reporting:.0%}", f"{round(gpus, -2):,.0f}"]]
    )


def fetched_over_used(nodes: list[str], block_rows: int, blocks: int, **options: Any) -> float:
    """Of the node that is worst in this. The `nodes` have no CPUs, so they make no blocks."""

    def images(batch: Any) -> dict[str, np.ndarray]:
        return {"image": np.ones((block_rows, IMAGE_BYTES), np.uint8)}

    def stored() -> np.ndarray:
        by_id = {each["NodeID"]: each for each in ray.nodes()}
        places = [by_id[node] for node in (ray.get_runtime_context().get_node_id(), *nodes)]
        stats = [node_stats(p["NodeManagerAddress"], p["NodeManagerPort"], False) for p in places]
        return np.array([each.store_stats.cumulative_created_bytes for each in stats])

    ds = ray.data.range(blocks, override_num_blocks=blocks).map_batches(images, batch_size=None)
    splits = streaming_split(ds, 2 * len(nodes), **options)
    readers = [Node.options(label_selector={"ray.io/node-id": n}).remote() for n in nodes]  # type: ignore[attr-defined]
    before = stored()
    rows = ray.get([each.read.remote(splits[2 * n : 2 * n + 2]) for n, each in enumerate(readers)])
    assert sum(rows) == blocks * block_rows
    here, *fetched = (stored() - before) / IMAGE_BYTES
    assert here < 0.1 * sum(rows), "blocks have gone through the coordinator's node"
    return (np.array(fetched) / rows).max()


def heavy_rows() -> Table:
    table = Table("ranks-heavy", ["blocks", "`global_batch`", "fetched over used"], [])
    with no_cloud_probe():
        store = {"object_store_memory": 2**30}
        cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **store})
        try:
            cluster.add_node(num_cpus=2, **store)  # It makes the blocks.
            nodes = [cluster.add_node(num_cpus=0, **store).node_id for _ in range(4)]
            with local_ray(cluster.address, log_to_driver=False):
                for block_rows, blocks, size in ((800, 4, 256), (100, 16, 256), (100, 16, 16)):
                    ratio = fetched_over_used(nodes, block_rows, blocks, global_batch=size)
                    megabytes = f"{block_rows * IMAGE_BYTES / 1e6:.0f} MB"
                    table.rows.append([megabytes, f"{size}", f"{ratio:.2f}"])
        finally:
            cluster.shutdown()
    return table


def run(lengths: Path | None = None) -> list[Table]:
    with local_ray(log_to_driver=False):
        tables = [growth(), against_whole_blocks(), capacity()]
    return [*tables, heavy_rows()]


if __name__ == "__main__":
    show(run())
