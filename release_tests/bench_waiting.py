"""How long a `Steps` loop waits for data."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
from local_ray import local_ray

from ray_equal_split import pack, read_corpus, streaming_split
from ray_equal_split.torch import PackedCollator, Steps
from release_tests.bench_ranks import tokens
from release_tests.report import Table, show

STEP_S, STEPS, EPOCHS, GLOBAL_BATCH, WIDTH = 0.05, 100, 3, 16, 2048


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
        return [waiting()]


if __name__ == "__main__":
    show(run())
