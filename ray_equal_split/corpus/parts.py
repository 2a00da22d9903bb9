"""Reads the pieces of files that a chunk or a sample names."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from .._common.arrow import JSON, take_rows
from .changes import KnownFile
from .formats import (
    Reader,
    Unit,
    Wanted,
    conform,
    merge_schemas,
    row_sizes,
    token_counts,
    without_damage,
)
from .formats.types import is_plain_value
from .holdout import Runs, are_held
from .order import Cut, Remnant

T = TypeVar("T")
U = TypeVar("U")

PROVENANCE = ("source", "source_file", "source_row")
_MOST_SLICES = 20


class Part(NamedTuple):
    """A piece of a unit, or a cut of one."""

    known: KnownFile
    unit: Unit
    pieces: int  # In the unit.
    piece: int
    first_row: int  # Of the piece, in its file.
    cut: Cut | None
    held: Runs | None = None  # The file's held-out places, if the piece has rows of both parts.
    is_holdout: bool = False  # Whether those are the rows to keep, or the ones to leave out.


class SourceParts(NamedTuple):
    """The parts that one chunk takes from one source."""

    name: str
    schema: pa.Schema  # Of its files.
    counts_tokens: bool
    parts: list[Part]
    span: tuple[int, int] = (0, 0)  # Where they lie on its line.
    remnant: Remnant | None = None  # If a remix has left only some of the parts' rows unread.
    cut: Cut | None = None  # Which of those the chunk takes.

    def rows_among(self, count: int) -> np.ndarray:
        """Which to take of the `count` rows that the parts give after a transform."""
        if not (self.remnant and self.cut):
            return np.arange(count)
        if count != self.remnant.rows:
            raise ValueError(
                f"some rows of source {self.name!r} that a remix left unread were "
                f"{self.remnant.rows:,}, and now come out as {count:,}. Use the saved job's "
                "transform, or pass remix=True to load_state_dict() to give them up"
            )
        return self.remnant.rows_in(self.cut)

    @property
    def is_local(self) -> bool:
        return self.parts[0].known.file.is_local


def side_by_side(function: Callable[[T], U], jobs: Iterable[T], is_local: bool) -> list[U]:
    """Map `function` over the jobs: in threads, which hide a server's latency, unless local."""
    with ThreadPoolExecutor(16) as pool:
        return list((map if is_local else pool.map)(function, jobs))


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


