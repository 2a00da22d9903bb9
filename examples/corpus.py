"""Text for the examples: Python's own standard library, or the user's files."""

import ast
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from ray_equal_split.corpus import Wanted, list_files, read_tables
from ray_equal_split.text import NESTED_COLUMNS
from ray_equal_split.text.parse import Parser


def stdlib_functions() -> Iterator[str]:
    """The source of each function and method in the standard library's single-file modules."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        with tokenize.open(path) as file:
            lines = file.readlines()
        for node in ast.walk(ast.parse("".join(lines))):
            if isinstance(node, ast.FunctionDef):
                yield "".join(lines[node.lineno - 1 : node.end_lineno])


def read_examples(path: str, column: str | None) -> Iterator[tuple[str, int, pa.Table]] | None:
    """Tables with their file and first row, if they hold chats, answers or pairs."""
    files, read = list_files([path]).files, Parser(column, {}, (), (), chats=True).columns
    wanted = Wanted(None, column or "input_ids", as_written=read)
    first = next((table for file in files for table in read_tables(file, wanted)), pa.table({}))
    names = {column} if column else set(first.column_names)
    if "input_ids" in names or not names & {*NESTED_COLUMNS, "output", "response", "answer"}:
        return None

    def tables() -> Iterator[tuple[str, int, pa.Table]]:
        for file in files:
            row = 0
            for table in read_tables(file, wanted):
                yield file.name, row, table
                row += len(table)

    return tables()


def read_documents(path: str, column: str | None) -> Iterator[str | list[int]]:
    """The texts or token ids in whatever `read_corpus` takes as a source."""
    for file in list_files([path]).files:
        tables = read_tables(file, Wanted(None, column or "input_ids"))
        for number, row in enumerate(row for table in tables for row in table.to_pylist()):
            try:
                yield _document(row, column)
            except ValueError as error:
                raise ValueError(f"{file.name}, row {number + 1}: {error}") from error


def _document(row: dict[str, Any], column: str | None) -> str | list[int]:
    column = column or ("input_ids" if "input_ids" in row and "text" not in row else "text")
    if column not in row:
        raise ValueError(f"there is no column {column!r}, only {list(row)}; name it with --column")
    value = row[column]
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(type(token) is int and token >= 0 for token in value):
        return value
    raise ValueError(f"column {column!r} holds {value!r:.40}, neither text nor token ids")
