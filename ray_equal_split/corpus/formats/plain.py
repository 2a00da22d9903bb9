"""Plain text, with one document in each line or in each file. Both give the column `text`."""

import codecs
import io

import pyarrow as pa

from . import limits
from .json import JsonLinesReader, by_lines
from .json_columns import Row
from .json_rows import TableMaker, stripped
from .text import NOT_UTF8, read_row
from .text_reader import SizedTables, StreamReader

_TEXT = "text"


class _DocumentMaker(TableMaker):
    """Makes tables whose one column holds plain texts."""

    def parse_lines(self, text: bytes, first_line: int = 0) -> pa.Table:
        lines = enumerate(text.splitlines(), first_line)
        return self.documents(
            {n: line.removeprefix(codecs.BOM_UTF8) for n, line in lines if stripped(line)}
        )

    def documents(self, by_line: dict[int, bytes]) -> pa.Table:
        try:
            texts = pa.array(list(by_line.values()), pa.binary()).cast(pa.string())
        except pa.ArrowInvalid:
            return self.table_of([self._document(*each) for each in by_line.items()])
        return pa.table({_TEXT: texts}).select(self._wanted.among([_TEXT]))

    def _document(self, line: int, content: bytes) -> Row:
        try:
            return Row(line, {_TEXT: content.decode()})
        except UnicodeDecodeError as error:
            return self.damaged(line + content.count(b"\n", 0, error.start), NOT_UTF8)


class LinesReader(JsonLinesReader):
    """Lines of UTF-8, which can be read by byte ranges."""

    _maker_class = _DocumentMaker


class LineStreamReader(StreamReader):
    """Lines that are compressed or in UTF-16, and so are read from the file's start."""

    _maker_class = _DocumentMaker

    def _read(self, text: io.TextIOBase, maker: TableMaker) -> SizedTables:
        return by_lines("", text, maker)


class DocumentReader(StreamReader):
    """A file that is one document. Its line ends become line feeds, as in Python's `open`."""

    _maker_class = _DocumentMaker

    def _read(self, stream: io.TextIOBase, maker: TableMaker) -> SizedTables:
        text = read_row(stream.read)
        assert isinstance(maker, _DocumentMaker)
        if text is None:
            raise maker.refused(0, limits.too_long_document('split it, or pass format="lines"'))
        if text.strip():
            content = (
                text.replace("\r\n", "\n").replace("\r", "\n").encode(errors="surrogateescape")
            )
            yield maker.documents({0: content}), len(content)
