"""Finds the rows that a state has left unread in its begun chunks, for a remix to mix anew.

The chunks are made once more, with each row's origin in a column of its own.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from ..._common.arrow import is_list, lengths_of, take_rows, values_of
from ..._common.runs import offsets_of
from ..._common.seekable import Consumed
from ..chunk.making import ORIGIN, ChunkWork
from ..chunk.recipe import Recipe
from ..corpus import Corpus
from ..order.chunks import Chunk, Stretch
from ..order.line import Remnant
from ..order.mixture import Era, Positions, Remnants
from ..parallel import on_cluster

T = TypeVar("T")

# So little of the old mixture may still follow a remix.
_SHARE_OF_AN_EPOCH, _STEPS = 0.01, 4


class StatePlace(NamedTuple):
    """Where a state lies."""

    epoch: int
    begun: int  # No chunk from this one on has a consumed row.
    consumed: Consumed | None


class Trace(NamedTuple):
    """Where the rows of a chunk's blocks come from. An origin counts the rows that it has read."""

    lengths: list[np.ndarray]  # Of each of those, for each of the chunk's sources.
    block_rows: list[int]
    counts: np.ndarray  # For each row of the blocks, how many origins it has.
    origins: np.ndarray


class Unread(NamedTuple):
    """What the begun chunks leave to a new mixture."""

    remnants: Remnants
    torn: int  # Rows that `pack` has cut, of which only some parts were consumed.


class _Left(NamedTuple):
    """Some unread rows of a stretch of a line, and how much room they take on the line."""

    is_unread: np.ndarray
    length: float


def on_chunks(
    function: Callable[[Recipe, Chunk], T], corpus: Corpus, chunks: list[Chunk]
) -> list[T]:
    run = functools.partial(function, corpus.recipe)
    label = "Making begun chunks again"
    return on_cluster(run, chunks, corpus.options, label, lambda chunk: chunk.files)


def unread_rows(
    corpus: Corpus, place: StatePlace, first: int, era: Era, reached: Positions
) -> Unread | None:
    """None if so little is left of the chunks from `first` on that they may finish as they are.

    `era` is the one of the chunk after them, before which its sources have `reached` so far.
    """
    few_chunks = _SHARE_OF_AN_EPOCH * corpus.first_era.end(0)
    consumed = place.consumed
    if not consumed or place.begun - first <= few_chunks:
        return None
    chunks = list(islice(corpus.chunks(place.epoch, first), place.begun - first))
    traces = on_chunks(_trace, corpus, chunks)
    first_row = consumed.row - sum(traces[0].block_rows[: consumed.block])
    edges = first_row + offsets_of(np.array([len(trace.counts) for trace in traces]))
    is_left = np.arange(edges[0], edges[-1]) >= consumed.frontier
    for rows in consumed.pending:
        is_left[rows.start - first_row : rows.stop - first_row] = True
    by_chunk = np.split(is_left, edges[1:-1] - first_row)
    chunks_left = sum(left.mean() for left in by_chunk if len(left))
    if is_left.sum() <= _STEPS * consumed.step_rows or chunks_left <= few_chunks:
        return None

    found, torn = defaultdict[str, list[tuple[tuple[int, int], _Left]]](list), 0
    for chunk, trace, left in zip(chunks, traces, by_chunk, strict=True):
        firsts = offsets_of(np.array([len(lengths) for lengths in trace.lengths], np.int64))
        is_unread, is_read = np.zeros((2, firsts[-1]), bool)
        is_unread[trace.origins[np.repeat(left, trace.counts)]] = True
        is_read[trace.origins[np.repeat(~left, trace.counts)]] = True
        torn += int((is_unread & is_read).sum())
        flags = np.split(is_unread & ~is_read, firsts[1:-1])
        for source, lengths, own in zip(chunk.sources, trace.lengths, flags, strict=False):
            found[source.name].append((source.span, _stretch(source, lengths, own)))

    lines, remnants = corpus.lines(), Remnants()
    for name, stretches in found.items():
        end = reached.get(name, era.starts[name])
        for remnant in era.remnants.get(name, ()):  # What no chunk has taken of these stays too.
            if cut := remnant.cut(end, remnant.stop, lines[name].seed):
                is_unread = np.zeros(remnant.rows, bool)
                is_unread[remnant.rows_in(cut)] = True
                span = remnant.origin, remnant.end
                stretches.append((span, _Left(is_unread, cut.stop - cut.start)))
                end = remnant.stop
        if laid := _end_to_end(stretches, end):
            remnants[name] = laid
    return Unread(remnants, torn)


