"""One reader for each format. The corpus, the `plan` command and the demo all use them."""

import warnings
from collections.abc import Iterator
from pathlib import PurePosixPath

import pyarrow as pa

from .base import ORDER, UNKNOWN, Reader, Survey, Unit, Wanted
from .csv import CsvReader
from .damage import without_damage
from .ipc import IpcReader
from .json import JsonLinesReader, JsonStreamReader
from .parquet import ParquetReader
from .sizes import row_sizes, token_counts
from .storage import File, FileError, StorageError
from .text import COMPRESSED, is_plain_lines
from .types import RowError, concat, conform, merge_schemas

__all__ = [
    "ORDER",
    "READERS",
    "SUFFIXES",
    "UNKNOWN",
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

_BY_SUFFIX: dict[str, type[Reader] | None] = {
    **dict.fromkeys((".parquet", ".pq"), ParquetReader),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), IpcReader),
    **dict.fromkeys((".csv", ".tsv"), CsvReader),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), None),  # These say little about the layout.
}
SUFFIXES = set(_BY_SUFFIX)
READERS = ParquetReader, IpcReader, CsvReader, JsonLinesReader, JsonStreamReader


def _suffix(path: str) -> str:
    name = PurePosixPath(path.lower())
    return (PurePosixPath(name.stem) if name.suffix in COMPRESSED else name).suffix


def has_data_suffix(path: str) -> bool:
    return _suffix(path) in SUFFIXES


def reader_for(file: File, wanted: Wanted) -> Reader:
    """The reader that the file's name calls for, or else its first bytes."""
    if kind := _BY_SUFFIX.get(_suffix(file.name)):
        return kind(file, wanted)
    with file.open() as raw:
        head = raw.read(4096)
    if head.startswith(b"PAR1"):
        return ParquetReader(file, wanted)
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return IpcReader(file, wanted)
    return (JsonLinesReader if is_plain_lines(file, head) else JsonStreamReader)(file, wanted)


def read_tables(file: File, wanted: Wanted) -> Iterator[pa.Table]:
    """All rows of a file in order, a few megabytes at a time."""
    reader = reader_for(file, wanted)
    yield from reader.tables()
    for text in reader.doubts:
        warnings.warn(text, stacklevel=2)
