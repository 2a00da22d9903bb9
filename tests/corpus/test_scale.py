"""Memory, for one task and for a large index. No cluster."""

import os
import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import pyarrow as pa
import pytest

from ray_equal_split import Packer
from ray_equal_split.corpus.chunk.making import make_chunk
from ray_equal_split.corpus.chunk.stages import Ending
from release_tests.bench_index import entries, first_chunk
from tests.corpus.files import corpus_of, write_source

CHUNK = 4 << 20
POOLS = []  # Arrow's buffers do not keep their pool alive.


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("group", [200, 2000, 20_000], ids=["small", "near half", "over a chunk"])
@pytest.mark.slow
def test_a_task_needs_about_three_chunks_of_memory(tmp_path, group, packed):
    sources = {n: write_source(tmp_path / n, 0, 1, 20_000, group, longest=400) for n in "ab"}
    corpus = corpus_of(sources, weights={"a": 3, "b": 1}, chunk_bytes=CHUNK)
    packer = Packer(2048, window=1000)
    ending = Ending("pack", lambda *rows: (packs for packs, _ in packer.windows(*rows)), {}, 1000)
    recipe = replace(corpus.recipe, ending=ending if packed else None)
    usual = pa.default_memory_pool()
    POOLS.append(pa.proxy_memory_pool(usual))
    pa.set_memory_pool(POOLS[-1])
    try:
        assert all(sum(map(len, make_chunk(recipe, chunk))) for chunk in corpus.chunks(0, 5))
    finally:
        pa.set_memory_pool(usual)
    assert CHUNK < POOLS[-1].max_memory() < 3 * CHUNK


CAPPED = """
import gzip, resource, sys
from pathlib import Path
import numpy as np, pyarrow as pa, pyarrow.parquet as pq
from ray_equal_split import Source
from ray_equal_split.corpus.chunk.making import make_chunk
from ray_equal_split.corpus.chunk.stages import Stage
from ray_equal_split.corpus.tokens import sample
from ray_equal_split.corpus.building import extended
from tests.corpus.files import corpus_of, rows_of
folder = Path(sys.argv[1])

def cap(megabytes):
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    most = pages * resource.getpagesize() + (megabytes << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))

def flat_files(count, tokens):
    ids = np.random.default_rng(0).integers(0, 200, tokens).astype("u2")
    for number in range(count):
        ids[0] = 200 + number
        ids.tofile(folder / f"{number}.bin")
"""
UNDER_A_CAP = {
    "the holdout of many files": """
flat_files(5000, 30_000)
source = Source(folder, dtype="uint16", end_token=0)
corpus = corpus_of(source, holdout=0.01, part="holdout", chunk_bytes=8 << 20)
cap(3 * 8 + 40)
assert sum(len(table) for c in corpus.chunks(0, 0) for table in make_chunk(corpus.recipe, c))
""",
    "the samples of many sources": """
flat_files(1, 1 << 20)
sample._ALL_SAMPLES_BYTES = 16 << 20
sources = {f"s{n}": Source(folder, dtype="uint16", end_token=0) for n in range(300)}
corpus = corpus_of(sources, weights=dict.fromkeys(sources, 1))
cap(450)  # All samples take 600 MB, and each of 16 threads has a stack and a source in hand.
corpus = extended(corpus, Stage("transform", lambda: lambda table: table), corpus.options)
assert len(corpus.measured) == 300
""",
    "a document that is too large": """
with gzip.open(folder / "a.txt.gz", "wb", 1) as file:
    for _ in range(400):
        file.write("字".encode() * (2**20 // 3))
cap(700)
try:
    corpus_of(Source(folder, format="text"))
except ValueError as error:
    assert "a.txt.gz" in str(error) and "over 256 MB" in str(error)
else:
    raise AssertionError("it was accepted")
""",
}


@pytest.mark.parametrize("name", UNDER_A_CAP)
@pytest.mark.skipif(sys.platform != "linux", reason="the cap needs Linux")
@pytest.mark.stress
def test_under_a_cap_on_memory(name, tmp_path):
    plain = {
        "ARROW_DEFAULT_MEMORY_POOL": "system",
        "MALLOC_ARENA_MAX": "1",
        "PYTHONPATH": ":".join(sys.path),
    }
    command = [sys.executable, "-c", CAPPED + UNDER_A_CAP[name], tmp_path]
    done = subprocess.run(
        command, env=os.environ | plain, capture_output=True, text=True, check=False
    )
    shutil.rmtree(tmp_path)
    assert done.returncode == 0, done.stderr[-2000:]


def test_a_seek_takes_memory_for_the_index_and_none_for_the_chunks_before_it():
    found = entries("Parquet", files=5000)
    tracemalloc.start()
    try:
        count, chunk = first_chunk(found, 0.95)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (count, len(chunk.sources[0].pieces)) == (50_000, 4)
    assert peak < 130 * 5000 * 40  # Bytes for each row group.
