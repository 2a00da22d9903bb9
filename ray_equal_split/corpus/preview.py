"""A few rows of a corpus at the time of the call, so that a stage can warn before any job runs."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import ray

from .._common.arrow import take_rows
from .._common.progress import ProgressLine
from .chunk import Recipe
from .formats import FileError, without_damage
from .index import SourceIndex
from .options import CorpusOptions
from .parallel import map_on_cluster
from .parts import side_by_side, with_provenance

_FILES, _BYTES, _ROWS = 8, 8 << 20, 256  # Of each source.
_ROWS_PER_COLUMN = 4


def preview(
    indexes: Sequence[SourceIndex], recipe: Recipe, options: CorpusOptions
) -> list[pa.Table]:
    """Rows of each source after the recipe's steps. Any error is left for the job to raise."""
    found = side_by_side(lambda index: list(_heads(index, recipe)), indexes, len(indexes) == 1)
    tables = [table for tables in found for table in tables]
    if not (recipe.steps and tables):
        return tables
    with contextlib.suppress(ValueError, ray.exceptions.RayError):
        run, progress = functools.partial(_run_steps, recipe), ProgressLine("Looked at {} files.")
        return map_on_cluster(run, [tables], options.task_options, progress, lambda _: ())[0]
    return []


def _heads(index: SourceIndex, recipe: Recipe) -> Iterator[pa.Table]:
    files = list(enumerate(index.files))[:: -(-len(index.files) // _FILES)]
    for number, known in files:
        nbytes = 0
        with contextlib.suppress(FileError):
            reader = known.reader(known.file, recipe.wanted)
            units = index.units_of(number)
            for table in (table for unit in units for table in reader.rows(unit, index.schema)):
                table, _ = without_damage(table)
                rows = _telling_rows(table, 0 if nbytes else _ROWS // len(files))
                nbytes, table = nbytes + table.nbytes, take_rows(table, rows)
                if recipe.provenance:
                    table = with_provenance(table, index.name, known.file.name, rows)
                yield table
                if nbytes >= _BYTES // len(files):
                    break


def _telling_rows(table: pa.Table, first: int) -> np.ndarray:
    """So many `first` rows, and for each column some rows in which it has a value."""
    rows = [np.arange(min(first, len(table)))]
    for column in table.columns:
        filled = np.flatnonzero(column.is_valid().to_numpy())
        rows.append(filled[:: len(filled) // _ROWS_PER_COLUMN + 1])
    return np.unique(np.concatenate(rows))


def _run_steps(recipe: Recipe, jobs: Sequence[list[pa.Table]]) -> list[list[pa.Table]]:
    return [[recipe.run_steps(table, "", str, recipe.steps) for table in job] for job in jobs]
