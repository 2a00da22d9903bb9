"""CSV with a header. Python's reader serves here: Arrow's takes an unclosed quote for a cell."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from .base import Reader, Survey, Unit
from .json_rows import LineError, table_of
from .text import BATCH_CHARS, open_text
from .types import holds_ids

_DELIMITERS = ",;\t|"
_INTEGER = r"-?(0|[1-9]\d{0,17})"  # A leading zero, or more digits, makes it a code.
_PATTERNS = {
    pa.int64(): rf"^{_INTEGER}(\.0+)?$",
    pa.float64(): rf"^{_INTEGER}(\.\d+)?([eE][-+]?\d{{1,2}})?$",
    pa.bool_(): r"^(?i:true|false)$",
}
_NUMBERS = re.compile(r"\s*[\[(]?[-+\d\s,.eE]*[\])]?\s*")


class CsvReader(Reader):
    """Cells are text until the whole source has shown what type their column has."""

    def survey(self) -> Survey:
        return self._survey_whole((_typed(table, None), size) for table, size in self._texts())

    def tables(self) -> Iterator[pa.Table]:
        return (table for table, _ in self._texts() if len(table))

    def batches(self, unit: Unit, schema: pa.Schema) -> Iterator[pa.Table]:
        return (_typed(table, schema) for table in self.tables())

    def _texts(self) -> Iterator[tuple[pa.Table, int]]:
        with open_text(self.file) as text:
            rows, lines, size = [], [], 0
            try:
                for line, row in _records(text, self.file.path):
                    size += sum(map(len, row.values())) + len(row)
                    rows.append({name: self._cell(name, cell) for name, cell in row.items()})
                    lines.append(line)
                    if size >= BATCH_CHARS:
                        yield table_of(rows, lines, self.wanted), size
                        rows, lines, size = [], [], 0
                yield table_of(rows, lines, self.wanted), size
            except LineError as error:
                raise ValueError(f"line {error.line}: {error}") from None

    def _cell(self, name: str, cell: str) -> Any:
        """Token ids come as [1, 2], as NumPy's [1 2], or bare. Other cells stay text."""
        if not (holds_ids(name, self.wanted.tokens) and _NUMBERS.fullmatch(cell)):
            return cell
        if not cell.strip():
            return None
        if name != self.wanted.tokens and not re.search(r"[\[(,]|\d\s+-?\d", cell):
            return cell  # One number, such as a class label.
        numbers = re.sub(r"\.(?!\d)", "", cell).strip().strip("[]()").replace(",", " ").split()
        try:
            return json.loads(f"[{','.join(numbers)}]") if "..." not in cell else cell
        except json.JSONDecodeError:
            return cell


def _records(text: io.TextIOBase, path: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row by column name, with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    skipped, first = 0, text.readline()
    while first and not first.strip():
        skipped, first = skipped + 1, text.readline()
    if declared := re.fullmatch(r"sep=(.)[\r\n]*", first):
        skipped, first, delimiter = skipped + 1, text.readline(), declared[1]
    else:
        unquoted = re.sub(r'"[^"]*"', "", first)
        delimiter = "\t" if ".tsv" in path.lower()[-9:] else max(_DELIMITERS, key=unquoted.count)
    reader = csv.reader(itertools.chain([first], text), delimiter=delimiter, strict=True)
    line, names = skipped + 1, None
    try:
        for cells in reader:
            if names is None:
                names = _header(line, cells)
            elif not "".join(cells).strip():
                pass  # A blank line, or one of nothing but delimiters, as spreadsheets leave.
            elif len(cells) == len(names):
                named = zip(names, cells, strict=True)
                yield (
                    line,
                    {
                        name or f"column_{i}": cell
                        for i, (name, cell) in enumerate(named)
                        if name or cell
                    },
                )
            else:
                raise LineError(
                    line,
                    f"the row has {len(cells)} cells between {delimiter!r}, and the first line "
                    f"names {len(names)} columns; the header must come first, and a cell that "
                    f"holds {delimiter!r} needs quotes",
                )
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise LineError(line, f"not CSV ({error}); look for a stray quote") from None


def _header(line: int, cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    given = list(filter(None, names))
    if len(given) < len(names) - len(given):
        raise LineError(line, f"most columns have no name: {names}; the header must come first")
    if len(set(given)) < len(given):
        raise LineError(line, f"some columns share a name: {names}")
    return names


def _typed(table: pa.Table, schema: pa.Schema | None) -> pa.Table:
    """The text columns with their types in `schema`, or else with the narrowest that fit."""
    for place, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if column.type != pa.string():
            continue
        trimmed = pc.utf8_trim_whitespace(column)
        cells = pc.if_else(pc.equal(trimmed, ""), None, trimmed)
        kind = schema.field(name).type if schema else _narrowest(cells)
        if pa.types.is_null(kind):
            column = pa.nulls(len(column))
        elif pa.types.is_primitive(kind):
            whole = pc.replace_substring_regex(cells, r"\.0+$", "")
            column = whole.cast(kind)
        table = table.set_column(place, name, column)
    return table


def _narrowest(cells: pa.ChunkedArray) -> pa.DataType:
    if cells.null_count == len(cells):
        return pa.null()
    fitting = (
        k for k, form in _PATTERNS.items() if pc.all(pc.match_substring_regex(cells, form)).as_py()
    )
    return next(fitting, pa.string())
