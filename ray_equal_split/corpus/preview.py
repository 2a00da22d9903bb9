"""Samples a few rows when `tokenize` or `pack` is called, so that errors come before the job."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import ray

from .._common.arrow import take_rows
from .chunk.reading import with_provenance
from .chunk.recipe import Recipe
from .formats.sizes import row_sizes
from .index.heads import HEAD_FILES, heads
from .index.source_index import SourceIndex
from .options import CorpusOptions
from .parallel import on_cluster, side_by_side

_ROWS = 256  # Of each source.
_ROWS_PER_COLUMN = 4
_SOURCES_AT_ONCE = 8


class Glimpse(NamedTuple):
    """Some rows of one file."""

    table: pa.Table
    file: str
    rows: np.ndarray | None  # Their numbers in the file, unless a stage may have moved them.

    def place_of(self, row: int) -> str:
        moved = f"{self.file}, after transform"
        return moved if self.rows is None else f"{self.file}: row {self.rows[row]}"


def preview(
    indexes: Sequence[SourceIndex], recipe: Recipe, options: CorpusOptions, longest: bool = False
) -> Iterator[Glimpse]:
    """Rows of each source after the recipe's stages. Any error is left for the job to raise."""
    for start in range(0, len(indexes), _SOURCES_AT_ONCE):
        some = indexes[start : start + _SOURCES_AT_ONCE]
        found = side_by_side(lambda i: list(_glimpses(i, recipe, longest)), some, len(some) == 1)
        glimpses = [glimpse for own in found for glimpse in own]
        if not (recipe.stages and glimpses):
            yield from glimpses
            continue
        with contextlib.suppress(ValueError, ray.exceptions.RayError):
            run = functools.partial(_run_stages, recipe)
            yield from on_cluster(run, [glimpses], options, "Looking at rows", lambda _: ())[0]


def longest_rows(
    indexes: Sequence[SourceIndex], recipe: Recipe, options: CorpusOptions
) -> Iterator[Glimpse]:
    """Like `preview`, for the largest of the first rows of each source."""
    # A transform may need a task's resources, so only our own stages run in this process.
    is_ours = all(stage.by_row for stage in recipe.stages)
    return preview(
        indexes, recipe, options.changed(task_options=None) if is_ours else options, True
    )


def _glimpses(index: SourceIndex, recipe: Recipe, longest: bool) -> Iterator[Glimpse]:
    seen = set[str]()
    for file, numbers, table in heads(index, recipe.wanted):
        first = 0 if file.name in seen else _ROWS // min(HEAD_FILES, len(index.files))
        seen.add(file.name)
        rows = np.sort(row_sizes(table).argsort()[-2:]) if longest else _telling_rows(table, first)
        table = take_rows(table, rows)
        if recipe.provenance:
            table = with_provenance(table, recipe.provenance, index.name, file.name, numbers[rows])
        yield Glimpse(table, file.name, numbers[rows])


def _telling_rows(table: pa.Table, first: int) -> np.ndarray:
    """So many `first` rows, and for each column some rows in which it has a value."""
    rows = [np.arange(min(first, len(table)))]
    for column in table.columns:
        filled = np.flatnonzero(column.is_valid().to_numpy())
        rows.append(filled[:: len(filled) // _ROWS_PER_COLUMN + 1])
    return np.unique(np.concatenate(rows))


def _run_stages(recipe: Recipe, glimpses: list[Glimpse]) -> list[Glimpse]:
    return [
        Glimpse(recipe.run_stages(g.table, "", str, recipe.stages), g.file, None) for g in glimpses
    ]
