"""Lengths from files, for programs. These were released as `packing.files`."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ..corpus import SUFFIXES, Wanted, list_files, read_tables
from ..packing import PackOptions
from ..packing.arrow import columns
from .rows import Rows

Tokenizer = Callable[[list[str]], list[list[int]]]

FORMATS = SUFFIXES
BATCH_ROWS = 1024  # For one call of the tokenizer.


def find_files(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The local files to read, each folder's in sorted order, and the files passed over."""
    files, passed_over = list_files(list(map(os.fspath, paths)))
    return [Path(file.path) for file in files], [Path(file.path) for file in passed_over]


def read_lengths(path: Path, column: str, tokenizer: Tokenizer | None) -> Iterator[np.ndarray]:
    """The lengths in one file, a batch at a time. With a tokenizer, the column holds text."""
    (file,) = list_files([os.fspath(path)]).files
    if tokenizer is None:
        rows = Rows(PackOptions(1, column), None)
        yield from (sizes["length"].to_numpy() for sizes in rows.sizes(file))
        return
    for table in read_tables(file, Wanted((column,), "")):
        columns.check_present(table.column_names, column)
        for batch in table.to_batches(BATCH_ROWS):
            texts = batch[0].to_pylist()
            # A null stays empty, even where the tokenizer would add a start token.
            tokens = tokenizer([text or "" for text in texts])
            yield np.array([len(ids) for ids in tokens]) * [text is not None for text in texts]
