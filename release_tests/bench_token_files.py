"""Token files: an epoch beside the same tokens in Parquet, and the index of a very large corpus."""

import os
import statistics
import struct
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray
from local_ray import local_ray

from ray_equal_split import Source, pack, read_corpus, streaming_split
from ray_equal_split.corpus.description import describe
from release_tests import lengths as length_sets
from release_tests.bench_corpus import MAX_LENGTH, PACKS_IN_A_BATCH, Consumer, N, timed
from release_tests.report import Table, show
from tests.corpus.files import corpus_of

FILES, SEQUENCES, END, RUNS = 8, 1_600_000, 50256, 3
DOCUMENTS, SLAB = 100_000_000, 1_000_000


def header(documents: int) -> bytes:
    return struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, documents, documents + 1)


def write_files(folder: Path, lengths: Path | None) -> None:
    random, sizes = np.random.default_rng(0), length_sets.load("wikipedia-512", lengths, SEQUENCES)
    for number, part in enumerate(np.array_split(sizes, FILES)):
        offsets = np.r_[0, part.cumsum()]
        tokens = (50_000 ** random.random(offsets[-1], np.float32)).astype("<u2")
        tokens[offsets[1:] - 1] = END
        table = pa.table({"input_ids": pa.ListArray.from_arrays(offsets, tokens)})
        pq.write_table(table, folder / f"{number}.parquet", row_group_size=4096)
        tokens.tofile(folder / f"{number}.bin")
        arrays = part.astype("<i4"), 2 * offsets[:-1], np.arange(len(offsets))
        (folder / f"{number}.idx").write_bytes(header(len(part)) + b"".join(map(bytes, arrays)))


def epochs(folder: Path) -> Table:
    paths = {
        "Parquet": partial(read_corpus, folder / "*.parquet"),
        "Megatron": partial(read_corpus, folder / "*.bin"),
        "flat tokens": partial(read_corpus, Source(folder / "*.bin", dtype="u2", end_token=END)),
        "Megatron, less a holdout of 0.1%": partial(read_corpus, folder / "*.bin", holdout=0.001),
    }
    consumers = [ray.remote(num_cpus=0)(Consumer).remote() for _ in range(N)]
    seconds: dict[str, list[float]] = {name: [] for name in paths}
    for _ in range(RUNS + 1):
        for name, read in paths.items():
            make = lambda read=read: streaming_split(pack(read(), MAX_LENGTH), N)  # noqa: E731
            seconds[name].append(timed(consumers, make, PACKS_IN_A_BATCH).epoch_s)
    found = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    rows = [[name, f"{s:.1f} s", f"{s / found['Parquet']:.2f}"] for name, s in found.items()]
    return Table("token-files", ["format", "an epoch", "of Parquet's time"], rows)


def write_large_index(prefix: Path) -> None:
    """Documents of 1,000 tokens. The `.bin` is a hole, which takes no room."""
    with open(f"{prefix}.idx", "wb") as index:
        index.write(header(DOCUMENTS))
        for dtype, step, base in (("<i4", 0, 1000), ("<i8", 2000, 0), ("<i8", 1, 0)):
            for first in range(0, DOCUMENTS, SLAB):
                index.write((base + step * np.arange(first, first + SLAB)).astype(dtype).data)
        index.write(struct.pack("<q", DOCUMENTS))
    with open(f"{prefix}.bin", "wb") as tokens:
        tokens.truncate(2000 * DOCUMENTS)


def measured(name: str, job: Callable[[], object]) -> list[str]:
    began = time.perf_counter()
    job()
    seconds = time.perf_counter() - began
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [name, f"{seconds:.1f} s", f"{peak / 2**20:.0f} MB"]


def indexes(folder: Path) -> Table:
    write_large_index(folder / "large")
    (links := folder / "links").mkdir()
    files = -(-(10**12) // (folder / "0.parquet").stat().st_size)
    for number in range(files):
        os.link(folder / "0.parquet", links / f"{number}.parquet")
    groups = files * pq.read_metadata(folder / "0.parquet").num_row_groups
    jobs = {
        "100 million of Megatron's documents": folder / "large",
        f"1 TB of Parquet, in {files:,} files and {groups:,} row groups": links / "*.parquet",
    }
    rows = [measured(name, lambda p=path: describe(corpus_of(p))) for name, path in jobs.items()]
    return Table("token-index", ["corpus", "to index and describe", "peak memory"], rows)


def run(lengths: Path | None = None) -> list[Table]:
    with tempfile.TemporaryDirectory() as temporary:
        write_files(folder := Path(temporary), lengths)
        with local_ray(num_cpus=os.cpu_count()):
            table = epochs(folder)
        return [table, indexes(folder)]


if __name__ == "__main__":
    show(run())
