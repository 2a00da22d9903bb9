"""Reads the first rows of a source's files, so that bad data is refused before training starts."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ..._common.runs import ceil_div
from ..files.file import File
from ..files.stores import FileError
from ..formats.base import Wanted
from ..formats.damage import sound_rows, without_damage
from .source_index import SourceIndex

HEAD_FILES, _BYTES = 8, 8 << 20  # Of each source.


def heads(
    index: SourceIndex, wanted: Wanted, files: Sequence[int] | None = None
) -> Iterator[tuple[File, np.ndarray, pa.Table]]:
    """The first sound rows of some `files`, with their numbers. By default, evenly spread ones."""
    files = files or range(0, len(index.files), ceil_div(len(index.files), HEAD_FILES))
    for number in files:
        known, nbytes, first = index.files[number], 0, 0
        with contextlib.suppress(FileError):
            reader = known.reader(known.file, wanted)
            reader.notes, units = known.notes, index.units_of(number)
            for table in (table for unit in units for table in reader.rows(unit, index.schema)):
                yield known.file, first + sound_rows(table), without_damage(table)[0]
                nbytes, first = nbytes + table.nbytes, first + len(table)
                if nbytes >= _BYTES // len(files):
                    break
