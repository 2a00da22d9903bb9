"""The work of one task: read a chunk's parts, run the steps, shuffle, and cut blocks."""

import contextlib
import functools
import hashlib
import itertools
import json
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._common.arrow import (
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
from .._common.names import LABELS
from .._common.runs import offsets_of
from .._common.seekable import ChunkSummary
from .changes import KnownFile
from .formats import RowError, Wanted, concat, conform, merge_schemas, row_sizes, token_counts
from .order import permutation
from .parts import PROVENANCE, Allowance, PartReader, SourceParts, side_by_side, with_provenance
from .splits import check_one_split
from .steps import Ending, Step

_SUMMARY_ROWS = 64
_NOTE = b"ray_equal_split"  # The key of a chunk's note, in the metadata of its first block.

ORIGIN = "__origin__"  # A column that the steps do not see, and that stays with its rows.

NumberedBlock = tuple[int, Callable[[], pa.Table]]  # It is copied out only if it is needed.


class Chunk(NamedTuple):
    """All that a task needs to make one chunk: the parts to read, and how to order their rows."""

    sources: list[SourceParts]
    schemas: list[pa.Schema]  # Of all sources after the steps, also those with no part here.
    key: int | None  # Of the rows' order. None keeps each source's.
    first_block: int  # Blocks between the very first and this one are not needed.
    sizing: Wanted  # As for `PartReader`. It also has the version of the order.
    passes: dict[str, float]  # How far each source has come at the chunk's end.
    kept: dict[str, str]  # See `Step.kept`.

    @property
    def files(self) -> list[KnownFile]:
        parts = (part for source in self.sources for part in source.parts)
        return list({part.known.file.name: part.known for part in parts}.values())


@dataclass(frozen=True)
class Recipe:
    """What every chunk of a corpus is made by."""

    wanted: Wanted
    provenance: bool
    blocks: int
    steps: tuple[Step, ...] = ()
    ending: Ending | None = None
    report: Callable[[dict[str, int]], Any] | None = None  # Gets more tokens of each source.
    report_passes: Callable[[dict[str, float]], Any] | None = None
    report_damage: Callable[[list[str]], Any] | None = None  # By default, each is a warning.
    attempt: Callable[[Chunk], Any] = contextlib.nullcontext  # A task makes each chunk within it.

    @property
    def kept(self) -> dict[str, str]:
        return {name: value for step in self.steps for name, value in step.kept.items()}

    def keeping(self, kept: dict[str, str]) -> "Recipe":
        """This recipe, with those values in the steps that have such."""
        steps = (
            replace(step, kept={name: kept.get(name, own) for name, own in step.kept.items()})
            for step in self.steps
        )
        return replace(self, steps=tuple(steps))

    def make(self, chunk: Chunk, noted: bool = False) -> Iterator[pa.Table]:
        """The chunk's blocks. If `noted`, the first has what `summarize` needs of the whole."""
        readers, tables = self.read(chunk)
        for number, source in enumerate(chunk.sources):
            if source.remnant:
                tables[number] = take_rows(tables[number], source.rows_among(len(tables[number])))
        note = {_NOTE: self._note(tables)} if noted else None
        for number, block in self.shuffled(chunk, readers, tables):
            if not number:
                yield block().replace_schema_metadata(note) if note else block()
            elif number >= chunk.first_block:
                yield block()

    def read(self, chunk: Chunk) -> tuple[list[PartReader], list[pa.Table]]:
        """A table for each of the chunk's sources, after the steps that precede the shuffle."""
        wanted = self.wanted._replace(order=chunk.sizing.order)
        how = wanted, chunk.sizing, self.provenance, Allowance(wanted.chunk_bytes // 2)
        readers = [PartReader(source, *how) for source in chunk.sources]
        is_local = all(source.is_local for source in chunk.sources)
        tables = side_by_side(PartReader.table, readers, is_local)
        if self.report_passes:
            self.report_passes(chunk.passes)
        self._tell([text for reader in readers for text in reader.damage])
        steps, _ = self._around_shuffle(chunk)
        for number, reader in enumerate(readers):
            name = reader.source.name
            tables[number] = self.run_steps(tables[number], name, reader.place_of, steps)
            check_one_split(name, [tables[number]])
        return readers, tables

    def shuffled(
        self, chunk: Chunk, readers: list[PartReader], tables: list[pa.Table]
    ) -> Iterator[NumberedBlock]:
        """The blocks that come of what `read` has given."""
        _, late = self._around_shuffle(chunk)
        if not late:
            self._count(readers, tables)
        if not any(map(len, tables)):
            return iter(())
        order = _order([len(table) for table in tables if len(table)], chunk.key)
        if late:
            return self._in_rounds(late, chunk, readers, tables, order)
        return self._cut(self._joined(tables, chunk), order, self.blocks)

    def _around_shuffle(self, chunk: Chunk) -> tuple[tuple[Step, ...], Step | None]:
        """The steps before the shuffle, and the one after it."""
        steps = self.keeping(chunk.kept).steps
        if steps and steps[-1].by_row and chunk.sizing.order > 1:
            return steps[:-1], steps[-1]
        return steps, None

    def _in_rounds(
        self,
        step: Step,
        chunk: Chunk,
        readers: list[PartReader],
        tables: list[pa.Table],
        order: np.ndarray | None,
    ) -> Iterator[NumberedBlock]:
        """Shuffle first, and then run `step` and the ending on a few windows at a time.

        Each round has its own share of the block numbers, so a resume can pass over whole rounds.
        """
        firsts = offsets_of(np.array([len(table) for table in tables]))
        order = np.arange(firsts[-1]) if order is None else order
        window = (self.ending.window or len(order)) if self.ending else 1
        windows = -(-len(order) // window)
        rounds = min(windows, self.blocks)
        for number, table in enumerate(tables):
            tables[number] = table.combine_chunks()
        for turn in range(rounds):
            first, stop = (self.blocks * edge // rounds for edge in (turn, turn + 1))
            if turn and stop <= chunk.first_block:
                continue
            start, end = (windows * edge // rounds * window for edge in (turn, turn + 1))
            rows = order[start:end]
            owners = firsts.searchsorted(rows, "right") - 1
            made, places, active = [], [], np.unique(owners).tolist()
            for number in active:
                own = np.flatnonzero(owners == number)
                table, left = self._by_row(
                    step, tables[number], rows[own] - firsts[number], readers[number]
                )
                made.append(table)
                places.append(own[left])
            self._count([readers[number] for number in active], made)
            turns = np.concatenate(places).argsort() if len(made) > 1 else None
            blocks = self._cut(self._joined(made, chunk), turns, stop - first, exactly=rounds > 1)
            yield from ((first + number, block) for number, block in blocks)

    def _by_row(
        self, step: Step, table: pa.Table, rows: np.ndarray, reader: PartReader
    ) -> tuple[pa.Table, np.ndarray]:
        table, origins = take_rows(table, rows), None
        if ORIGIN in table.column_names:
            table, origins = table.drop_columns(ORIGIN), table[ORIGIN]
        try:
            made, left = step.with_rows(table)
        except RowError as error:
            row, name = int(rows[error.row]), reader.source.name
            if reader.source.remnant:
                row = int(reader.source.rows_among(reader.source.remnant.rows)[row])
            raise self._located(error, step, name, lambda: reader.place_of(row)) from None
        return made if origins is None else made.append_column(ORIGIN, origins.take(left)), left

    def _joined(self, tables: list[pa.Table], chunk: Chunk) -> pa.Table:
        """The sources' rows end to end. It empties `tables`, to free each as soon as it can."""
        tables[:] = [table for table in tables if len(table)] or tables[:1]
        schemas, tokens = [*chunk.schemas, *(table.schema for table in tables)], self.wanted.tokens
        schema = merge_schemas(schemas)
        if LABELS in schema.names and is_list(schema.field(LABELS).type):
            unlabelled = (s for s in schemas if LABELS not in s.names and tokens in s.names)
            filled = (pa.schema({LABELS: each.field(tokens).type}) for each in unlabelled)
            schema = merge_schemas([schema, *filled])  # Labels must hold those sources' tokens.
        return pa.concat_tables(self._fill(tables.pop(0), schema) for _ in range(len(tables)))

    def _cut(
        self, table: pa.Table, order: np.ndarray | None, count: int, exactly: bool = False
    ) -> Iterator[NumberedBlock]:
        """Run the ending, and cut the result into `count` blocks, or fewer if some are empty."""
        if self.ending:
            table, order = concat(list(self.ending.run(table, order))), None
        elif order is not None:
            table = pa.table([whole(column) for column in table.columns], schema=table.schema)
        edges = [len(table) * block // count for block in range(count + 1)]
        for number, (start, stop) in enumerate(
            itertools.pairwise(edges if exactly else sorted(set(edges)))
        ):
            if order is None:
                yield number, functools.partial(table.slice, start, stop - start)
            else:
                yield number, functools.partial(take_rows, table, order[start:stop])

    def _tell(self, damage: list[str]) -> None:
        if damage and self.report_damage:
            self.report_damage(damage)
        for text in () if self.report_damage else damage:
            warnings.warn(f"skipped {text}", stacklevel=1)

    def _count(self, readers: Sequence[PartReader], tables: Sequence[pa.Table]) -> None:
        if self.report:
            totals = Counter[str]()
            for reader, table in zip(readers, tables, strict=True):
                tokens = token_counts(table, self.wanted.tokens)
                totals[reader.source.name] += len(table) if tokens is None else int(tokens.sum())
            self.report(dict(totals))

    def _note(self, tables: Sequence[pa.Table]) -> bytes:
        """How many rows are shuffled together, and a checksum of their lengths."""
        checksum = 0
        for table in tables:
            checksum = zlib.crc32(self.lengths_of(table).astype("<i8").data, checksum)
        return b"%d %08x" % (sum(map(len, tables)), checksum)

    def lengths_of(self, table: pa.Table) -> np.ndarray:
        """Each row's tokens, or its bytes if it has none."""
        tokens = token_counts(table, self.wanted.tokens)
        return self.sizes_of(table) if tokens is None else tokens

    def sizes_of(self, table: pa.Table) -> np.ndarray:
        """Each row's bytes, without its provenance, which depends on where the files lie."""
        return row_sizes(table.drop_columns(list(PROVENANCE)) if self.provenance else table)

    def before_steps(self, source: str, schema: pa.Schema) -> pa.Schema:
        """The columns that the first step gets for files of this schema."""
        if not self.provenance:
            return schema
        return with_provenance(empty_table(schema), source, "", np.arange(0)).schema

    def run_steps(
        self, table: pa.Table, source: str, place_of: Callable[[int], str], steps: Sequence[Step]
    ) -> pa.Table:
        """The result of some first `steps` for rows of a source. `place_of` names such a row."""
        for step in steps:
            if len(table):
                try:
                    table = step(table)
                except RowError as error:
                    place = functools.partial(place_of, error.row)
                    raise self._located(error, step, source, place) from None
                if self.provenance and not set(PROVENANCE) <= set(table.column_names):
                    raise ValueError(
                        f"{step.name} dropped the columns {PROVENANCE}, which provenance=True "
                        "adds; keep them in its result"
                    )
        return table

    def _located(
        self, error: RowError, step: Step, source: str, place: Callable[[], str]
    ) -> ValueError:
        if step.id != self.steps[0].id:  # A step before it may have moved the rows.
            return ValueError(f"source {source!r}, after transform: {error}")
        return ValueError(f"{place()}: {error.cause}")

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


def _order(rows: list[int], key: int | None) -> np.ndarray | None:
    if key is not None:
        return permutation(sum(rows), key)
    if len(rows) == 1:
        return None
    places = np.concatenate([(np.arange(count) + 0.5) / count for count in rows])
    return places.argsort(kind="stable")  # The sources take turns, each in its own order.


def summarize(column: str, block: pa.Table) -> ChunkSummary:
    """A chunk by its first block. It ignores where the files lie, and other sources' types."""
    rows, checksum = block.schema.metadata[_NOTE].decode().split()
    return ChunkSummary(int(rows), checksum, _digest(column, block))


def _digest(column: str, block: pa.Table) -> str:
    digest = hashlib.sha256(b"%d" % len(block))
    if token_counts(block[:0], column) is not None:
        digest.update(lengths_of(block[column]).astype("<i8").data)
        digest.update(pc.cast(values_of(block[column]), pa.int64()).to_numpy().astype("<i8").data)
    else:
        block = block.select([name for name in block.column_names if name not in PROVENANCE])
        rows = take_rows(block, np.arange(0, len(block), -(-len(block) // _SUMMARY_ROWS) or 1))
        text = json.dumps(without_nulls(rows.to_pylist()), sort_keys=True, default=str)
        digest.update(text.encode())
    return digest.hexdigest()[:16]
