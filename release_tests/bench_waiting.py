"""What the dealing of `global_batch` costs, and how long a `Steps` loop waits for data."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import ray
import torch
from local_ray import local_ray

from ray_equal_split import pack, read_corpus, streaming_split
from ray_equal_split.torch import PackedCollator, Steps
from release_tests.report import Table, show

SPLITS, BLOCKS, ROWS, RUNS = 128, 200, 256, 5  # A block has 2 MB.
STEP_S, STEPS, EPOCHS, GLOBAL_BATCH, WIDTH = 0.05, 100, 3, 16, 2048


@ray.remote(num_cpus=0)
class Node:
    def read(self, splits: list[Any]) -> int:
        def rows(split: Any) -> int:
            return sum(map(len, split.iter_batches(batch_size=8, batch_format="pyarrow")))

        with ThreadPoolExecutor(len(splits)) as ranks:
            return sum(ranks.map(rows, splits))


def tokens(rows: int, width: int) -> pa.Table:
    values = np.random.default_rng(0).integers(0, 50_000, rows * width, np.int32)
    offsets = np.arange(rows + 1, dtype=np.int32) * width
    return pa.table({"input_ids": pa.ListArray.from_arrays(offsets, values)})


def dealing() -> Table:
    ds, nodes = ray.data.from_blocks([tokens(ROWS, WIDTH)] * BLOCKS), [Node.remote() for _ in "ab"]  # type: ignore[attr-defined]

    def epoch(splits: list[Any]) -> tuple[float, float]:
        def cpu() -> float:
            probe = splits[0]._link.coordinator.__ray_call__
            return ray.get(probe.remote(lambda _: sum(psutil.Process().cpu_times()[:2])))

        before, began = cpu(), time.perf_counter()
        rows = ray.get([node.read.remote(splits[n::2]) for n, node in enumerate(nodes)])
        assert sum(rows) == BLOCKS * ROWS
        return time.perf_counter() - began, cpu() - before

    ways = {"whole blocks": {"deterministic": True}, "`global_batch=1024`": {"global_batch": 1024}}
    splits = {name: streaming_split(ds, SPLITS, **options) for name, options in ways.items()}
    runs = [[epoch(own) for own in splits.values()] for _ in range(1 + RUNS)][1:]
    medians = np.median(runs, axis=0)
    rows = [
        [name, f"{s:.2f} s", f"{s / medians[0][0]:.1f}", f"{c:.2f} s", f"{c / medians[0][1]:.1f}"]
        for name, (s, c) in zip(ways, medians, strict=True)
    ]
    header = ["dealing", "an epoch", "times whole blocks'", "the coordinator's CPU", "times"]
    return Table("waiting-dealing", header, rows)


def waiting() -> Table:
    def by_steps(split: Any) -> Any:
        return Steps(split, torch.nn.Identity(), 4, epochs=EPOCHS, collate_fn=PackedCollator())

    def by_ray(split: Any) -> Any:
        how = {"batch_size": GLOBAL_BATCH, "collate_fn": PackedCollator()}
        return ([batch] for _ in range(EPOCHS) for batch in split.iter_torch_batches(**how))

    def share(steps: Any) -> float:
        """From the first step on."""
        times = []
        for step in steps:
            list(step)
            began = time.perf_counter()
            time.sleep(STEP_S)
            times.append((began, time.perf_counter()))
        return 1 - sum(end - start for start, end in times) / (times[-1][1] - times[0][0])

    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(tokens(4 * STEPS * GLOBAL_BATCH, WIDTH // 4), f"{folder}/a.parquet", 100)
        packs = pack(read_corpus(folder), WIDTH)
        loops = {
            "`Steps`": lambda: by_steps(streaming_split(packs, 1, global_batch=GLOBAL_BATCH)[0]),
            "Ray's `streaming_split`": lambda: by_ray(packs.streaming_split(1, equal=True)[0]),
        }
        runs = [[share(loop()) for loop in loops.values()] for _ in range(3)]
    shares = [statistics.median(own) for own in zip(*runs, strict=True)]
    rows = [[n, f"{s:.2%}", f"{s / shares[1]:.2f}"] for n, s in zip(loops, shares, strict=True)]
    return Table("waiting-steps", ["loop", "waits", "of Ray's"], rows)


def run(lengths: Path | None = None) -> list[Table]:
    with local_ray(log_to_driver=False):
        return [dealing(), waiting()]


if __name__ == "__main__":
    show(run())
