"""JSON Lines that can be read by byte ranges, and JSON that has to be read from its start."""

import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from .base import UNKNOWN, Reader, Survey, Unit, Wanted
from .json_rows import LineError, parse_lines, stripped, table_of
from .text import BATCH_CHARS, count_lines, has_value_per_line, open_text

_HEAD_BYTES = 1 << 16  # Of a large file, the index reads only these, for its columns.
_PIECES_PER_CHUNK = 32
_LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 1 << 10, 1 << 26
_LINE_END = re.compile(rb"[\r\n]")
_SPACE = re.compile(r"[\s\ufeff]*")


class JsonLinesReader(Reader):
    """A piece is a range of bytes, and holds the lines that start in it."""

    seeks_within_units = True

    def survey(self) -> Survey:
        size = self.file.size
        if self.file.content is None and size > _HEAD_BYTES:
            return Survey(self._parse(0, _HEAD_BYTES).schema, [Unit(0, 0, UNKNOWN, size, UNKNOWN)])
        schema, units = self._survey_whole((table, 0) for table in self.tables())
        return Survey(schema, [unit._replace(nbytes=size) for unit in units])

    def tables(self) -> Iterator[pa.Table]:
        for start in range(0, self.file.size, BATCH_CHARS):
            if len(table := self._parse(start, start + BATCH_CHARS)):
                yield table

    def batches(self, unit: Unit, schema: pa.Schema) -> Iterator[pa.Table]:
        return self.tables()

    def count_pieces(self, unit: Unit, chunk_bytes: int) -> int:
        size = min(max(chunk_bytes // _PIECES_PER_CHUNK, _LEAST_PIECE_BYTES), _MOST_PIECE_BYTES)
        return -(-unit.nbytes // size)

    def first_rows(self, count: int) -> Sequence[int]:
        texts = (self._lines(*self._range(piece, count))[1] for piece in range(count - 1))
        rows = (sum(1 for line in text.splitlines() if stripped(line)) for text in texts)
        return list(itertools.accumulate(rows, initial=0))

    def pieces(
        self, unit: Unit, count: int, wanted: Sequence[int], schema: pa.Schema
    ) -> Iterator[pa.Table]:
        return (self._parse(*self._range(piece, count)) for piece in wanted)

    def _range(self, piece: int, count: int) -> tuple[int, int]:
        return self.file.size * piece // count, self.file.size * (piece + 1) // count

    def _lines(self, start: int, stop: int) -> tuple[int, bytes]:
        """The lines that start in this range of bytes, and where the first one does."""
        with self.file.reporting(), self.file.open() as raw:
            raw.seek(max(0, start - 1))
            text = raw.read(stop - max(0, start - 1))
            if start:
                if not (end := _LINE_END.search(text, 0, len(text) - 1)):
                    return stop, b""
                text, start = text[end.end() :], start - 1 + end.end()
            parts, size = [text], max(256, len(text) // 64)
            while parts[-1] and not parts[-1].endswith((b"\r", b"\n")):
                more, size = raw.read(size), 2 * size
                parts.append(more[: end.end()] if (end := _LINE_END.search(more)) else more)
            return start, b"".join(parts)

    def _parse(self, start: int, stop: int) -> pa.Table:
        start, text = self._lines(start, stop)
        with self.file.reporting():
            try:
                return parse_lines(text, self.wanted)
            except LineError as error:
                line = 1 + self._lines_before(start) + error.line
                raise ValueError(f"line {line}: {error}") from None

    def _lines_before(self, offset: int) -> int:
        """The number of the line that holds `offset`. Only an error is worth this much reading."""
        lines, last = 0, ""
        with self.file.open() as raw:
            for start in range(0, offset, BATCH_CHARS):
                text = raw.read(min(BATCH_CHARS, offset - start)).decode("latin-1")
                lines, last = lines + count_lines(last + text) - count_lines(last), text[-1]
            return lines - (last == "\r" and raw.read(1) == b"\n")


class JsonStreamReader(Reader):
    """Compressed or UTF-16 JSON Lines, an array of objects, or objects over several lines."""

    def survey(self) -> Survey:
        return self._survey_whole(self._sized_tables())

    def tables(self) -> Iterator[pa.Table]:
        return (table for table, _ in self._sized_tables() if len(table))

    def batches(self, unit: Unit, schema: pa.Schema) -> Iterator[pa.Table]:
        return self.tables()

    def _sized_tables(self) -> Iterator[tuple[pa.Table, int]]:
        with open_text(self.file) as text:
            head = text.read(4096)
            read = _by_lines if has_value_per_line(head) else _by_values
            try:
                yield from read(head, text, self.wanted)
            except LineError as error:
                raise ValueError(f"line {1 + error.line}: {error}") from None


def _by_lines(head: str, text: io.TextIOBase, wanted: Wanted) -> Iterator[tuple[pa.Table, int]]:
    done = 0
    while block := head + text.read(BATCH_CHARS) + text.readline():
        content = block.encode(errors="surrogateescape")
        try:
            yield parse_lines(content, wanted), len(content)
        except LineError as error:
            raise LineError(done + error.line, str(error)) from None
        head, done = "", done + count_lines(block)


def _by_values(head: str, text: io.TextIOBase, wanted: Wanted) -> Iterator[tuple[pa.Table, int]]:
    rows, lines, size = [], [], 0
    for row, line, chars in _Values(head, text):
        if not isinstance(row, dict):
            raise LineError(line, f"a row must be a JSON object, not {row!r:.40}")
        rows.append(row)
        lines.append(line)
        if (size := size + chars) >= BATCH_CHARS:
            yield table_of(rows, lines, wanted), size
            rows, lines, size = [], [], 0
    yield table_of(rows, lines, wanted), size


class _Values:
    """The items of arrays, and values outside any, without holding the whole text."""

    def __init__(self, head: str, text: io.TextIOBase) -> None:
        self._buffer, self._text = head, text
        self._at = self._line = 0
        self._decode = json.JSONDecoder().raw_decode

    def __iter__(self) -> Iterator[tuple[Any, int, int]]:
        """Each value, its line, and the length of its text."""
        while first := self._peek():
            if first != "[":
                yield self._value()
                continue
            self._advance(self._at + 1)
            while self._peek() != "]":
                yield self._value()
                if (after := self._peek()) == ",":
                    self._advance(self._at + 1)
                elif after != "]":
                    cause = f"expected ',' or ']', not {after!r}" if after else "it is cut short"
                    raise LineError(self._line, f"not a JSON array ({cause})")
            self._advance(self._at + 1)

    def _advance(self, to: int) -> None:
        self._line += count_lines(self._buffer[self._at : to])
        self._at = to

    def _more(self) -> bool:
        more = self._text.read(max(BATCH_CHARS, len(self._buffer) - self._at))
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _peek(self) -> str:
        """The next character that is not space, or none at the end."""
        while True:
            end = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if end < len(self._buffer):
                self._advance(end)
                return self._buffer[end]
            if not self._more():
                return ""

    def _value(self) -> tuple[Any, int, int]:
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
                break
            except json.JSONDecodeError as error:
                line = self._line + count_lines(self._buffer[self._at : error.pos])
                cut_off = error.pos > len(self._buffer) - 16 or "Unterminated" in error.msg
                if not (cut_off and self._more()):
                    raise LineError(line, f"not JSON ({error.msg})") from None
        found = value, self._line, end - self._at
        self._advance(end)
        return found
