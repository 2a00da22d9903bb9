"""Runs a corpus's steps on a seeded sample, to learn each source's columns and tokens."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .._arrow import empty_table, lengths_of
from .._progress import ProgressLine
from .chunk import Recipe, SourceParts
from .formats import merge_schemas, row_sizes, token_counts
from .index import SourceIndex
from .options import CorpusOptions
from .order import Cut, Stretch, random_key
from .parallel import map_on_cluster

_PIECES = 64
_TOKEN_BYTES, _TEXT_BYTES = 64 << 20, 4 << 20  # Of a source. Tokenizing is the slower work.


class Measured(NamedTuple):
    schema: pa.Schema | None  # After the steps.
    tokens: int | None  # In one pass, if the rows have tokens by then.


def measure(index: SourceIndex, recipe: Recipe, options: CorpusOptions) -> Measured:
    has_tokens = token_counts(empty_table(index.schema), options.column) is not None
    if not recipe.steps and (index.counts_tokens or not has_tokens or not options.weights):
        tokens = int(index.sizes.sum()) if index.counts_tokens else None
        return Measured(recipe.before_steps(index.name, index.schema), tokens)
    # Evenly spread over the files, so that a sorted source is sampled in all its parts.
    line = index.line(None)
    if index.units["pieces"].sum() <= _PIECES:
        picks = Counter(line.stretches(0, line.length))
    else:
        offset = random_key(options.seed, index.name, "sample") % line.length
        places = ((offset + i * line.length) // _PIECES for i in range(_PIECES))
        picks = Counter(next(line.stretches(at, at + 1))._replace(cut=None) for at in places)
    jobs = [SourceParts(index.name, index.schema, False, [index.part(pick)]) for pick in picks]
    nbytes = (_TOKEN_BYTES if has_tokens else _TEXT_BYTES) // len(jobs)
    run = functools.partial(_measure_pieces, recipe, nbytes, options.seed)
    progress = ProgressLine(
        f"Sampled {{}} of {len(jobs)} pieces, to count tokens and find columns."
    )
    results = map_on_cluster(run, jobs, options.task_options, progress)

    schemas = [result.schema for result in results if result.schema is not None]
    schema = merge_schemas(schemas) if schemas else None
    if schema is not None and token_counts(empty_table(schema), options.column) is None:
        return Measured(schema, None)
    if len(picks) == index.units["pieces"].sum():
        return Measured(schema, sum(result.tokens or 0 for result in results))
    found = zip(picks.items(), results, strict=True)
    rates = ((result.tokens or 0) * hits / _size(index, pick) for (pick, hits), result in found)
    return Measured(schema, round(line.length * sum(rates) / _PIECES))


def _size(index: SourceIndex, pick: Stretch) -> float:
    unit = index.units[pick.unit]
    return float(unit["tokens" if index.counts_tokens else "nbytes"] / unit["pieces"])


def _measure_pieces(
    recipe: Recipe, nbytes: int, seed: int, jobs: Sequence[SourceParts]
) -> list[Measured]:
    results = []
    for job in jobs:
        table = recipe.read(job)
        sizes = row_sizes(table)
        total = max(1, int(sizes.sum()))
        rows = Cut(0, min(nbytes, total), total, random_key(seed, "sample")).rows(sizes)
        made, tokens = recipe.run_steps(table, job, rows), 0
        if token_counts(made, recipe.wanted.tokens) is not None and len(made):
            tokens = int(lengths_of(made[recipe.wanted.tokens]).sum())
            tokens = tokens * total // int(np.sum(sizes[rows]))
        results.append(Measured(made.schema.remove_metadata() if len(made) else None, tokens))
    return results
