"""Reads CSV with a header. It uses Python's reader, since Arrow's accepts an unclosed quote."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..files.file import File
from ..rules import Rules
from . import limits
from .csv_dialect import delimiter_of, escapes_as_spark, title_lines, with_doubled_quotes
from .damage import DAMAGE
from .json import in_batches
from .json_columns import Row
from .json_rows import TableMaker
from .text import read_line
from .text_reader import NO_SCHEMA, SizedTables, StreamReader
from .types import holds_ids

_HEAD_CHARS = 1 << 22  # They show how the file is written.
_INTEGER = r"-?(0|[1-9]\d{0,17})"  # A leading zero, or more digits, makes it a code.
_PATTERNS = {
    pa.int64(): rf"^{_INTEGER}(\.0+)?$",
    pa.float64(): rf"^{_INTEGER}(\.\d+)?([eE][-+]?\d{{1,2}})?$",
    pa.bool_(): r"^(?i:true|false)$",
}
_NUMBERS = re.compile(r"\s*[\[(]?[-+\d\s,.eE]*[\])]?\s*")


class CsvReader(StreamReader):
    """Reads CSV or TSV. Cells stay text until the whole source has shown their column's type."""

    def _streamed(self, schema: pa.Schema) -> SizedTables:
        return ((self._typed(table, schema), size) for table, size in super()._streamed(NO_SCHEMA))

    def _read(self, text: io.TextIOBase, maker: TableMaker) -> SizedTables:
        rows = _Records(text, self.file, maker, self.wanted.rules)
        return in_batches(map(self._sized, rows), maker)

    def _sized(self, row: Row) -> tuple[Row, int]:
        values = {name: self._cell(name, cell) for name, cell in row.values.items()}
        return row._replace(values=values), sum(map(len, row.values.values())) + len(values)

    def _typed(self, table: pa.Table, schema: pa.Schema) -> pa.Table:
        """The text columns with their types in `schema`, or else with the narrowest that fit."""
        for place, name in enumerate(table.column_names):
            if (column := table[name]).type != pa.string() or name == DAMAGE:
                continue
            trimmed = pc.utf8_trim_whitespace(column)
            cells = pc.if_else(pc.equal(trimmed, ""), None, trimmed)
            kind = schema.field(name).type if schema else _narrowest(cells)
            if kind == pa.float64() and _would_round(cells):
                continue
            if pa.types.is_null(kind):
                typed = pa.nulls(len(column))
            elif pa.types.is_primitive(kind):
                typed = pc.replace_substring_regex(cells, r"\.0+$", "").cast(kind)
            else:
                continue
            is_exact = pa.types.is_integer(kind) and typed.cast(pa.string()).equals(column)
            if self.wanted.is_as_written(name) and not is_exact:
                self._makers[-1].is_typical = False
            else:
                table = table.set_column(place, name, typed)
        return table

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


