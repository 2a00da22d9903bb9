"""One reader for each format. The corpus, the `plan` command and the demo all use them."""

from collections.abc import Iterator

import pyarrow as pa

from .base import ORDER, UNKNOWN, Reader, Survey, Unit, Wanted
from .choice import FORMATS, READERS, SUFFIXES, has_data_suffix, reader_for
from .damage import without_damage
from .parquet import ParquetReader
from .sizes import row_sizes, token_counts
from .storage import UNDECLARED, Declared, File
from .stores import FileError, StorageError
from .types import RowError, concat, conform, merge_schemas

__all__ = [
    "FORMATS",
    "ORDER",
    "READERS",
    "SUFFIXES",
    "UNDECLARED",
    "UNKNOWN",
    "Declared",
    "File",
    "FileError",
    "ParquetReader",
    "Reader",
    "RowError",
    "StorageError",
    "Survey",
    "Unit",
    "Wanted",
    "concat",
    "conform",
    "has_data_suffix",
    "merge_schemas",
    "read_tables",
    "reader_for",
    "row_sizes",
    "token_counts",
    "without_damage",
]


def read_tables(file: File, wanted: Wanted) -> Iterator[pa.Table]:
    """All rows of a file in order, a few megabytes at a time."""
    yield from reader_for(file, wanted).tables()
