"""What all readers share.

A file consists of *units*, the least that its format can read by itself: a row group, a record
batch, or the whole file. A large unit counts as several *pieces* of equal size.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..._common.chance import digest
from ..._common.runs import ceil_div, nth_share
from ..files.file import File
from ..files.stores import FileError
from ..rules import NEWEST, Rules
from .damage import DAMAGE, allow_damage, is_damage, placeholders
from .sizes import has_tokens, row_sizes, token_counts
from .types import RowError, concat, merge_schemas, normalize

UNKNOWN = -1
_END_BYTES = 1 << 14
_PIECES_PER_CHUNK = 32
_LEAST_PIECE_BYTES, MOST_PIECE_BYTES = 1 << 10, 1 << 26
_MOST_GROWTH = 1.5  # A unit that decodes to more than this times its estimate counts as decoded.


class Wanted(NamedTuple):
    """What to read of a file, and in which form."""

    columns: tuple[str, ...] | None  # None is all.
    tokens: str  # The column of token ids, if there is one.
    # Of JSON, these columns stay JSON text: Arrow would give all objects the same keys and types.
    verbatim: tuple[str, ...] = ()
    # In lower case, the columns that will become text. They keep their spelling, as in 3.10.
    as_written: frozenset[str] = frozenset()
    skips: bool = False  # Whether damage gives placeholders in place of an error.
    rules: Rules = NEWEST
    rough: bool = False  # Only types and sizes are wanted. They decide the order, so never change.
    chunk_bytes: int = 128 << 20

    @property
    def piece_bytes(self) -> int:
        """The size of a piece, in a format that can be cut anywhere."""
        size = self.chunk_bytes // _PIECES_PER_CHUNK
        return min(max(size, _LEAST_PIECE_BYTES), MOST_PIECE_BYTES)

    def among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.columns is None or name in self.columns]

    def is_as_written(self, name: str) -> bool:
        return not self.rough and name.lower() in self.as_written


class Unit(NamedTuple):
    """The least of a file that its format can read by itself, such as a row group."""

    number: int  # Tells its reader where it is.
    first_row: int
    rows: int  # Or UNKNOWN.
    nbytes: int  # About what it takes when decoded.
    tokens: int  # Or UNKNOWN. An empty sequence counts as one.


class Survey(NamedTuple):
    """What a reader finds out about a file for the index: its columns, and its units in order."""

    schema: pa.Schema
    units: list[Unit]


class Reader(ABC):
    """Reads one file. A new format implements `survey` and `batches`."""

    seeks_within_units = False  # Whether a piece can be read without those before it.
    loads_if_small = True  # Whether the index reads a small source whole, to find any damage.
    has_footer = False  # Whether its `mark` describes all of a file's content.

    def __init__(self, file: File, wanted: Wanted) -> None:
        self.file, self.wanted = file, wanted
        self.notes: np.ndarray | None = None  # What its survey leaves for the file's later readers.

    def has_sizes_of(self, rough: Wanted, piece: pa.Table) -> bool:
        """Whether a piece that it has read has the row sizes that a `rough` reading would give."""
        return True

    @abstractmethod
    def survey(self) -> Survey:
        """The file's columns and units."""

    @abstractmethod
    def batches(self, unit: Unit, schema: pa.Schema) -> Iterator[pa.Table]:
        """The rows of a unit, a part at a time. `schema` is that of the file's whole source."""

    def rows(self, unit: Unit, schema: pa.Schema) -> Iterator[pa.Table]:
        """The `batches` of a unit, with damage raised or replaced by placeholders."""
        return self._sound(self.batches(unit, schema), unit)

    def count_pieces(self, unit: Unit) -> int:
        return min(unit.rows, ceil_div(unit.nbytes, max(1, self.wanted.chunk_bytes // 2)))

    def places(self, unit: Unit, count: int, piece: int) -> np.ndarray:
        """Where in the file each row of a piece lies, which is normally its number."""
        return unit.first_row + np.arange(*nth_share(unit.rows, piece, count))

    def first_rows(self, count: int) -> Sequence[int]:
        """The row at which each of the file's `count` pieces begins, if no survey can tell."""
        return ()

    def pieces(
        self, unit: Unit, count: int, wanted: Sequence[int], schema: pa.Schema
    ) -> Iterator[pa.Table]:
        """The `wanted` ones of a unit's `count` pieces, which ascend."""
        batches, batch, row = self.rows(unit, schema), pa.table({}), 0
        for piece in wanted:
            start, stop = nth_share(unit.rows, piece, count)
            parts = []
            while row + len(batch) < stop:
                if row + len(batch) > start:
                    parts.append(batch.slice(max(0, start - row)))
                row, batch = row + len(batch), next(batches, None)
                if batch is None:
                    raise FileError(f"{self.file.name} has changed: it has fewer rows than it had")
            first = max(0, start - row)
            yield concat([*parts, batch.slice(first, stop - row - first)])

    def mark(self) -> bytes:
        """A hash that tells this file from others: of its ends, or of all if that is in memory."""
        content = self.file.content
        return hash_ends(self.file) if content is None else digest(content)

    def _place(self, unit: Unit) -> str:
        """Names a unit in a message."""
        return self.file.name

    def _sound(self, batches: Iterator[pa.Table], unit: Unit) -> Iterator[pa.Table]:
        """A unit's `batches`. After one that does not decode, the rest of its rows are damaged."""
        done = 0
        try:
            for batch in batches:
                done += len(batch)
                yield batch
        except Exception as error:
            if not is_damage(error):
                with self.file.reporting():
                    raise
            cause = " ".join(str(error).split()).rstrip(".")
            message = allow_damage(f"{self._place(unit)}: {cause}", self.wanted.skips)
            yield placeholders(message, max(1, unit.rows - done))

    def _decoded(self, estimate: int, measured: float) -> int:
        """A unit's `nbytes`: the estimate from its stored size, unless that is far too low."""
        is_off = self.wanted.rules.measures_growth and measured > _MOST_GROWTH * estimate
        return int(measured) if is_off else estimate

    def _checked(self, table: pa.Table, first_row: int) -> pa.Table:
        if len(set(names := table.column_names)) < len(names):
            raise ValueError(f"some columns share a name: {names}")
        try:
            return normalize(
                table.select(self.wanted.among(table.column_names)), self.wanted.tokens
            )
        except RowError as error:
            raise ValueError(f"row {first_row + error.row}: {error}") from None

    def _survey_whole(self, tables: Iterable[tuple[pa.Table, int]]) -> Survey:
        """The file as one unit, from all its tables, each with the bytes that it took."""
        schema, rows, nbytes, decoded, tokens = pa.schema([]), 0, 0, 0, 0
        for table, size in tables:
            if DAMAGE in table.column_names:
                table = table.drop_columns([DAMAGE])
            with self.file.reporting():
                schema = merge_schemas([schema, table.schema])
            rows, nbytes = rows + len(table), nbytes + size
            decoded += int(row_sizes(table).sum())
            counts = token_counts(table, self.wanted.tokens)
            tokens += len(table) if counts is None else int(counts.sum())
        if not has_tokens(schema, self.wanted.tokens):
            tokens = UNKNOWN
        nbytes = self._decoded(max(rows, nbytes), decoded)
        return Survey(schema, [Unit(0, 0, rows, nbytes, tokens)] if rows else [])


def hash_ends(file: File) -> bytes:
    """A hash of a file's size, and of its first and last bytes."""
    with file.reporting(), file.open() as raw:
        head = raw.read(_END_BYTES)
        raw.seek(max(len(head), file.size - _END_BYTES))
        return digest(b"%d/%b%b" % (file.size, head, raw.read()))
