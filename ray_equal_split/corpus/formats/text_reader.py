"""What the readers of JSON and CSV share."""

import io
from collections.abc import Callable, Iterator

import pyarrow as pa

from ..files.file import File
from .base import Reader, Wanted
from .damage import is_damage
from .json_rows import TableMaker
from .text import open_text

NO_SCHEMA = pa.schema([])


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

    def _streamed(
        self, read: Callable[[io.TextIOBase], Iterator[tuple[pa.Table, int]]]
    ) -> Iterator[tuple[pa.Table, int]]:
        """What `read` makes of the file's text. Where that breaks off, the rest is damaged."""
        rows = 0
        try:
            with open_text(self.file) as text:
                for table, size in read(text):
                    rows += len(table)
                    yield table, size
        except Exception as error:
            if not is_damage(error):
                raise
            maker = self._maker(NO_SCHEMA, lambda _: f"{self.file.name}: all after row {rows:,}")
            yield maker.table_of([maker.damaged(0, str(error))]), 0
