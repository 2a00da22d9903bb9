"""What the readers of JSON, CSV and plain text share."""

import io
from abc import abstractmethod
from collections.abc import Callable, Iterator

import pyarrow as pa

from ..files.file import File
from .base import Reader, Survey, Unit, Wanted
from .damage import is_damage
from .json_rows import TableMaker
from .text import open_text

NO_SCHEMA = pa.schema([])
SizedTables = Iterator[tuple[pa.Table, int]]  # Each with the bytes of text that it took.


class TextReader(Reader):
    """A reader whose rows are Python values before they are a table."""

    _maker_class = TableMaker

    def __init__(self, file: File, wanted: Wanted) -> None:
        super().__init__(file, wanted)
        self._makers: list[TableMaker] = []

    def has_sizes_of(self, rough: Wanted, piece: pa.Table) -> bool:
        other_form = set(rough.verbatim) ^ set(self.wanted.verbatim)
        is_typical = all(maker.is_typical for maker in self._makers)
        return is_typical and other_form.isdisjoint(piece.column_names)

    def _maker(self, schema: pa.Schema, place: Callable[[int], str] | None = None) -> TableMaker:
        def line_of_file(line: int) -> str:
            return f"{self.file.name}: line {1 + line}"

        self._makers.append(self._maker_class(self.wanted, schema, place or line_of_file))
        return self._makers[-1]


class StreamReader(TextReader):
    """Reads a file that is one unit, from its start."""

    def survey(self) -> Survey:
        return self._survey_whole(self._streamed(NO_SCHEMA))

    def batches(self, unit: Unit, schema: pa.Schema) -> Iterator[pa.Table]:
        return (table for table, _ in self._streamed(schema) if len(table))

    @abstractmethod
    def _read(self, text: io.TextIOBase, maker: TableMaker) -> SizedTables:
        """The rows of the file's text."""

    def _streamed(self, schema: pa.Schema) -> SizedTables:
        """Where the text breaks off, the rest is damaged."""
        rows = 0
        try:
            with open_text(self.file) as text:
                for table, size in self._read(text, self._maker(schema)):
                    rows += len(table)
                    yield table, size
        except Exception as error:
            if not is_damage(error):
                raise
            maker = self._maker(NO_SCHEMA, lambda _: f"{self.file.name}: all after row {rows:,}")
            yield maker.table_of([maker.damaged(0, str(error))]), 0