class PartReader:
    """Reads some parts of one source.

    Args:
        sizing: The reading by whose row sizes a piece is cut. It stays the same through all of a
            job's resumes, so that two cuts of a piece never share a row.
        allowance: Of the pieces that it and other readers decode at one time.

    Attributes:
        damage: What has been skipped so far.
    """

    def __init__(
        self,
        source: SourceParts,
        wanted: Wanted,
        sizing: Wanted,
        provenance: bool,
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
        """The parts in their order. A piece is read once, however many passes hold it."""
        by_unit: dict[tuple[str, int], list[Part]] = defaultdict(list)
        for part in {id(part): part for part in self.source.parts}.values():
            by_unit[part.known.file.name, part.unit.number].append(part)

        def read(parts: list[Part]) -> dict[int, pa.Table]:
            with self._allowance.holding(parts[0].unit.nbytes // parts[0].pieces):
                return {id(part): table for part, table in self.of_unit(parts)}

        units = side_by_side(read, by_unit.values(), self.source.is_local)
        tables = {key: unit.pop(key) for unit in units for key in list(unit)}
        schema = self.common_schema(list(tables.values()))
        tables = {key: conform(tables.pop(key), schema) for key in list(tables)}
        return pa.concat_tables(tables[id(part)] for part in self.source.parts)

    def common_schema(self, tables: Sequence[pa.Table]) -> pa.Schema:
        schema = merge_schemas(table.schema for table in tables)
        for place, name in enumerate(schema.names):
            if self._wanted.is_as_written(name):
                kinds = {t[name].type for t in tables if name in t.column_names} - {pa.null()}
                if len(kinds) > 1 and all(map(is_plain_value, kinds)):  # 4 must not become 4.0.
                    is_text = all("string" in str(kind) for kind in kinds)
                    schema = schema if is_text else schema.set(place, pa.field(name, JSON))
        return schema

    def of_unit(self, parts: Sequence[Part]) -> Iterator[tuple[Part, pa.Table]]:
        """The rows of some parts of one unit, which is decoded once."""
        first = parts[0]
        name, numbers = first.known.file.name, sorted({part.piece for part in parts})
        reader = self._readers.get(name) or first.known.open(self._wanted)
        if reader.has_footer:  # Any other would hold on to what it has read.
            self._readers[name] = reader
        pieces = reader.pieces(first.unit, first.pieces, numbers, self.source.schema)
        for number, piece in zip(numbers, pieces, strict=True):
            own = [part for part in parts if part.piece == number]
            with reader.file.reporting():
                sizes = self._sizes(reader, own[0], piece) if any(p.cut for p in own) else None
                piece = conform(piece, merge_schemas([self._schema, piece.schema]))
            for part in own:
                rows = _rows_of(part, reader, len(piece), sizes)
                table = piece if len(rows) == len(piece) else _taken(piece, rows)
                if self._provenance:
                    table = with_provenance(table, self.source.name, name, part.first_row + rows)
                table, damage = without_damage(table)
                self.damage += damage
                yield part, table

    def place_of(self, row: int) -> str:
        """Names the file and the row in it, for a row of `table`. It reads the parts again."""
        for part in self.source.parts:
            reader = part.known.reader(part.known.file, self._wanted)
            (piece,) = reader.pieces(part.unit, part.pieces, [part.piece], self.source.schema)
            sizes = self._sizes(reader, part, piece) if part.cut else None
            rows = _rows_of(part, reader, len(piece), sizes)
            numbered = take_rows(piece.append_column("__row__", [np.arange(len(piece))]), rows)
            sound = without_damage(numbered)[0]["__row__"]
            if row < len(sound):
                first_row = part.first_row
                if reader.seeks_within_units:  # The index may not have counted.
                    first_row = reader.first_rows(part.pieces)[part.piece]
                return f"{reader.file.name}: row {first_row + sound[row].as_py()}"
            row -= len(sound)
        raise IndexError(row)

    def _sizes(self, reader: Reader, part: Part, piece: pa.Table) -> np.ndarray:
        schema = self.source.schema
        if not reader.has_sizes_of(self._sizing, piece):
            again = type(reader)(reader.file, self._sizing)
            (piece,) = again.pieces(part.unit, part.pieces, [part.piece], schema)
        piece = conform(piece, merge_schemas([schema, piece.schema]))
        tokens = token_counts(piece, self._wanted.tokens) if self.source.counts_tokens else None
        return row_sizes(piece) if tokens is None else tokens


def _rows_of(part: Part, reader: Reader, count: int, sizes: np.ndarray | None) -> np.ndarray:
    """Which of its piece's `count` rows a part has. A cut needs the `sizes` of those."""
    rows = np.arange(count)
    if part.held:
        places = reader.places(part.unit, part.pieces, part.piece)
        rows = rows[are_held(part.held, places) == part.is_holdout]
    return rows[part.cut.rows(sizes[rows])] if part.cut and sizes is not None else rows


def _taken(piece: pa.Table, rows: np.ndarray) -> pa.Table:
    """Some rows of a piece. Where they are nearly all and lie in a few runs, nothing is copied."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1)[:_MOST_SLICES] + 1)
    if len(runs) > _MOST_SLICES or len(rows) < 0.9 * len(piece):
        return take_rows(piece, rows)
    return pa.concat_tables(piece.slice(run[0], len(run)) for run in runs)


def with_provenance(table: pa.Table, source: str, file: str, rows: np.ndarray) -> pa.Table:
    if taken := [name for name in PROVENANCE if name in table.column_names]:
        raise ValueError(
            f"provenance=True adds the columns {taken}, which source {source!r} has already; leave "
            "them out with columns="
        )
    values = pa.repeat(source, len(rows)), pa.repeat(file, len(rows)), pa.array(rows, pa.int64())
    for name, column in zip(PROVENANCE, values, strict=True):
        table = table.append_column(name, column)
    return table