def _stretch(source: Stretch, lengths: np.ndarray, is_unread: np.ndarray) -> _Left:
    start, stop = (source.cut.start, source.cut.stop) if source.cut else source.span
    taken = lengths[source.rows_among(len(lengths))].sum()
    return _Left(is_unread, (stop - start) * lengths[is_unread].sum() / max(1, taken))


def _end_to_end(stretches: list[tuple[tuple[int, int], _Left]], end: int) -> list[Remnant]:
    """A remnant for each stretch of the line that has unread rows. The last one stops at `end`."""
    merged: dict[tuple[int, int], _Left] = {}
    for span, (is_unread, length) in stretches:
        if is_unread.any():
            known = merged.get(span, _Left(is_unread, 0))
            merged[span] = _Left(known.is_unread | is_unread, known.length + length)
    remnants: list[Remnant] = []
    for span, (is_unread, length) in sorted(merged.items(), reverse=True):
        start = end - max(1, round(length))
        remnants.insert(0, Remnant.of(start, end, *span, is_unread))
        end = start
    return remnants


def _trace(recipe: Recipe, chunk: Chunk) -> Trace:
    work = ChunkWork(recipe, chunk)
    tables = work.read()
    lengths, first = list(map(recipe.lengths_of, tables)), 0
    for number, source in enumerate(chunk.sources):
        rows = source.rows_among(len(lengths[number]))
        table = take_rows(tables[number], rows) if source.remnant else tables[number]
        tables[number] = table.append_column(ORIGIN, pa.array(first + rows, pa.int64()))
        first += len(lengths[number])
    block_rows = []
    counts = [np.zeros(0, np.int64)]
    origins = [np.zeros(0, np.int64)]
    for _, make in work.shuffled(tables):
        block_rows.append(len(block := make()))
        if len(block):
            column, is_packed = block[ORIGIN], is_list(block[ORIGIN].type)
            counts.append(lengths_of(column) if is_packed else np.ones(len(block), np.int64))
            origins.append((values_of(column) if is_packed else column).to_numpy())
    return Trace(lengths, block_rows, np.concatenate(counts), np.concatenate(origins))


def still_fitting(corpus: Corpus, era: Era) -> tuple[Remnants, int]:
    """The era's remnants, with no unread row in those whose stretch now gives other rows.

    Also returns how many unread rows those had.
    """
    lines = corpus.lines()
    own = [(n, each) for n, found in era.remnants.items() if n in lines for each in found]
    chunks = []
    for name, remnant in own:
        stretches = corpus.stretches_between(name, lines[name], remnant.origin, remnant.end, [])
        chunks.append(Chunk(list(stretches), [], None, 0, corpus.sizing, {}, corpus.recipe.kept))
    counts = on_chunks(_count_rows, corpus, chunks)
    remnants = {name: list(found) for name, found in era.remnants.items()}
    lost = 0
    for (name, remnant), count in zip(own, counts, strict=True):
        if count != remnant.rows:
            cut = remnant.cut(remnant.start, remnant.stop, None)
            lost += len(remnant.rows_in(cut)) if cut else 0
            emptied = Remnant.of(
                remnant.start, remnant.stop, remnant.origin, remnant.end, np.zeros(count, bool)
            )
            remnants[name][remnants[name].index(remnant)] = emptied
    return remnants, lost


def _count_rows(recipe: Recipe, chunk: Chunk) -> int:
    return sum(map(len, ChunkWork(recipe, chunk).read()))
