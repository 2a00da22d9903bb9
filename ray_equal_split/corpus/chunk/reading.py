"""Reads the pieces of files that a chunk or a sample names."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ..._common.arrow import JSON, take_rows
from ..formats.base import Reader, Wanted
from ..formats.damage import sound_rows, without_damage
from ..formats.sizes import row_sizes, token_counts
from ..formats.types import conform, is_plain_value, merge_schemas
from ..index.holdout import are_held
from ..index.pieces import Piece, read_together
from ..order.chunks import Stretch
from ..parallel import side_by_side

_MOST_SLICES = 20


class Allowance:
    """Lets threads decode about so many bytes at one time. One of them always may."""

    def __init__(self, nbytes: float) -> None:
        self._most, self._held, self._changed = nbytes, 0, threading.Condition()

    @contextlib.contextmanager
    def holding(self, nbytes: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._held or self._held + nbytes <= self._most)
            self._held += nbytes
        try:
            yield
        finally:
            with self._changed:
                self._held -= nbytes
                self._changed.notify_all()


class StretchReader:
    """Reads one stretch.

    Args:
        sizing: The reading by whose row sizes a piece is cut. It stays the same through all of a
            job's resumes, so that two cuts of a piece never share a row.
        allowance: Of the pieces that it and other readers decode at one time.

    Attributes:
        damage: What has been skipped so far.
    """

    def __init__(
        self,
        source: Stretch,
        wanted: Wanted,
        sizing: Wanted,
        provenance: tuple[str, ...],
        allowance: Allowance | None = None,
    ) -> None:
        self._allowance = allowance or Allowance(0)
        self.source, self.damage = source, list[str]()
        self._wanted, self._sizing, self._provenance = wanted, sizing, provenance
        self._readers: dict[str, Reader] = {}
        # A column that becomes text is not widened to the type that it has in other rows.
        self._schema = pa.schema(
            field.with_type(pa.null()) if wanted.is_as_written(field.name) else field
            for field in source.schema
        )

    def table(self) -> pa.Table:
        """The pieces in their order. Each is read once, however many passes hold it."""

        def read(pieces: list[Piece]) -> dict[int, pa.Table]:
            with self._allowance.holding(pieces[0].unit.nbytes // pieces[0].total):
                return {id(piece): table for piece, table in self.of_unit(pieces)}

        distinct = {id(piece): piece for piece in self.source.pieces}.values()
        units = side_by_side(read, read_together(distinct), self.source.is_local)
        tables = {key: unit.pop(key) for unit in units for key in list(unit)}
        schema = self.common_schema(list(tables.values()))
        tables = {key: conform(tables.pop(key), schema) for key in list(tables)}
        return pa.concat_tables(tables[id(piece)] for piece in self.source.pieces)

    def common_schema(self, tables: Sequence[pa.Table]) -> pa.Schema:
        schema = merge_schemas(table.schema for table in tables)
        for place, name in enumerate(schema.names):
            if self._wanted.is_as_written(name):
                kinds = {t[name].type for t in tables if name in t.column_names} - {pa.null()}
                if len(kinds) > 1 and all(map(is_plain_value, kinds)):  # 4 must not become 4.0.
                    is_text = all("string" in str(kind) for kind in kinds)
                    schema = schema if is_text else schema.set(place, pa.field(name, JSON))
        return schema

    def of_unit(self, pieces: Sequence[Piece]) -> Iterator[tuple[Piece, pa.Table]]:
        """The rows of some pieces of one unit, which is decoded once."""
        first = pieces[0]
        name = first.known.file.name
        numbers = sorted({piece.number for piece in pieces})
        reader = self._readers.get(name) or first.known.open(self._wanted)
        if reader.has_footer:  # Any other would hold on to what it has read.
            self._readers[name] = reader
        tables = reader.pieces(first.unit, first.total, numbers, self.source.schema)
        for number, read in zip(numbers, tables, strict=True):
            with reader.file.reporting():
                whole = conform(read, merge_schemas([self._schema, read.schema]))
            for piece in (piece for piece in pieces if piece.number == number):
                rows = self._rows_of(piece, reader, read)
                table = whole if len(rows) == len(whole) else _taken(whole, rows)
                if self._provenance:
                    place = self.source.name, name, piece.first_row + rows
                    table = with_provenance(table, self._provenance, *place)
                table, damage = without_damage(table)
                self.damage += damage
                yield piece, table

    def place_of(self, row: int) -> str:
        """Names the file and the row in it, for a row of `table`. It reads the pieces again."""
        for piece in self.source.pieces:
            reader = piece.known.open(self._wanted)
            (read,) = reader.pieces(piece.unit, piece.total, [piece.number], self.source.schema)
            rows = np.intersect1d(self._rows_of(piece, reader, read), sound_rows(read))
            if row < len(rows):
                first_row = piece.first_row
                if reader.seeks_within_units:  # The index may not have counted.
                    first_row = reader.first_rows(piece.total)[piece.number]
                return f"{reader.file.name}: row {first_row + rows[row]}"
            row -= len(rows)
        raise IndexError(row)

    def _rows_of(self, piece: Piece, reader: Reader, read: pa.Table) -> np.ndarray:
        """Which of the rows that were `read` for a piece are in its part and in its cut."""
        rows = np.arange(len(read))
        if piece.held:
            places = reader.places(piece.unit, piece.total, piece.number)
            rows = rows[are_held(piece.held, places) == piece.is_holdout]
        if not piece.cut:
            return rows
        with reader.file.reporting():
            return rows[piece.cut.rows(self._sizes(piece, reader, read)[rows])]

    def _sizes(self, piece: Piece, reader: Reader, read: pa.Table) -> np.ndarray:
        schema = self.source.schema
        if not reader.has_sizes_of(self._sizing, read):
            again = type(reader)(reader.file, self._sizing)
            (read,) = again.pieces(piece.unit, piece.total, [piece.number], schema)
        read = conform(read, merge_schemas([schema, read.schema]))
        tokens = token_counts(read, self._wanted.tokens) if self.source.counts_tokens else None
        return row_sizes(read) if tokens is None else tokens


def _taken(piece: pa.Table, rows: np.ndarray) -> pa.Table:
    """Some rows of a piece. Where they are nearly all and lie in a few runs, nothing is copied."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1)[:_MOST_SLICES] + 1)
    if len(runs) > _MOST_SLICES or len(rows) < 0.9 * len(piece):
        return take_rows(piece, rows)
    return pa.concat_tables(piece.slice(run[0], len(run)) for run in runs)


def with_provenance(
    table: pa.Table, columns: tuple[str, ...], source: str, file: str, rows: np.ndarray
) -> pa.Table:
    if taken := [name for name in columns if name in table.column_names]:
        raise ValueError(
            f"provenance= adds the columns {taken}, which source {source!r} has already; leave "
            "them out with columns="
        )
    values = pa.repeat(source, len(rows)), pa.repeat(file, len(rows)), pa.array(rows, pa.int64())
    for name, column in zip(columns, values, strict=False):
        table = table.append_column(name, column)
    return table
