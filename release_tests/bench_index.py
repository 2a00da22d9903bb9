"""A corpus of 100,000 files and a million chunks, simulated: its index is real, its files are not.

Each time includes putting the index together from the files' entries, and laying out a pass.
Memory is the peak that `tracemalloc` sees in a second run, on top of the entries. A second table
shows how well a small, real corpus mixes.
"""

import tempfile
import time
import tracemalloc
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ray_equal_split.corpus.advice import layout_warnings
from ray_equal_split.corpus.building import build
from ray_equal_split.corpus.chunk.recipe import Recipe
from ray_equal_split.corpus.files.file import File
from ray_equal_split.corpus.formats.base import UNKNOWN
from ray_equal_split.corpus.formats.json import JsonLinesReader
from ray_equal_split.corpus.formats.parquet import ParquetReader
from ray_equal_split.corpus.index import source_index
from ray_equal_split.corpus.index.changes import KnownFile
from ray_equal_split.corpus.options import CorpusOptions
from ray_equal_split.corpus.stream import CorpusStream
from release_tests.report import Table, show
from tests.corpus.files import corpus_of, ids_of, write_source

FILES, FILE_BYTES = 100_000, 1280 << 20
SCHEMA = pa.schema({"input_ids": pa.list_(pa.int32())})


def entries(kind: str, files: int = FILES) -> list[source_index.IndexedFile]:
    if kind == "Parquet":  # 40 row groups of 32 MB.
        reader, units = (
            ParquetReader,
            [(g, g * 9000, 9000, 32 << 20, 8 << 20, 1) for g in range(40)],
        )
    else:  # Byte ranges of 4 MB.
        reader, units = JsonLinesReader, [(0, 0, UNKNOWN, FILE_BYTES, UNKNOWN, 320)]
    table = np.array(units, source_index.UNIT)
    found = (File(None, f"/{n}", f"/{n}", FILE_BYTES, 0) for n in range(files))
    return [source_index.IndexedFile(KnownFile(f, reader, b""), SCHEMA, table, ()) for f in found]


def first_chunk(found: list[source_index.IndexedFile], share: float) -> tuple[int, Any]:
    """The epoch's count of chunks, and the one at `share` of it, as a new job finds it."""
    options = CorpusOptions("/")
    recipe = Recipe(options.wanted, False, 8)
    corpus = CorpusStream.of(
        build(options, {"data": source_index.assemble("data", ["/"], found)}, recipe)
    )
    count = corpus.count_chunks(0, 0)
    first = int(share * count)
    resumed = corpus.resumed(corpus.describe(0, first), 0, first, remix=False, check=True)
    return count, next(resumed.chunks(0, first))


def mixing() -> Table:
    table = Table("corpus-mixing", ["row groups in a chunk", "files", "eighths", "warning"], [])
    for groups in (4, 8, 32, 128):
        with tempfile.TemporaryDirectory() as temporary:
            folder = write_source(Path(temporary, "topics"), 0, 64, 1024, group=4096 // groups)
            total = corpus_of(folder).indexes["data"].nbytes
            corpus = corpus_of(folder, chunk_bytes=total // 16 + 1000)
            files = np.array(ids_of(corpus)).reshape(-1, 256) // 1024
        means = (np.mean([len(set(run // size)) for run in files]) for size in (1, 8))
        warns = any("mixes" in text for text in layout_warnings(corpus.indexes, corpus.options))
        table.rows.append(
            [str(groups), *(f"{mean:.1f}" for mean in means), "yes" if warns else "no"]
        )
    return table


def run(lengths: Path | None = None) -> list[Table]:
    header = ["files", "chunks", "to the first chunk", "to the chunk at 95%", "peak memory"]
    table = Table("corpus-scale", header, [])
    for kind in ("Parquet", "JSON Lines"):
        found, seconds = entries(kind), []
        for share in (0, 0.95):
            began = time.perf_counter()
            count, _ = first_chunk(found, share)
            seconds.append(f"{time.perf_counter() - began:.1f} s")
        tracemalloc.start()
        first_chunk(found, 0.95)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        table.rows.append([f"{FILES:,} {kind}", f"{count:,}", *seconds, f"{peak / 2**20:,.0f} MB"])
    return [table, mixing()]


if __name__ == "__main__":
    show(run())
