"""What grows in a coordinator over a long stream, and over many epochs."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
import ray
from local_ray import local_ray

from ray_equal_split import _ray, pack, streaming_split
from release_tests.report import Table, show

USAGE = ["time", "memory", "threads", "Ray keys"]


def usage(split: Any, began: float) -> list[str]:
    def probe(_: Any) -> tuple[int, int]:
        process = psutil.Process()
        return process.memory_full_info().uss, process.num_threads()

    seconds = time.perf_counter() - began
    memory, threads = ray.get(split._link.coordinator.__ray_call__.remote(probe))
    return [
        f"{seconds:.0f} s",
        f"{memory / 1e6:.0f} MB",
        f"{threads}",
        f"{len(_ray.list_keys(''))}",
    ]


def long_stream(blocks: int = 100_000) -> Table:
    def sequences(batch: Any) -> pa.Table:
        return pa.table({"input_ids": [[1, 2]] * 200 * len(batch["id"])})

    table = Table("limits-blocks", ["blocks read", *USAGE], [])
    # Each task of `pack` gets a window of 100 sequences, which makes one block of 4 packs.
    ds = ray.data.range(blocks // 2, override_num_blocks=100).map_batches(
        sequences, batch_size=None
    )
    (split,) = streaming_split(pack(ds, 50, window=100), 1, deterministic=True)
    began = time.perf_counter()
    for read, _ in enumerate(split.iter_batches(batch_size=4, batch_format="pyarrow"), 1):
        if read in (blocks // 100, blocks // 10, blocks // 2, blocks):
            table.rows.append([f"{read:,}", *usage(split, began)])
    return table


def many_blocks(blocks: int = 1_000_000) -> Table:
    def single_rows(_: Any) -> Iterator[pa.Table]:
        return (pa.table({"id": [row]}) for row in range(1000))

    table = Table("limits-million", ["blocks read", *USAGE], [])
    tasks = ray.data.range(blocks // 1000, override_num_blocks=blocks // 1000)
    ds = _ray.map_blocks(tasks, single_rows, {"compute": ray.data.TaskPoolStrategy(size=2)})
    (split,) = streaming_split(ds, 1, deterministic=True)
    began = time.perf_counter()
    for read, _ in enumerate(split.iter_batches(batch_size=1000, batch_format="pyarrow"), 1):
        if 1000 * read in (blocks // 100, blocks // 10, blocks // 2, blocks):
            table.rows.append([f"{1000 * read:,}", *usage(split, began)])
    return table


def short_epochs(epochs: int = 3000) -> Table:
    table = Table("limits-epochs", ["dataset", "epochs read", *USAGE], [])
    rows = ray.data.range(64, override_num_blocks=2)
    for name, ds in (("materialized", rows.materialize()), ("a pipeline", rows)):
        splits, began = streaming_split(ds, 2), time.perf_counter()
        with ThreadPoolExecutor(2) as ranks:
            for epoch in range(1, epochs + 1):
                assert list(ranks.map(lambda s: len(list(s.iter_rows())), splits)) == [32, 32]
                if epoch in (epochs // 10, epochs):
                    table.rows.append([name, f"{epoch:,}", *usage(splits[0], began)])
    return table


def run(lengths: Path | None = None) -> list[Table]:
    with local_ray(log_to_driver=False):
        return [long_stream(), many_blocks(), short_epochs()]


if __name__ == "__main__":
    show(run())
