"""JSON Lines that can be read by byte ranges, and JSON that has to be read from its start."""

import functools
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from ..files.stores import FileError
from . import limits
from .base import MOST_PIECE_BYTES, UNKNOWN, Survey, Unit
from .json_columns import Row
from .json_rows import TableMaker, is_message, stripped
from .ranges import RangeReader
from .text import BATCH_CHARS, count_lines, has_value_per_line, read_line
from .text_reader import NO_SCHEMA, SizedTables, StreamReader, TextReader

_HEAD_BYTES = 1 << 16  # Of a large file, the index reads only these, for its columns.
_MOST_COUNTED_BYTES = 1 << 30  # Lines are counted only this far into a file, to name one.
_MOST_MESSAGES = 100_000  # A longer list is a table of messages, and no conversation.
_LINE_END = re.compile(rb"[\r\n]")
_SPACE = re.compile(r"[\s\ufeff]*")

# For the files in which a line was named, the line ends before each multiple of `BATCH_CHARS`.
_line_counts: dict[tuple[Any, ...], list[int]] = {}


class JsonLinesReader(RangeReader[tuple[int, bytes]], TextReader):
    """Reads uncompressed JSON Lines by ranges of bytes. A row is a line that is not blank."""

    def survey(self) -> Survey:
        size = self.file.size
        if self.file.content is not None or size <= _HEAD_BYTES:
            schema, units = self._survey_whole(self._parse(*r, NO_SCHEMA) for r in self._batches())
            return Survey(schema, [u._replace(nbytes=self._decoded(size, u.nbytes)) for u in units])
        head, head_bytes = self._parse(0, _HEAD_BYTES, NO_SCHEMA)
        schema, units = self._survey_whole([(head, head_bytes)])
        growth = units[0].nbytes / head_bytes if units else 1
        return Survey(schema, [Unit(0, 0, UNKNOWN, self._decoded(size, size * growth), UNKNOWN)])

    def rows_in(self, start: int, stop: int, schema: pa.Schema) -> pa.Table:
        return self._parse(start, stop, schema)[0]

    def row_starts(self, start: int, stop: int) -> np.ndarray:
        start, text = self.fetch(start, stop)
        lines = text.splitlines(keepends=True)
        starts = zip(accumulate(map(len, lines), initial=start), lines, strict=False)
        return np.array([at for at, line in starts if stripped(line)], np.int64)

    def _fetch(self, start: int, stop: int) -> tuple[int, bytes]:
        with self.file.open() as raw:
            raw.seek(max(0, start - 1))
            text = raw.read(stop - max(0, start - 1))
            if start:
                if not (end := _LINE_END.search(text, 0, len(text) - 1)):
                    return stop, b""
                text, start = text[end.end() :], start - 1 + end.end()
            parts, size = [text], max(256, len(text) // 64)
            taken = len(text) - 1 - max(text.rfind(b"\n"), text.rfind(b"\r"))  # Of the last line.
            last = start + len(text) - taken
            while parts[-1] and not parts[-1].endswith((b"\r", b"\n")):
                more, size = raw.read(size), min(2 * size, MOST_PIECE_BYTES)
                end = _LINE_END.search(more)
                parts.append(more[: end.end()] if end else more)
                taken += len(parts[-1])
                if taken > limits.MOST_ROW_BYTES:
                    raise FileError(f"{self._line_at(last, 0)}: {limits.too_long()}")
            return start, b"".join(parts)

    def _parse(self, start: int, stop: int, schema: pa.Schema) -> tuple[pa.Table, int]:
        start, text = self.fetch(start, stop)
        place = functools.partial(self._line_at, start)
        with self.file.reporting():
            return self._maker(schema, place).parse_lines(text), len(text)

    def _line_at(self, offset: int, later: int) -> str:
        """Names the line that comes so many `later` than the one which starts at `offset`."""
        file = self.file
        if offset > _MOST_COUNTED_BYTES:
            return f"{file.name}: line {1 + later} from byte {offset:,} on"
        key = file.path, str(file.stamp), BATCH_CHARS
        counts = _line_counts.setdefault(key, [0])

        def ends_between(start: int, stop: int) -> int:
            # A line end of two bytes counts where its second byte lies.
            text = raw.read_at(stop + 1 - start, start).decode("latin-1")
            return count_lines(text[: stop - start]) - (text[stop - start - 1 :] == "\r\n")

        with file.open() as raw:
            while (start := (len(counts) - 1) * BATCH_CHARS) + BATCH_CHARS <= offset:
                counts.append(counts[-1] + ends_between(start, start + BATCH_CHARS))
            known, rest = divmod(offset, BATCH_CHARS)
            before = counts[known] + (ends_between(offset - rest, offset) if rest else 0)
        return f"{file.name}: line {1 + before + later}"


class JsonStreamReader(StreamReader):
    """Compressed or UTF-16 JSON Lines, an array of objects, or objects over several lines."""

    def _read(self, text: io.TextIOBase, maker: TableMaker) -> SizedTables:
        head, field = text.read(4096), self.file.declared.field
        if field is None and has_value_per_line(head):
            return by_lines(head, text, maker)
        by_line = bool(re.search(r"\.(jsonl|ndjson)\b", self.file.name, re.I))
        values = _Values(head, text, maker, field, by_line)
        return in_batches(((row, len(row.text)) for row in values), maker)


def by_lines(head: str, text: io.TextIOBase, maker: TableMaker) -> SizedTables:
    done = 0
    while block := head + text.read(BATCH_CHARS):
        if (rest := read_line(text)) is None:
            raise maker.refused(done + count_lines(block), limits.too_long())
        content = (block := block + rest).encode(errors="surrogateescape")
        yield maker.parse_lines(content, done), len(content)
        head, done = "", done + count_lines(block)


def in_batches(sized: Iterable[tuple[Row, int]], maker: TableMaker) -> SizedTables:
    rows, size = [], 0
    for row, more in sized:
        rows.append(row)
        if (size := size + more) >= BATCH_CHARS:
            yield maker.table_of(rows), size
            rows, size = [], 0
    yield maker.table_of(rows), size


class _Broken(Exception):
    """The JSON is wrong at a line, so that no later value can be found."""


class _Values:
    """The items of arrays, and values outside any, without holding the whole text.

    With a `field`, they are the items of the array that each object has under that key.
    """

    def __init__(
        self, head: str, text: io.TextIOBase, maker: TableMaker, field: str | None, by_line: bool
    ) -> None:
        self._has_chats = by_line  # Whether the file is known to have a value in each line.
        self._buffer, self._text, self._maker, self._field = head, text, maker, field
        self._at = self._line = 0
        self._decode = json.JSONDecoder().raw_decode

    def __iter__(self) -> Iterator[Row]:
        try:
            while first := self._peek():
                if self._field is not None:
                    yield from self._items_under(self._field)
                else:
                    yield from self._array() if first == "[" else [self._row()]
        except _Broken as error:
            line, cause = error.args
            yield self._maker.damaged(line, f"{cause}, so nothing after it can be read")

    def _array(self) -> Iterator[Row]:
        """Its items, unless it is one of a file's lists of messages, which is one conversation."""
        line, items = self._line, self._items()
        rows = list(islice(items, 1))
        if rows and is_message(rows[0].values):
            rows += islice(items, _MOST_MESSAGES)
            is_whole = len(rows) <= _MOST_MESSAGES and not any(row.damage for row in rows)
            self._has_chats = is_whole and (self._has_chats or bool(self._peek()))
            if self._has_chats:
                text = f"[{', '.join(row.text for row in rows)}]"
                rows = [self._maker.row(line, [row.values for row in rows], text)]
        yield from chain(rows, items)

    def _items(self) -> Iterator[Row]:
        return (self._row() for _ in self._members("array", "]"))

    def _items_under(self, field: str) -> Iterator[Row]:
        line, keys = self._line, []
        if self._peek() != "{":
            cause = f"it begins with {self._peek()!r}, and field={field!r} needs a JSON object"
            raise self._maker.refused(line, cause)
        for _ in self._members("object", "}"):
            keys.append(self._value()[0])
            if self._peek() != ":":
                raise _Broken(self._line, "not a JSON object (expected ':')")
            self._advance(self._at + 1)
            is_list = self._peek() == "["
            if keys[-1] == field and not is_list:
                raise self._maker.refused(self._line, f"field={field!r} holds no list of rows")
            if keys[-1] == field:
                yield from self._items()
            else:  # Another split may lie here, so a list is passed over item by item.
                for _ in self._members("array", "]") if is_list else [None]:
                    self._value()
        if field not in keys:
            raise self._maker.refused(line, f"field={field!r} is none of its keys {keys!r:.200}")

    def _members(self, kind: str, end: str) -> Iterator[None]:
        """Step through an array or object, and stop before each member for the caller to read."""
        self._advance(self._at + 1)
        while self._peek() != end:
            yield None
            if (after := self._peek()) == ",":
                self._advance(self._at + 1)
            elif after != end:
                cause = f"expected ',' or {end!r}, not {after!r}" if after else "it is cut short"
                raise _Broken(self._line, f"not a JSON {kind} ({cause})")
        self._advance(self._at + 1)

    def _row(self) -> Row:
        return self._maker.row(self._line, *self._value())

    def _advance(self, to: int) -> None:
        self._line += count_lines(self._buffer[self._at : to])
        self._at = to

    def _more(self) -> bool:
        begun = self._buffer[self._at :]
        room = limits.MOST_ROW_BYTES - limits.bytes_in(begun)
        more = self._text.read(max(BATCH_CHARS, min(len(begun), room // 3)))
        self._buffer, self._at = begun + more, 0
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

    def _value(self) -> tuple[Any, str]:
        """The next value, and its text."""
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
                break
            except RecursionError:
                raise _Broken(self._line, limits.too_deep()) from None
            except json.JSONDecodeError as error:
                line = self._line + count_lines(self._buffer[self._at : error.pos])
                cut_off = error.pos > len(self._buffer) - 16 or "Unterminated" in error.msg
                if cut_off and limits.bytes_in(self._buffer[self._at :]) >= limits.MOST_ROW_BYTES:
                    raise self._maker.refused(self._line, limits.too_long()) from None
                if not (cut_off and self._more()):
                    raise _Broken(line, f"not JSON ({error.msg})") from None
        text = self._buffer[self._at : end]
        if 4 * len(text) > limits.MOST_ROW_BYTES and limits.bytes_in(text) > limits.MOST_ROW_BYTES:
            raise self._maker.refused(self._line, limits.too_long())
        self._advance(end)
        return value, text
