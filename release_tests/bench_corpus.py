"""From Parquet files to batches: our whole path beside Ray only reading and splitting them.

The cluster has as many CPUs as the machine, and every option has its default. Each run makes a new
Dataset and new splits, and two consumers in actors read them. A time runs from the first request,
once the coordinator's process is up, until the last consumer has its first or its last batch. The
paths take turns after one warm-up each, and every figure is a median.
"""

import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from local_ray import local_ray

from release_tests import lengths as length_sets
from release_tests.report import Table, show

FILES, SEQUENCES, MAX_LENGTH, N, RUNS = 16, 800_000, 8192, 2, 5
COPIES, LONG_RUNS = 6, 3  # So many copies of the files make an epoch that has a steady rate.
PACKS_IN_A_BATCH, ROWS_IN_A_BATCH = 8, 256  # About the same tokens.


def write_files(folder: Path, lengths: Path | None, group: int | None = None) -> int:
    """Token ids with the skew of real text, as int32. Returns their count."""
    rng, sizes = np.random.default_rng(0), length_sets.load("wikipedia-512", lengths, SEQUENCES)
    folder.mkdir()
    for number, part in enumerate(np.array_split(sizes, FILES)):
        offsets = np.r_[0, part.cumsum()]
        tokens = (50_000 ** rng.random(offsets[-1], np.float32)).astype(np.int32)
        table = pa.table({"input_ids": pa.ListArray.from_arrays(offsets, tokens)})
        pq.write_table(table, folder / f"{number:02}.parquet", row_group_size=group)
    return int(sizes.sum())


class Run(NamedTuple):
    call_s: float  # In the reader, `pack` and the splitter, and until the coordinator answers.
    first_s: float
    epoch_s: float
    steady: float  # Tokens a second in the second half of the batches.
    tokens: int
    states: dict[int, Any]


class Consumer:
    def read(self, split: Any, size: int, stop: int | None, save_at: list[int]) -> tuple:
        times, tokens, states = [], [], {}
        for step, batch in enumerate(
            split.iter_batches(batch_size=size, batch_format="pyarrow"), 1
        ):
            times.append(time.time())
            tokens.append(pc.sum(pc.list_value_length(batch["input_ids"])).as_py())
            if step in save_at:
                states[step] = split.state_dict()
            if step == stop:
                break
        half, end = len(times) // 2, time.time()
        return times[0], end, sum(tokens[half + 1 :]) / (end - times[half]), sum(tokens), states


def timed(
    consumers: list[Any],
    make: Callable[[], list[Any]],
    size: int,
    *,
    state: Any = None,
    stop: int | None = None,
    save_at: tuple[int, ...] = (),
) -> Run:
    import ray

    called = time.time()
    splits = make()
    splits[0].get_context()
    began = time.time()
    for split in splits if state else ():
        split.load_state_dict(state)
    pairs = zip(consumers, splits, strict=True)
    results = ray.get([c.read.remote(split, size, stop, save_at) for c, split in pairs])
    firsts, ends, rates, tokens, states = zip(*results, strict=True)
    del splits, pairs
    time.sleep(2)  # The coordinator ends, and Ray replaces the worker that it took.
    seconds = began - called, max(firsts) - began, max(ends) - began
    return Run(*seconds, len(rates) * min(rates), sum(tokens), states[0])


def medians(runs: list[Run]) -> list[float]:
    return [statistics.median(values) for values in zip(*(run[:4] for run in runs), strict=True)]


def epochs(consumers: list[Any], folder: Path, tokens: int, layout: str) -> Table:
    files = sorted(map(str, folder.rglob("*.parquet")))  # A folder must not hold copies.
    import ray

    from ray_equal_split import pack, read_corpus, streaming_split

    def packed(read: Callable[[str], Any]) -> Callable[[], list[Any]]:
        return lambda: streaming_split(pack(read(files), MAX_LENGTH), N, deterministic=True)

    paths = {
        "Ray: `read_parquet` and `streaming_split`, no shuffle, no packing": (
            lambda: ray.data.read_parquet(files).streaming_split(N, equal=True),
            ROWS_IN_A_BATCH,
        ),
        "`pack(read_corpus(...))`, shuffled": (packed(read_corpus), PACKS_IN_A_BATCH),
        "`pack(read_parquet(...))`": (packed(ray.data.read_parquet), PACKS_IN_A_BATCH),
    }
    runs: dict[str, list[Run]] = {name: [] for name in paths}
    for _ in range(1 + LONG_RUNS):
        for name, (make, size) in paths.items():
            runs[name].append(timed(consumers, make, size))
            assert tokens - N * MAX_LENGTH < runs[name][-1].tokens <= tokens
    header = ["path", "set-up", "first batch", "of Ray's", "steady tokens a second", "times Ray's"]
    table = Table(f"corpus-{layout}", [*header, "epoch"], [])
    _, ray_first, _, ray_steady = medians(next(iter(runs.values()))[1:])
    for name, found in runs.items():
        call, first, epoch, steady = medians(found[1:])
        start = f"{call:.1f} s", f"{first:.2f} s", f"{first / ray_first:.2f}"
        rate = f"{steady / 1e6:.0f} M", f"{steady / ray_steady:.2f}"
        table.rows.append([name, *start, *rate, f"{epoch:.1f} s"])
    return table


