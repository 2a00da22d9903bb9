"""A few rows of a corpus at the time of the call, so that a stage can refuse them before a job."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import ray

from .._common.arrow import take_rows
from .._common.progress import ProgressLine
from .chunk import Recipe
from .formats import File, FileError, Wanted, without_damage
from .index import SourceIndex
from .options import CorpusOptions
from .parallel import map_on_cluster
from .parts import side_by_side, with_provenance

_FILES, _BYTES, _ROWS = 8, 8 << 20, 256  # Of each source.
_ROWS_PER_COLUMN = 4
_SOURCES_AT_ONCE = 8
_ROW = "__row__"


class Glimpse(NamedTuple):
    """Some rows of one file."""

    table: pa.Table
    file: str
    rows: np.ndarray | None  # Their numbers in the file, unless a step may have moved them.

    def place_of(self, row: int) -> str:
        moved = f"{self.file}, after transform"
        return moved if self.rows is None else f"{self.file}: row {self.rows[row]}"


def preview(
    indexes: Sequence[SourceIndex], recipe: Recipe, options: CorpusOptions
) -> Iterator[Glimpse]:
    """Rows of each source after the recipe's steps. Any error is left for the job to raise."""
    for start in range(0, len(indexes), _SOURCES_AT_ONCE):
        some = indexes[start : start + _SOURCES_AT_ONCE]
        found = side_by_side(lambda index: list(_glimpses(index, recipe)), some, len(some) == 1)
        glimpses = [glimpse for own in found for glimpse in own]
        if not (recipe.steps and glimpses):
            yield from glimpses
            continue
        with contextlib.suppress(ValueError, ray.exceptions.RayError):
            run, progress = (
                functools.partial(_run_steps, recipe),
                ProgressLine("Looked at {} files."),
            )
            yield from map_on_cluster(
                run, [glimpses], options.task_options, progress, lambda _: ()
            )[0]


def heads(
    index: SourceIndex, wanted: Wanted, files: Sequence[int] | None = None
) -> Iterator[tuple[File, np.ndarray, pa.Table]]:
    """The first sound rows of some `files`, with their numbers. By default, evenly spread ones."""
    files = files or range(0, len(index.files), -(-len(index.files) // _FILES))
    for number in files:
        known, nbytes, first = index.files[number], 0, 0
        with contextlib.suppress(FileError):
            reader = known.reader(known.file, wanted)
            reader.notes, units = known.notes, index.units_of(number)
            for table in (table for unit in units for table in reader.rows(unit, index.schema)):
                numbered = table.append_column(_ROW, [np.arange(first, first + len(table))])
                sound, _ = without_damage(numbered)
                yield known.file, sound[_ROW].to_numpy(), sound.drop_columns([_ROW])
                nbytes, first = nbytes + table.nbytes, first + len(table)
                if nbytes >= _BYTES // len(files):
                    break


def _glimpses(index: SourceIndex, recipe: Recipe) -> Iterator[Glimpse]:
    seen = set[str]()
    for file, numbers, table in heads(index, recipe.wanted):
        first = 0 if file.name in seen else _ROWS // min(_FILES, len(index.files))
        seen.add(file.name)
        rows = _telling_rows(table, first)
        table = take_rows(table, rows)
        if recipe.provenance:
            table = with_provenance(table, index.name, file.name, numbers[rows])
        yield Glimpse(table, file.name, numbers[rows])


def _telling_rows(table: pa.Table, first: int) -> np.ndarray:
    """So many `first` rows, and for each column some rows in which it has a value."""
    rows = [np.arange(min(first, len(table)))]
    for column in table.columns:
        filled = np.flatnonzero(column.is_valid().to_numpy())
        rows.append(filled[:: len(filled) // _ROWS_PER_COLUMN + 1])
    return np.unique(np.concatenate(rows))


def _run_steps(recipe: Recipe, jobs: Sequence[list[Glimpse]]) -> list[list[Glimpse]]:
    def made(glimpse: Glimpse) -> Glimpse:
        return Glimpse(recipe.run_steps(glimpse.table, "", str, recipe.steps), glimpse.file, None)

    return [list(map(made, job)) for job in jobs]
