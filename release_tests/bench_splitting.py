"""Our splitter beside Ray's two with `equal=True`, in one run on one cluster.

One of those is `ds.streaming_split`. The other pushes its blocks, and is meant to replace it.

Four consumers in actors read each epoch at the same time. A time runs from the driver's call until
the last consumer answers. The splitters take turns, epoch by epoch, after one warm-up epoch
each, so none pays for starting its coordinator. Every figure is a median.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from local_ray import local_ray
from ray.data._internal.iterator import push_split_iterator as push

from release_tests.report import Table, show

N = 4


class Consumer(push.PushSplitReceiverMixin):
    def hold(self, splits: dict[str, Any]) -> None:
        self.splits = splits

    def epoch(self, name: str, batch_size: int, step_s: float) -> tuple[int, float, float]:
        """Its rows, when its first batch came, and when it ended. All share one machine's clock."""
        rows, first = 0, 0.0
        for batch in self.splits[name].iter_batches(batch_size=batch_size):
            first = first or time.time()
            rows += len(batch["id"])
            if step_s:
                time.sleep(step_s)
        return rows, first, time.time()


def compare(
    ds: Any, batch_size: int, epochs: int, until_first: bool = False, step_s: float = 0, **options
) -> list[float]:
    """Each splitter's median time, for a whole epoch or until every consumer has a batch."""
    import ray

    from ray_equal_split import streaming_split

    # The pushed blocks arrive through calls, beside the call that reads.
    consumers = [ray.remote(num_cpus=0, max_concurrency=4)(Consumer).remote() for _ in range(N)]
    splits = {
        "ray": ds.streaming_split(N, equal=True),
        "pushed": push.streaming_split_push_based(ds, N, equal=True),
        "ours": streaming_split(ds, N, **options),
    }
    for number, consumer in enumerate(consumers):
        ray.get(consumer.hold.remote({name: each[number] for name, each in splits.items()}))

    times: dict[str, list[float]] = {name: [] for name in splits}
    # A prefetched pipeline would run during Ray's turn, so there each has its epochs in a row.
    turns = list(times) * (epochs + 1)
    counts = set()
    for name in sorted(turns, reverse=True) if options else turns:
        began = time.time()
        results = ray.get([c.epoch.remote(name, batch_size, step_s) for c in consumers])
        times[name].append(max(result[1 if until_first else 2] for result in results) - began)
        counts |= {rows for rows, _, _ in results}
    assert len(counts) == 1, f"the splitters disagree on the rows: {counts}"
    return [statistics.median(own[1:]) for own in times.values()]


def stored(blocks: int, rows: int) -> Any:
    import ray

    return ray.data.range(blocks * rows, override_num_blocks=blocks).materialize()


def slow_blocks() -> list[float]:
    import ray

    def make(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        time.sleep(0.25)
        return batch

    source = ray.data.range(16 * 512, override_num_blocks=16)
    one_at_a_time = ray.data.TaskPoolStrategy(size=1)
    ds = source.map_batches(make, batch_size=None, compute=one_at_a_time)
    return compare(ds, 32, epochs=3, until_first=True)


def parquet() -> list[float]:
    import ray

    with tempfile.TemporaryDirectory() as folder:
        for part in range(32):
            ids = np.arange(part * 250_000, (part + 1) * 250_000)
            pq.write_table(
                pa.table({"id": ids, "x": np.sqrt(ids)}), Path(folder, f"{part}.parquet")
            )
        ds = ray.data.read_parquet(folder).map_batches(
            lambda batch: batch | {"y": batch["x"] * 2}, batch_size=None
        )
        return compare(ds, 4096, epochs=5)


def actor_pool() -> list[float]:
    import ray

    class Model:
        def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            return batch

    source = ray.data.range(16 * 512, override_num_blocks=16)
    ds = source.map_batches(Model, batch_size=None, compute=ray.data.ActorPoolStrategy(size=1))
    return compare(ds, 32, epochs=3, until_first=True, step_s=0.08, prefetch_next_epoch=True)


CASES: dict[str, tuple[str, Callable[[], list[float]]]] = {
    "many small blocks": (
        "an epoch of 1,500 materialized blocks of 128 rows, batches of 512",
        lambda: compare(stored(1500, 128), 512, epochs=5),
    ),
    "a tiny epoch": (
        "an epoch of 8 materialized blocks of 512 rows, batches of 256",
        lambda: compare(stored(8, 512), 256, epochs=21),
    ),
    "huge blocks": (
        "an epoch of 16 materialized blocks of 4M rows, batches of 65,536",
        lambda: compare(stored(16, 4_000_000), 65_536, epochs=11),
    ),
    "the first batch": (
        "until every rank has a batch, when 16 blocks are made one by one in 0.25 s each",
        slow_blocks,
    ),
    "Parquet": ("an epoch of 8M rows streamed from Parquet through `map_batches`", parquet),
    "between epochs": (
        "the wait between 5 s epochs behind an actor pool, with `prefetch_next_epoch`",
        actor_pool,
    ),
}


def run(lengths: Path | None = None) -> list[Table]:
    header = ["work", "Ray", "Ray, push-based", "ours", "speed-up over the faster"]
    table = Table("splitting", header, [])
    with local_ray(log_to_driver=False):
        for work, measure in CASES.values():
            *theirs, ours = times = measure()
            cells = (f"{seconds * 1e3:,.0f} ms" for seconds in times)
            table.rows.append([work, *cells, f"{min(theirs) / ours:.1f} x"])
    return [table]


if __name__ == "__main__":
    show(run())
