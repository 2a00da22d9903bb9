"""Text for the examples: Python's own standard library, or the user's files."""

import ast
import io
import json
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from ray_equal_split.packing.files import find_files

_BLANK = object()


def stdlib_functions() -> Iterator[str]:
    """The source of each function and method in the standard library's single-file modules."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        with tokenize.open(path) as file:
            lines = file.readlines()
        for node in ast.walk(ast.parse("".join(lines))):
            if isinstance(node, ast.FunctionDef):
                yield "".join(lines[node.lineno - 1 : node.end_lineno])


def read_documents(path: Path, column: str | None) -> Iterator[str | list[int]]:
    """The texts or token ids in a Parquet or JSON Lines file, or in a folder of them."""
    for file in find_files([path])[0]:
        done = 0
        try:
            for row in _rows(file):
                if row is not _BLANK:
                    yield _document(row, column)
                done += 1
        except (OSError, ValueError, pa.ArrowException) as error:
            raise ValueError(f"{file}, row {done + 1}: {error}") from error


def _rows(file: Path) -> Iterator[Any]:
    """Each row of the file. Blank lines count, so that rows are numbered as lines are."""
    with io.BufferedReader(pa.input_stream(file)) as stream:  # Decompresses by the suffix.
        if stream.peek(4).startswith(b"PAR1"):
            for batch in pq.ParquetFile(file).iter_batches(1024):
                yield from batch.to_pylist()
            return
        for line in stream:
            try:
                text = line.decode("utf-8-sig").strip()
                yield json.loads(text) if text else _BLANK
            except UnicodeDecodeError:
                raise ValueError("neither Parquet nor UTF-8 text; save it as UTF-8") from None
            except json.JSONDecodeError as error:
                raise ValueError(f"not JSON Lines, with one object a line ({error.msg})") from None


def _document(row: Any, column: str | None) -> str | list[int]:
    if not isinstance(row, dict):
        raise ValueError("not JSON Lines, with one object a line")
    column = column or ("input_ids" if "input_ids" in row and "text" not in row else "text")
    if column not in row:
        raise ValueError(f"there is no column {column!r}, only {list(row)}; name it with --column")
    value = row[column]
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(type(token) is int and token >= 0 for token in value):
        return value
    raise ValueError(f"column {column!r} holds {value!r:.40}, neither text nor token ids")
