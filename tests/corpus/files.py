"""Small corpora on disk, and a way to read them with no cluster."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_equal_split.corpus.building import build, extended, index_sources
from ray_equal_split.corpus.chunk.making import make_chunk
from ray_equal_split.corpus.chunk.recipe import Recipe
from ray_equal_split.corpus.options import CorpusOptions
from ray_equal_split.corpus.stream import CorpusStream
from ray_equal_split.text import ExampleTokenizer
from ray_equal_split.text.stage import stage_for


def sequences(first, rows, longest=40, kind=None):
    """Rows with the ids from `first` on. A row's tokens are all its id, up to the type's range."""
    lengths = np.random.default_rng(first).integers(1, longest, rows)
    ids, kind = np.arange(first, first + rows), kind or pa.int32()
    tokens = pa.array(np.repeat(ids, lengths) % 2 ** min(kind.bit_width, 31), kind)
    return pa.table(
        {"id": ids, "input_ids": pa.ListArray.from_arrays(np.r_[0, lengths.cumsum()], tokens)}
    )


def write_source(folder, first, files, rows, group=25, **how):
    folder.mkdir(parents=True)
    for number in range(files):
        table = sequences(first + number * rows, rows, **how)
        pq.write_table(table, folder / f"{number:04}.parquet", row_group_size=group)
    return folder


def corpus_of(sources, **options):
    """What `read_corpus` builds, with all work done in this process."""
    options, indexes = index_sources(CorpusOptions(sources, **{"task_options": None} | options))
    return CorpusStream.of(
        build(options, indexes, Recipe(options.wanted, options.provenance_columns, 1))
    )


def chunks_of(corpus, epoch=0, first=0):
    """Each chunk as one table, or None if it is empty."""
    return [next(make_chunk(corpus.recipe, chunk), None) for chunk in corpus.chunks(epoch, first)]


def rows_of(corpus, epoch=0, first=0):
    return [row for table in chunks_of(corpus, epoch, first) if table for row in table.to_pylist()]


def ids_of(corpus, epoch=0, first=0):
    return [row["id"] for row in rows_of(corpus, epoch, first)]


def tokenized(corpus, tokenizer, **options):
    """The corpus as `tokenize` extends it."""
    step = stage_for(ExampleTokenizer(tokenizer, **options))
    return CorpusStream.of(extended(corpus, step, corpus.options))
