"""Memory, for one task and for a large index. No cluster."""

import tracemalloc
from dataclasses import replace

import pyarrow as pa
import pytest

from ray_equal_split import Packer
from ray_equal_split.corpus import Ending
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
    ending = Ending("pack", lambda *rows: (packs for packs, _ in packer.windows(*rows)), {})
    recipe = replace(corpus.recipe, ending=ending if packed else None)
    usual = pa.default_memory_pool()
    POOLS.append(pa.proxy_memory_pool(usual))
    pa.set_memory_pool(POOLS[-1])
    try:
        assert all(sum(map(len, recipe.make(chunk))) for chunk in corpus.chunks(0, 5))
    finally:
        pa.set_memory_pool(usual)
    assert CHUNK < POOLS[-1].max_memory() < 3 * CHUNK


def test_a_seek_takes_memory_for_the_index_and_none_for_the_chunks_before_it():
    found = entries("Parquet", files=5000)
    tracemalloc.start()
    try:
        count, chunk = first_chunk(found, 0.95)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (count, len(chunk.sources[0].parts)) == (50_000, 4)
    assert peak < 130 * 5000 * 40  # Bytes for each row group.
