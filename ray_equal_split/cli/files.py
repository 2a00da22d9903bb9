"""Reads the length of each sequence from Parquet and JSON Lines files, without a cluster."""

import codecs
import io
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .._arrow import lengths_of, values_of
from ..packing.arrow import columns

Tokenizer = Callable[[list[str]], list[list[int]]]

FORMATS = {".parquet", ".pq", ".jsonl", ".ndjson", ".json"}
BATCH_ROWS = 1024


def find_files(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The files to read, each folder's in sorted order, and the files passed over."""
    found, passed_over = [], []
    for path in paths:
        if not path.exists():
            raise ValueError(f"{path}: no such file or folder")
        if path.is_file():
            found.append(path)
            continue
        if not path.is_dir():
            raise ValueError(f"{path}: a pipe or device cannot be read; save the data to a file")
        visible = [
            file
            for file in sorted(path.rglob("*"), key=str)
            if file.is_file() and not any(p[0] in "._" for p in file.relative_to(path).parts)
        ]
        data = [file for file in visible if FORMATS.intersection(file.suffixes[-2:])]
        if not data:
            raise ValueError(f"{path}: the folder has no Parquet or JSON Lines files")
        found += data
        passed_over += sorted(set(visible) - set(data))
    return found, passed_over


def read_lengths(path: Path, column: str, tokenizer: Tokenizer | None) -> Iterator[np.ndarray]:
    """The lengths in one file, a batch at a time. With a tokenizer, the column holds text."""
    try:
        with path.open("rb") as file:
            read = _parquet if file.read(4) == b"PAR1" or path.suffix == ".parquet" else _json_lines
        for values in read(path, column, tokenizer is not None):
            if tokenizer is None:
                yield values
            else:
                # A null stays empty, even where the tokenizer would add a start token.
                tokens = tokenizer([text or "" for text in values])
                yield np.array([len(ids) for ids in tokens]) * [v is not None for v in values]
    except (OSError, TypeError, ValueError, pa.ArrowException) as error:
        raise ValueError(f"{path}: {error}") from error


def _parquet(path: Path, column: str, text: bool) -> Iterator[Any]:
    """Batches of texts, or else of lengths."""
    with pq.ParquetFile(path) as file:
        _check_names(file.schema_arrow.names, column)
        for batch in file.iter_batches(BATCH_ROWS, columns=[column]):
            _check_value(next((v.as_py() for v in batch[0] if v.is_valid), None), column, text)
            if text:
                yield batch[0].to_pylist()
            else:
                tokens = columns.tokens_of(pa.table(batch), column)
                columns.check_no_null(values_of(tokens), column)
                yield lengths_of(tokens)


def _json_lines(path: Path, column: str, text: bool) -> Iterator[Any]:
    """Batches of texts, or else of lengths."""
    values = _json_values(path, column, text)
    while batch := list(itertools.islice(values, BATCH_ROWS)):
        yield batch if text else np.array([len(tokens or ()) for tokens in batch])


def _json_values(path: Path, column: str, text: bool) -> Iterator[Any]:
    stream = io.BufferedReader(pa.input_stream(path))  # Decompresses by the file's suffix.
    utf16 = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with io.TextIOWrapper(stream, "utf-16" if utf16 else "utf-8", "surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            # Files that were joined end to end have a byte-order mark in the middle too.
            if line := line.lstrip("\ufeff").strip():
                try:
                    yield _json_value(line, column, text)
                except ValueError as error:
                    raise ValueError(f"line {number}: {error}") from error


def _json_value(line: str, column: str, text: bool) -> Any:
    try:
        line.encode()
        row = json.loads(line)
    except UnicodeEncodeError:
        raise ValueError("the text is not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not JSON Lines, with one whole object a line ({error.msg}: character {error.pos + 1})"
        ) from None
    if not isinstance(row, dict):
        raise ValueError("not JSON Lines, with one object a line")
    _check_names(list(row), column)
    _check_value(row[column], column, text)
    return row[column]


def _check_names(names: list[str], column: str) -> None:
    if column not in names:
        raise ValueError(
            f"there is no column {column!r}, only {names}; name it with --column, and for text "
            "pass --tokenizer"
        )
    columns.check_unpacked(names)


def _check_value(value: object, column: str, text: bool) -> None:
    if value is None or (text and isinstance(value, str)):
        return
    if text:
        raise ValueError(f"--tokenizer needs text, but column {column!r} holds {value!r:.40}")
    if isinstance(value, str):
        raise ValueError(f"column {column!r} holds text; pass --tokenizer")
    if not isinstance(value, list):
        raise ValueError(f"column {column!r} holds {value!r:.40}, not a list of token ids")
    if set(map(type, value)) - {int}:
        token = next(token for token in value if type(token) is not int)
        raise ValueError(f"column {column!r} has a token that is no integer: {token!r:.40}")
