"""The work of one task: read a chunk's parts, run the steps, shuffle, and cut blocks."""

import functools
import hashlib
import itertools
import json
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs as pafs

from .._arrow import (
    LABELS,
    as_lists,
    empty_table,
    is_list,
    is_mask,
    lengths_of,
    take_rows,
    values_of,
    whole,
    without_nulls,
)
from .._runs import offsets_of
from .formats import (
    File,
    Reader,
    RowError,
    Unit,
    Wanted,
    concat,
    conform,
    merge_schemas,
    row_sizes,
    token_counts,
)
from .order import Cut, permutation

PROVENANCE = ("source", "source_file", "source_row")

_SUMMARY_ROWS = 64


class KnownFile(NamedTuple):
    """A file as the index found it."""

    file: File
    reader: type[Reader]
    mark: bytes
    marked_whole: bool
    listed_at_ns: int

    def open(self, wanted: Wanted) -> Reader:
        """A reader, if the file is still the same."""
        file = self.file
        with file.reporting():
            now = file.filesystem.get_file_info(file.path)
            if now.type != pafs.FileType.File:
                raise ValueError("no such file; it was there when read_corpus was called")
            same = now.size == file.size
            if same and now.mtime_ns != file.mtime_ns:
                # An older time alone is no change: each node may have a copy of its own.
                file = replace(file, mtime_ns=now.mtime_ns)
                mark = self.reader(file.loaded() if self.marked_whole else file, wanted).mark()
                is_older = (now.mtime_ns or 0) <= self.listed_at_ns
                same = mark == self.mark and (self.marked_whole or is_older)
            if not same:
                raise ValueError("the file has changed since read_corpus was called")
        return self.reader(file, wanted)


class Part(NamedTuple):
    """A piece of a unit, or a cut of one."""

    known: KnownFile
    unit: Unit
    pieces: int  # In the unit.
    piece: int
    first_row: int  # Of the piece, in its file.
    cut: Cut | None


class SourceParts(NamedTuple):
    name: str
    schema: pa.Schema  # Of its files.
    counts_tokens: bool
    parts: list[Part]


class Chunk(NamedTuple):
    sources: list[SourceParts]
    schemas: list[pa.Schema]  # Of all sources after the steps, also those with no part here.
    key: int | None  # Of the rows' order. None keeps each source's.
    first_block: int  # Blocks between the very first and this one are not needed.


@dataclass(frozen=True, eq=False)
class Step:
    """Work on a source's rows, from table to table. `make` is called once in each process."""

    name: str
    make: Callable[[], Any]
    options: dict[str, Any] = field(default_factory=dict)  # JSON that a resume must find the same.
    verbatim: tuple[str, ...] = ()  # Columns that it can take as JSON text, and prefers so.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __hash__(self) -> int:
        return hash(self.id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Step) and other.id == self.id

    def __call__(self, table: pa.Table) -> pa.Table:
        result = _made(self)(table)
        if not isinstance(result, pa.Table):
            raise TypeError(f"{self.name} must return a pyarrow.Table, not {type(result).__name__}")
        return result


@functools.lru_cache(16)
def _made(step: Step) -> Callable[[pa.Table], pa.Table]:
    return step.make()