class _Records:
    """The rows of a file, each with its cells by column name and the line that it starts on."""

    def __init__(self, text: io.TextIOBase, file: File, maker: TableMaker, rules: Rules) -> None:
        self._text, self._file, self._maker, self._rules = text, file, maker, rules
        self._read = 0  # Lines so far.
        self._line = self._size = 0  # The first line of the row under way, and its bytes so far.

    def __iter__(self) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
        (top, all_lines), is_tsv = _look_ahead(self._text), ".tsv" in self._file.name.lower()[-9:]
        lines = itertools.islice(self._counted(all_lines), title_lines(top, is_tsv), None)
        rest: Iterator[str] = itertools.dropwhile(lambda line: not line.strip(), lines)
        first = next(rest, "")
        delimiter = delimiter_of(first, is_tsv)
        if declared := re.fullmatch(r"sep=(.)[\r\n]*", first):
            first, delimiter = next(rest, ""), declared[1]
        if escapes_as_spark(top, delimiter):
            rest = with_doubled_quotes(rest)
        self._line = self._read - 1
        # A header that is typed as "a, b" says that such a space is no part of a cell.
        is_spaced = 0 < first.count(f"{delimiter} ") == first.count(delimiter)
        reader = csv.reader(
            itertools.chain([first], rest),
            delimiter=delimiter,
            skipinitialspace=is_spaced and self._rules.trims_spaces,
            strict=True,
        )
        names: list[str] | None = None
        while True:
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                cause = f"not CSV up to line {self._read} ({error}); look for a stray quote"
                if names is None:
                    raise self._maker.refused(self._line, cause) from None
                yield self._maker.damaged(self._line, cause)
            else:
                if names is None:
                    names = self._header(cells)
                elif "".join(cells).strip():  # Spreadsheets leave lines of nothing but delimiters.
                    yield self._row(names, cells, delimiter)
            self._line, self._size = self._read, 0

    def _counted(self, lines: Iterator[str | None]) -> Iterator[str]:
        for line in lines:
            self._read += 1
            self._size += limits.bytes_in(line or "")
            if line is None or self._size > limits.MOST_ROW_BYTES:
                raise self._maker.refused(self._line, limits.too_long())
            yield line

    def _header(self, cells: list[str]) -> list[str]:
        names = [cell.strip() for cell in cells]
        given = list(filter(None, names))
        if len(given) < len(names) - len(given):
            cause = f"most columns have no name: {names}; the header must come first"
            raise self._maker.refused(self._line, cause)
        if len(set(given)) < len(given):
            raise self._maker.refused(self._line, f"some columns share a name: {names}")
        return names

    def _row(self, names: list[str], cells: list[str], delimiter: str) -> Row:
        if len(cells) != len(names):
            return self._maker.damaged(
                self._line,
                f"the row has {len(cells)} cells between {delimiter!r}, and the first line names "
                f"{len(names)} columns; the header must come first, and a cell that holds "
                f"{delimiter!r} needs quotes",
            )
        if delimiter == "\t" and self._read > self._line + 1 and not self._file.declared.format:
            self._check_quotes(cells)
        if not names[-1] and cells[-1]:
            raise self._maker.refused(
                self._line,
                f"the last column has a value, and no name among {names}. If the first line is a "
                "title, remove it: the header must come first. Or else give that column a name",
            )
        named = enumerate(zip(names, cells, strict=True))
        values = {name or f"column_{i}": cell for i, (name, cell) in named if name or cell}
        return Row(self._line, values)

    def _check_quotes(self, cells: list[str]) -> None:
        """Most TSV has no quoting, so a quote that spans what looks like whole rows may be text."""
        lines = "\t".join(cells).splitlines()
        if all(line.count("\t") == len(cells) - 1 for line in lines if line):
            raise self._maker.refused(
                self._line,
                f"a quote opens here and closes in line {self._read}, and each of these lines "
                "could be a row. If they are separate rows, save the file as JSON Lines, or put "
                "the cells that hold a quote in quotes. If they are one row, read the file as "
                f"Source({self._file.name!r}, format='csv')",
            )


def _look_ahead(text: io.TextIOBase) -> tuple[list[str], Iterator[str | None]]:
    """The first lines, and all lines. None stands for one that is over the limit.

    If the stream breaks among the first lines, that is raised only after those before the break.
    """
    lines, head, size, failure = iter(lambda: read_line(text), ""), [], 0, None
    try:
        for line in lines:
            head.append(line)
            if line is None or (size := size + len(line)) >= _HEAD_CHARS:
                break
    except Exception as error:
        failure = error

    def all_lines() -> Iterator[str | None]:
        yield from head
        if failure:
            raise failure
        yield from lines

    return [line for line in head if line], all_lines()


def _would_round(cells: pa.ChunkedArray) -> bool:
    """Whether some cell is a whole number that no float holds."""
    long = cells.filter(pc.match_substring_regex(cells, r"^-?\d{16,}(\.0+)?$")).to_pylist()
    return any(float(cell) != int(cell.partition(".")[0]) for cell in long)


def _narrowest(cells: pa.ChunkedArray) -> pa.DataType:
    if cells.null_count == len(cells):
        return pa.null()
    fitting = (
        k for k, form in _PATTERNS.items() if pc.all(pc.match_substring_regex(cells, form)).as_py()
    )
    return next(fitting, pa.string())