def resumes(consumers: list[Any], folder: Path) -> Table:
    from ray_equal_split import estimate, pack, read_corpus, streaming_split

    def thin(table: pa.Table) -> pa.Table:
        return table.filter(pc.greater(pc.list_value_length(table["input_ids"]), 40))

    def make(n: int = N) -> list[Any]:
        packs = pack(read_corpus(folder, transform=thin), MAX_LENGTH)
        return streaming_split(packs, n, deterministic=True)[:N]  # Only these have a consumer.

    job = {"world_size": N, "batch_size": PACKS_IN_A_BATCH}
    steps = estimate(read_corpus(folder, transform=thin), MAX_LENGTH, **job).steps_per_epoch
    at = {share: round(share * steps) for share in (0.02, 0.5, 0.95)}
    states = timed(consumers, make, PACKS_IN_A_BATCH, save_at=tuple(at.values())).states
    cases = {("a fresh start", n): None for n in (N, 64)}
    cases |= {(f"a resume at {share:.0%}", N): states[step] for share, step in at.items()}
    cases["a resume at 95%", 64] = states[at[0.95]]
    runs: dict[Any, list[Run]] = {case: [] for case in cases}
    for _ in range(RUNS):
        for (name, n), state in cases.items():
            # The last run was left early, which has killed its workers. This starts new ones.
            few = read_corpus(sorted(folder.iterdir())[:4], chunk_bytes=32 << 20)
            pack(few, MAX_LENGTH).count()
            run = timed(consumers, partial(make, n), PACKS_IN_A_BATCH, state=state, stop=1)
            runs[name, n].append(run)
    table = Table("corpus-resume", ["job", "splits", "first batch", "of a fresh start"], [])
    for (name, n), found in sorted(runs.items(), key=lambda item: item[0][1]):
        first, fresh = medians(found)[1], medians(runs["a fresh start", n])[1]
        table.rows.append([name, str(n), f"{first:.2f} s", f"{first / fresh:.2f}"])
    return table


def flow() -> Table:
    """Small windows behind many small blocks, where the packing tasks must not starve."""
    import ray

    from ray_equal_split import pack, streaming_split

    def sequences(batch: dict[str, np.ndarray]) -> pa.Table:
        offsets = np.r_[0, (1 + batch["id"] % 7).cumsum()]
        return pa.table(
            {"input_ids": pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], "i4"))}
        )

    def wait(packed: bool) -> float:
        ds = ray.data.range(20_000_000, override_num_blocks=5000).map_batches(
            sequences, batch_size=None
        )
        (split,) = streaming_split(
            pack(ds, 64, window=200) if packed else ds, 1, deterministic=True
        )
        split.get_context()
        began = time.time()
        next(iter(split.iter_batches(batch_size=8, batch_format="pyarrow")))
        seconds = time.time() - began
        split.close()
        time.sleep(3)
        return seconds

    runs = [(wait(False), wait(True)) for _ in range(4)]
    rows, packs = map(statistics.median, zip(*runs[1:], strict=True))
    header = ["first batch of rows", "first batch of packs", "ratio"]
    return Table(
        "corpus-flow", header, [[f"{rows:.2f} s", f"{packs:.2f} s", f"{packs / rows:.2f}"]]
    )


def run(lengths: Path | None = None) -> list[Table]:
    import ray

    warnings.filterwarnings("ignore", ".*(mixes poorly|bytes for each one)")
    with (
        tempfile.TemporaryDirectory() as temporary,
        local_ray(num_cpus=os.cpu_count(), log_to_driver=False),
    ):
        consumers = [ray.remote(num_cpus=0)(Consumer).remote() for _ in range(N)]
        tables = []
        for layout, group in (("small-groups", 2000), ("one-group", None)):
            tokens = write_files(folder := Path(temporary, layout), lengths, group)
            for number in range(COPIES):
                shutil.copytree(folder, Path(temporary, "long", str(number)))
            tables.append(epochs(consumers, Path(temporary, "long"), COPIES * tokens, layout))
            shutil.rmtree(Path(temporary, "long"))
        return [*tables, resumes(consumers, Path(temporary, "small-groups")), flow()]


if __name__ == "__main__":
    show(run(length_sets.folder_from_environment()))
