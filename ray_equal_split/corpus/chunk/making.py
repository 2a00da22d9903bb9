"""The work of one task: read a chunk's pieces, run the stages, shuffle, and cut blocks."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ..._common.arrow import take_rows, whole
from ..._common.chance import permutation
from ..._common.names import SKIPPED
from ..._common.runs import ceil_div, nth_share, offsets_of, ranges
from ..formats.sizes import token_counts
from ..formats.types import RowError, concat
from ..index.splits import check_one_split
from ..order.chunks import Chunk
from ..order.line import Parts
from ..parallel import side_by_side
from .reading import Allowance, StretchReader
from .recipe import Recipe
from .scoring import filled, mixed_schema
from .stages import Ending, Stage
from .summary import note_on, order_digest

ORIGIN = "__origin__"  # A column that the stages do not see, and that stays with its rows.

NumberedBlock = tuple[int, Callable[[], pa.Table]]  # It is copied out only if it is needed.


def make_chunk(
    recipe: Recipe,
    chunk: Chunk,
    noted: bool = False,
    check: Callable[[bytes], None] | None = None,
) -> Iterator[pa.Table]:
    """The chunk's blocks. If `noted`, the first has what `summarize` needs of the whole.

    `check` gets a digest of the rows and their order, before any block is given out.
    """
    work = ChunkWork(recipe, chunk)
    tables = work.read()
    note = note_on(list(map(recipe.lengths_of, tables))) if noted else None
    if check:
        check(order_digest(tables))
    for number, block in work.shuffled(tables):
        if not number:
            yield block().replace_schema_metadata(note) if note else block()
        elif number >= chunk.first_block:
            yield block()


class ChunkWork:
    """The two halves of making a chunk. The second empties the list of tables, to free them.

    If it `traces`, the blocks say where their sequences come from, in the columns `ORIGIN` and
    `SKIPPED`. An origin numbers the rows of all its stretches, also those that it does not take.

    Attributes:
        lengths: If it traces, those of all rows of each stretch.
        parts: Of the origins that a remix has left only partly unread.
    """

    def __init__(self, recipe: Recipe, chunk: Chunk, traces: bool = False) -> None:
        self._traces, self.lengths = traces, list[np.ndarray]()
        self._origins, self.parts = list[np.ndarray](), Parts.joined()
        self._ending = recipe.ending and recipe.ending.under(dict(chunk.packing))
        self._recipe, self._chunk, rules = recipe, chunk, chunk.sizing.rules
        stages = recipe.keeping(chunk.kept).stages
        is_late = rules.shuffles_first and stages and stages[-1].by_row
        self._early = stages[:-1] if is_late else stages
        self._late = stages[-1] if is_late else None
        wanted = recipe.wanted._replace(rules=rules)
        allowance = Allowance(chunk.sizing.chunk_bytes // 2)
        self._readers = [
            StretchReader(source, wanted, chunk.sizing, recipe.provenance, allowance)
            for source in chunk.sources
        ]

    def read(self) -> list[pa.Table]:
        """The rows that it takes of each stretch, after the stages that precede the shuffle."""
        recipe, sources = self._recipe, self._chunk.sources
        read: Iterator[pa.Table] = map(StretchReader.table, self._readers)
        # Of a remnant's stretch few rows may be kept, so only one of them is held at a time.
        if not any(source.remnant for source in sources):
            is_local = all(source.is_local for source in sources)
            read = _drained(side_by_side(StretchReader.table, self._readers, is_local))
        tables, first = [], 0
        for reader, source in zip(self._readers, sources, strict=True):
            table = recipe.run_stages(next(read), source.name, reader.place_of, self._early)
            check_one_split(source.name, [table])
            self.lengths += [recipe.lengths_of(table)] if self._traces else []
            rows = source.rows_among(len(table))
            self._origins.append(first + rows)
            self.parts = Parts.joined([self.parts, source.parts_of(rows, first)])
            first += len(table)
            tables.append(take_rows(table, rows) if source.remnant else table)
            del table
        recipe.reports.passes(self._chunk.passes)
        recipe.reports.damage([text for reader in self._readers for text in reader.damage])
        return tables

    def shuffled(self, tables: list[pa.Table]) -> Iterator[NumberedBlock]:
        """The blocks that come of what `read` has given."""
        if not any(map(len, tables)):
            return iter(())
        for number in range(len(tables)) if self._traces or len(self.parts.rows) else ():
            origins = pa.array(self._origins[number], pa.int64())
            tables[number] = tables[number].append_column(ORIGIN, origins)
        order = _order([len(table) for table in tables if len(table)], self._chunk.key)
        if self._late:
            return self._in_rounds(self._late, tables, order)
        return self._cut(
            self._joined(dict(enumerate(_drained(tables)))), order, self._recipe.blocks
        )

    def _in_rounds(
        self, stage: Stage, tables: list[pa.Table], order: np.ndarray | None
    ) -> Iterator[NumberedBlock]:
        """Shuffle first, and then run `stage` and the ending on a few windows at a time.

        Each round has its own share of the block numbers, so a resume can pass over whole rounds.
        """
        blocks, ending = self._recipe.blocks, self._ending
        tables = [table.combine_chunks() for table in _drained(tables)]
        firsts = offsets_of(np.array([len(table) for table in tables]))
        order = np.arange(firsts[-1]) if order is None else order
        window = ending.window if ending else 1
        windows = ceil_div(len(order), window)
        rounds = min(windows, blocks)
        for turn in range(rounds):
            first, stop = nth_share(blocks, turn, rounds)
            if turn and stop <= self._chunk.first_block:
                continue
            start, end = nth_share(windows, turn, rounds)
            rows = order[start * window : end * window]
            owners = firsts.searchsorted(rows, "right") - 1
            made, places = {}, []
            for owner in np.unique(owners).tolist():
                own = np.flatnonzero(owners == owner)
                made[owner], left = self._by_row(
                    stage, owner, tables[owner], rows[own] - firsts[owner]
                )
                places.append(own[left])
            turns = np.concatenate(places).argsort() if len(made) > 1 else None
            cut = self._cut(self._joined(made), turns, stop - first, exactly=rounds > 1)
            yield from ((first + number, block) for number, block in cut)

    def _by_row(
        self, stage: Stage, owner: int, table: pa.Table, rows: np.ndarray
    ) -> tuple[pa.Table, np.ndarray]:
        """The stage's result for some rows of one stretch, and which of those are left."""
        table, origins = take_rows(table, rows), None
        if ORIGIN in table.column_names:
            table, origins = table.drop_columns(ORIGIN), table[ORIGIN]
        try:
            made, left = stage.with_rows(table)
        except RowError as error:
            reader, row = self._readers[owner], int(rows[error.row])
            if remnant := reader.source.remnant:
                row = int(reader.source.rows_among(remnant.rows)[row])
            place = functools.partial(reader.place_of, row)
            raise self._recipe.located(error, stage, reader.source.name, place) from None
        return made if origins is None else made.append_column(ORIGIN, origins.take(left)), left

    def _joined(self, tables: dict[int, pa.Table]) -> pa.Table:
        """The rows of some stretches end to end. Their tokens are reported."""
        column, totals = self._recipe.wanted.tokens, Counter[str]()
        for owner in tables:
            tokens = token_counts(tables[owner], column)
            count = len(tables[owner]) if tokens is None else int(tokens.sum())
            totals[self._chunk.sources[owner].name] += count
        self._recipe.reports.tokens(totals)
        owners = [owner for owner in tables if len(tables[owner])] or [min(tables)]
        schema = mixed_schema([*self._chunk.schemas, *(tables[n].schema for n in owners)], column)
        return pa.concat_tables(filled(tables.pop(owner), schema, column) for owner in owners)

    def _cut(
        self, table: pa.Table, order: np.ndarray | None, count: int, exactly: bool = False
    ) -> Iterator[NumberedBlock]:
        """Run the ending, and cut the result into `count` blocks, or fewer if some are empty."""
        if ending := self._ending:
            if ORIGIN in table.column_names:
                table, order = self._unread_tokens(ending, table, order)
            table, order = concat(list(ending.run(table, order))), None
        elif order is not None:
            table = pa.table([whole(column) for column in table.columns], schema=table.schema)
        edges = [len(table) * block // count for block in range(count + 1)]
        for number, (start, stop) in enumerate(pairwise(edges if exactly else sorted(set(edges)))):
            if order is None:
                yield number, functools.partial(table.slice, start, stop - start)
            else:
                yield number, functools.partial(take_rows, table, order[start:stop])

    def _unread_tokens(
        self, ending: Ending, table: pa.Table, order: np.ndarray | None
    ) -> tuple[pa.Table, np.ndarray | None]:
        """The rows and their order, with each partly read row replaced by its unread parts."""
        origins = table[ORIGIN].to_numpy()
        table = table.append_column(SKIPPED, [0 * origins])
        table = table if self._traces else table.drop_columns([ORIGIN, SKIPPED])
        firsts, stops = (self.parts.rows.searchsorted(origins, side) for side in ("left", "right"))
        counts = stops - firsts
        if not (counts.any() and ending.with_parts):
            return table, order
        parts, rows = ranges(firsts, counts), np.repeat(np.arange(len(table)), counts)
        # A whole row keeps its place in the table, and the parts lie after the table's end.
        places = np.where(counts, len(table) + offsets_of(counts)[:-1], np.arange(len(table)))
        order = np.arange(len(table)) if order is None else order
        order = ranges(places[order], np.maximum(1, counts)[order])
        return ending.with_parts(
            table, rows, self.parts.starts[parts], self.parts.stops[parts]
        ), order


def _drained(tables: list[pa.Table]) -> Iterator[pa.Table]:
    while tables:
        yield tables.pop(0)


def _order(rows: list[int], key: int | None) -> np.ndarray | None:
    if key is not None:
        return permutation(sum(rows), key)
    if len(rows) == 1:
        return None
    places = np.concatenate([(np.arange(count) + 0.5) / count for count in rows])
    return places.argsort(kind="stable")  # The sources take turns, each in its own order.
