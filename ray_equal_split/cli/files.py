"""Reads the length of each sequence from files, without a cluster."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from .._arrow import is_list, lengths_of, values_of
from ..corpus import SUFFIXES, File, Wanted, list_files, read_tables
from ..packing.arrow import columns

Tokenizer = Callable[[list[str]], list[list[int]]]

FORMATS = SUFFIXES
BATCH_ROWS = 1024  # For one call of the tokenizer.


def find_files(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The local files to read, each folder's in sorted order, and the files passed over."""
    files, passed_over = list_files(list(map(os.fspath, paths)))
    return [Path(file.path) for file in files], [Path(file.path) for file in passed_over]


def read_lengths(
    path: Path | File, column: str, tokenizer: Tokenizer | None
) -> Iterator[np.ndarray]:
    """The lengths in one file, a batch at a time. With a tokenizer, the column holds text."""
    (file,) = [path] if isinstance(path, File) else list_files([os.fspath(path)]).files
    found = rows = 0
    try:
        wanted = Wanted((column, columns.SEQ_LENGTHS, columns.SEQ_ALIGN), column)
        for table in read_tables(file, wanted):
            columns.check_unpacked(table.column_names)
            rows, found = rows + len(table), found + (column in table.column_names)
            if column not in table.column_names:  # JSON rows that lack the key are empty.
                yield np.zeros(len(table), np.int64)
            elif tokenizer:
                yield from _text_lengths(table[column], column, tokenizer)
            else:
                yield _token_lengths(table, column)
        if rows and not found:
            names = next(read_tables(file, Wanted(None, column))).column_names
            raise ValueError(
                f"there is no column {column!r}, only {names}; name it with --column, and for text "
                "pass --tokenizer"
            )
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file.name}: {str(error).removeprefix(f'{file.name}: ')}") from error


def _token_lengths(table: pa.Table, column: str) -> np.ndarray:
    if not is_list(table[column].type) and (values := table[column].drop_null()):
        if isinstance(value := values[0].as_py(), str):
            raise ValueError(f"column {column!r} holds text; pass --tokenizer")
        raise ValueError(f"column {column!r} holds {value!r:.40}, not a list of token ids")
    tokens = columns.tokens_of(table, column)
    columns.check_tokens(values_of(tokens), column)
    return lengths_of(tokens)


def _text_lengths(
    texts: pa.ChunkedArray, column: str, tokenizer: Tokenizer
) -> Iterator[np.ndarray]:
    for start in range(0, len(texts), BATCH_ROWS):
        batch = texts[start : start + BATCH_ROWS].to_pylist()
        for value in batch:
            if not isinstance(value, str | None):
                raise ValueError(
                    f"--tokenizer needs text, but column {column!r} holds {value!r:.40}"
                )
        # A null stays empty, even where the tokenizer would add a start token.
        tokens = tokenizer([text or "" for text in batch])
        yield np.array([len(ids) for ids in tokens]) * [text is not None for text in batch]