class Ending(NamedTuple):
    """The last work on a chunk. It gets the rows and the order to take them in, or None."""

    name: str
    run: Callable[[pa.Table, np.ndarray | None], Iterable[pa.Table]]
    options: dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """What every chunk of a corpus is made by."""

    wanted: Wanted
    provenance: bool
    blocks: int
    steps: tuple[Step, ...] = ()
    ending: Ending | None = None
    report: Callable[[dict[str, int]], Any] | None = None  # Gets each source's tokens in a chunk.

    def make(self, chunk: Chunk) -> Iterator[pa.Table]:
        tables = [self.run_steps(self.read(source), source) for source in chunk.sources]
        if self.report:
            self.report({s.name: self._size(t) for s, t in zip(chunk.sources, tables, strict=True)})
        if not (tables := [table for table in tables if len(table)]):
            return
        schema = merge_schemas([*chunk.schemas, *(table.schema for table in tables)])
        order = _order([len(table) for table in tables], chunk.key)
        table = pa.concat_tables(self._fill(tables.pop(0), schema) for _ in range(len(tables)))
        if self.ending:
            table, order = concat(list(self.ending.run(table, order))), None
        elif order is not None:
            table = pa.table([whole(column) for column in table.columns], schema=schema)
        edges = sorted({len(table) * block // self.blocks for block in range(self.blocks + 1)})
        for block, (start, stop) in enumerate(itertools.pairwise(edges)):
            if not 0 < block < chunk.first_block:
                yield table[start:stop] if order is None else take_rows(table, order[start:stop])

    def _size(self, table: pa.Table) -> int:
        tokens = token_counts(table, self.wanted.tokens)
        return len(table) if tokens is None else int(tokens.sum())

    def read(self, source: SourceParts, only_places: bool = False) -> pa.Table:
        """A source's parts in their order. A piece is read once, however many passes hold it."""
        by_unit: dict[tuple[str, int], list[Part]] = defaultdict(list)
        for part in {id(part): part for part in source.parts}.values():
            by_unit[part.known.file.name, part.unit.number].append(part)
        readers: dict[str, Reader] = {}

        def read_unit(parts: list[Part]) -> dict[int, pa.Table]:
            known = parts[0].known
            if known.file.name not in readers:
                readers[known.file.name] = known.open(self.wanted)
            return dict(self._read_unit(readers[known.file.name], parts, source, only_places))

        # Threads hide a server's latency. For local files they would only add to the memory.
        is_local = isinstance(source.parts[0].known.file.filesystem, pafs.LocalFileSystem)
        with ThreadPoolExecutor(8) as pool:
            found = (map if is_local else pool.map)(read_unit, by_unit.values())
            tables = {key: table for unit in found for key, table in unit.items()}
        schema = merge_schemas(table.schema for table in tables.values())
        tables = {key: conform(tables.pop(key), schema) for key in list(tables)}
        return pa.concat_tables(tables[id(part)] for part in source.parts)

    def _read_unit(
        self, reader: Reader, parts: Sequence[Part], source: SourceParts, only_places: bool
    ) -> Iterator[tuple[int, pa.Table]]:
        numbers = sorted({part.piece for part in parts})
        pieces = reader.pieces(parts[0].unit, parts[0].pieces, numbers, source.schema)
        for number, piece in zip(numbers, pieces, strict=True):
            with reader.file.reporting():
                piece = conform(piece, merge_schemas([source.schema, piece.schema]))
            for part in (part for part in parts if part.piece == number):
                table, rows = piece, np.arange(len(piece))
                if part.cut:
                    tokens = (
                        token_counts(piece, self.wanted.tokens) if source.counts_tokens else None
                    )
                    rows = part.cut.rows(row_sizes(piece) if tokens is None else tokens)
                    table = take_rows(piece, rows)
                if self.provenance or only_places:
                    first_row = part.first_row
                    if only_places and reader.seeks_within_units:  # The index may not have counted.
                        first_row = reader.first_rows(part.pieces)[part.piece]
                    table = table.select([]) if only_places else table
                    table = _with_provenance(table, source.name, reader.file.name, first_row + rows)
                yield id(part), table

    def before_steps(self, source: str, schema: pa.Schema) -> pa.Schema:
        """The columns that `read` gives for files of this schema."""
        if not self.provenance:
            return schema
        return _with_provenance(empty_table(schema), source, "", np.arange(0)).schema

    def run_steps(
        self, table: pa.Table, source: SourceParts, rows: np.ndarray | None = None
    ) -> pa.Table:
        """The steps' result for the `table` read from `source`, or for some `rows` of it."""
        table = table if rows is None else take_rows(table, rows)
        for step in self.steps:
            if len(table):
                try:
                    table = step(table)
                except RowError as error:
                    if step is not self.steps[0]:  # A step before it may have moved the rows.
                        raise ValueError(
                            f"source {source.name!r}, after transform: {error}"
                        ) from None
                    row = error.row if rows is None else int(rows[error.row])
                    (at,) = self.read(source, only_places=True)[row : row + 1].to_pylist()
                    place = f"{at['source_file']}: row {at['source_row']}"
                    raise ValueError(f"{place}: {error.cause}") from None
                if self.provenance and not set(PROVENANCE) <= set(table.column_names):
                    raise ValueError(
                        f"{step.name} dropped the columns {PROVENANCE}, which provenance=True "
                        "adds; keep them in its result"
                    )
        return table

    def _fill(self, table: pa.Table, schema: pa.Schema) -> pa.Table:
        """A source that lacks the labels or a mask which others have is scored in full."""
        if token_counts(table[:0], self.wanted.tokens) is not None:
            tokens = as_lists(table[self.wanted.tokens])
            for name, kind in zip(schema.names, schema.types, strict=True):
                if name in table.column_names or not is_list(kind):
                    continue
                if name == LABELS:
                    table = table.append_column(name, tokens)
                elif is_mask(name):
                    offsets = offsets_of(lengths_of(tokens))
                    ones = pa.LargeListArray.from_arrays(offsets, np.ones(offsets[-1], np.int8))
                    table = table.append_column(name, ones)
        return conform(table, schema)


def _with_provenance(table: pa.Table, source: str, file: str, rows: np.ndarray) -> pa.Table:
    if taken := [name for name in PROVENANCE if name in table.column_names]:
        raise ValueError(
            f"provenance=True adds the columns {taken}, which source {source!r} has already; leave "
            "them out with columns="
        )
    values = pa.repeat(source, len(rows)), pa.repeat(file, len(rows)), pa.array(rows, pa.int64())
    return pa.table([*table.columns, *values], [*table.column_names, *PROVENANCE])


def _order(rows: list[int], key: int | None) -> np.ndarray | None:
    if key is not None:
        return permutation(sum(rows), key)
    if len(rows) == 1:
        return None
    places = np.concatenate([(np.arange(count) + 0.5) / count for count in rows])
    return places.argsort(kind="stable")  # The sources take turns, each in its own order.


def summarize(column: str, block: pa.Table) -> str:
    """A hash of a block that does not depend on where the files lie, or on other sources' types."""
    digest = hashlib.sha256(b"%d" % len(block))
    if token_counts(block[:0], column) is not None:
        digest.update(lengths_of(block[column]).astype("<i8").data)
        digest.update(pc.cast(values_of(block[column]), pa.int64()).to_numpy().astype("<i8").data)
    else:
        block = block.select([name for name in block.column_names if name not in PROVENANCE])
        rows = take_rows(block, np.arange(0, len(block), -(-len(block) // _SUMMARY_ROWS)))
        text = json.dumps(without_nulls(rows.to_pylist()), sort_keys=True, default=str)
        digest.update(text.encode())
    return digest.hexdigest()[:16]
