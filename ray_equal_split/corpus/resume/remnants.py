"""Finds the *remnants*: the tokens that were still unread in the current chunks at a change.

Those chunks are made once more, with a column that says where each sequence came from. The new
mixture then reads the unread ones first, so no token is lost.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from ..._common.arrow import is_list, lengths_of, values_of
from ..._common.names import GROUP_SIZES, SEQ_LENGTHS, SKIPPED
from ..._common.runs import offsets_of
from ..._common.seekable import Consumed
from ..chunk.making import ORIGIN, ChunkWork
from ..chunk.recipe import Recipe
from ..corpus import Corpus
from ..order.chunks import Chunk, Stretch
from ..order.line import Parts, Remnant
from ..order.mixture import Era, Positions, Remnants
from ..parallel import on_cluster

T = TypeVar("T")
Span = tuple[int, int]


class Trace(NamedTuple):
    """Where the rows of a chunk's blocks come from. See `ChunkWork` for what an origin is.

    Attributes:
        lengths: Of all rows of each of the chunk's stretches.
        earlier: The rows of which the chunk got only some parts.
        counts: For each row of the blocks, how many sequences or groups it holds.
        items: For each of those its origin, and its first and last token there. A row that is no
            pack, and a group, are never cut, so they have the tokens from 0 to 1.
    """

    lengths: list[np.ndarray]
    earlier: Parts
    block_rows: list[int]
    counts: np.ndarray
    items: np.ndarray


class Traced(NamedTuple):
    """A begun chunk, and which rows of its blocks are unread."""

    chunk: Chunk
    trace: Trace
    is_left: np.ndarray


class _Left(NamedTuple):
    """What is unread of a stretch of a line, and how much room that takes on the line."""

    is_unread: np.ndarray
    parts: Parts
    length: float


def on_chunks(
    function: Callable[[Recipe, Chunk], T], corpus: Corpus, chunks: list[Chunk]
) -> list[T]:
    run = functools.partial(function, corpus.recipe)
    label = "Making begun chunks again"
    return on_cluster(run, chunks, corpus.options, label, lambda chunk: chunk.files)


def traced(corpus: Corpus, chunks: list[Chunk], consumed: Consumed) -> list[Traced]:
    """Those of the begun `chunks` that have an unread row."""
    traces = on_chunks(_trace, corpus, chunks)
    first_row = consumed.row - sum(traces[0].block_rows[: consumed.block])
    edges = first_row + offsets_of(np.array([len(trace.counts) for trace in traces]))
    is_left = np.arange(edges[0], edges[-1]) >= consumed.frontier
    for rows in consumed.pending:
        is_left[rows.start - first_row : rows.stop - first_row] = True
    found = map(Traced, chunks, traces, np.split(is_left, edges[1:-1] - first_row))
    return [each for each in found if each.is_left.any()]


def remnants_of(corpus: Corpus, begun: list[Traced], era: Era, reached: Positions) -> Remnants:
    """`era` is that of the chunk after these, before which its sources have `reached` so far."""
    found = defaultdict[str, list[tuple[Span, _Left]]](list)
    for each in begun:
        for source, left in _unread_stretches(each):
            found[source.name].append((source.span, left))

    lines, remnants = corpus.lines(), Remnants()
    for name, stretches in found.items():
        end = reached.get(name, era.starts[name])
        for remnant in era.remnants.get(name, ()):  # What no chunk has taken of these stays too.
            if cut := remnant.cut(end, remnant.stop, lines[name].seed):
                is_unread = np.zeros(remnant.rows, bool)
                is_unread[remnant.rows_in(cut)] = True
                parts = remnant.parts.where(is_unread[remnant.parts.rows])
                left = _Left(is_unread, parts, cut.stop - cut.start)
                stretches.append(((remnant.origin, remnant.end), left))
                end = remnant.stop
        if laid := _end_to_end(stretches, end):
            remnants[name] = laid
    return remnants


def _unread_stretches(begun: Traced) -> Iterator[tuple[Stretch, _Left]]:
    trace = begun.trace
    firsts = offsets_of(np.array([len(lengths) for lengths in trace.lengths], np.int64))
    is_left = np.repeat(begun.is_left, trace.counts)
    is_unread = np.zeros(firsts[-1], bool)
    is_unread[trace.items[0, is_left]] = True
    parts = _unread_parts(trace, is_left, firsts[-1])
    shares = parts.shares(firsts[-1]) * is_unread
    earlier_shares = trace.earlier.shares(firsts[-1])

    for number, source in enumerate(begun.chunk.sources):
        first, stop = firsts[number : number + 2]
        lengths = trace.lengths[number]
        taken = (lengths * earlier_shares[first:stop])[source.rows_among(len(lengths))].sum()
        low, high = (source.cut.start, source.cut.stop) if source.cut else source.span
        room = (high - low) * (lengths * shares[first:stop]).sum() / max(1, taken)
        own = parts.where((first <= parts.rows) & (parts.rows < stop), -first)
        yield source, _Left(is_unread[first:stop], own, room)


def _unread_parts(trace: Trace, is_left: np.ndarray, origins: int) -> Parts:
    """The unread tokens of each row of which some other tokens have been read."""
    rows, _, stops = trace.items
    is_begun = np.zeros(origins, bool)
    is_begun[rows[~is_left]] = is_begun[trace.earlier.rows] = True
    wholes = np.zeros(origins, np.int64)
    np.maximum.at(wholes, rows, stops)
    wholes[trace.earlier.rows] = trace.earlier.wholes
    every = Parts(*trace.items, wholes[rows])  # type: ignore[call-arg]
    parts = Parts.joined([every.where(is_left & is_begun[rows])])
    # Neighbours become one sequence again, so that a longer pack can keep their context.
    goes_on = (parts.rows[1:] == parts.rows[:-1]) & (parts.starts[1:] == parts.stops[:-1])
    count = len(parts.rows)
    is_first, is_last = np.r_[True, ~goes_on][:count], np.r_[~goes_on, True][:count]
    return parts.where(is_first)._replace(stops=parts.stops[is_last])


def _end_to_end(stretches: list[tuple[Span, _Left]], end: int) -> list[Remnant]:
    """A remnant for each stretch of the line that has unread rows. The last one stops at `end`."""
    by_span = defaultdict[Span, list[_Left]](list)
    for span, left in stretches:
        if left.is_unread.any():
            by_span[span].append(left)
    remnants: list[Remnant] = []
    for span in sorted(by_span, reverse=True):
        flags, parts, lengths = zip(*by_span[span], strict=True)
        start = end - max(1, round(sum(lengths)))
        remnants.insert(0, Remnant.of(start, end, span, np.any(flags, 0), Parts.joined(parts)))
        end = start
    return remnants


def _trace(recipe: Recipe, chunk: Chunk) -> Trace:
    work = ChunkWork(recipe, chunk, traces=True)
    block_rows, counts, items = [], [np.zeros(0, np.int64)], [np.zeros((3, 0), np.int64)]
    for _, make in work.shuffled(work.read()):
        block_rows.append(len(block := make()))
        if not len(block):
            continue
        column, is_packed = block[ORIGIN], is_list(block[ORIGIN].type)
        counts.append(lengths_of(column) if is_packed else np.ones(len(block), np.int64))
        origins = (values_of(column) if is_packed else column).to_numpy()
        starts, lengths = 0 * origins, 1
        if is_packed and GROUP_SIZES not in block.column_names:
            starts, lengths = (values_of(block[n]).to_numpy() for n in (SKIPPED, SEQ_LENGTHS))
        items.append(np.stack([origins, starts, starts + lengths]))
    return Trace(work.lengths, work.parts, block_rows, np.concatenate(counts), np.hstack(items))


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
            lost += int(remnant.is_unread.sum())
            remnants[name][remnants[name].index(remnant)] = remnant.keeping(np.zeros(count, bool))
    return remnants, lost


def _count_rows(recipe: Recipe, chunk: Chunk) -> int:
    return sum(map(len, ChunkWork(recipe, chunk).read()))


def without_parts(remnants: Remnants) -> tuple[Remnants, int]:
    """The remnants with only their wholly unread rows, and how many other rows they had."""
    kept, lost = Remnants(), 0
    for name, own in remnants.items():
        for remnant in own:
            is_unread, torn = remnant.is_unread, np.unique(remnant.parts.rows)
            is_unread[torn] = False
            kept.setdefault(name, []).append(remnant.keeping(is_unread))
            lost += len(torn)
    return kept, lost
