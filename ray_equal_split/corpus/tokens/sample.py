"""Runs a corpus's stages on a seeded sample, to learn each source's columns and tokens.

Pieces from all over a source are read once. They show how its bytes are spread over rows of each
size, and give a sample of those rows. The stages run on ever more of the sample, until the tokens
for each byte are known well enough for each size. A filter on length then costs little accuracy.
"""

import functools
import threading
from collections import Counter
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from ..._common.arrow import lengths_of, take_rows
from ..._common.chance import permutation, random_key
from ..chunk.recipe import Recipe
from ..formats.base import Wanted
from ..formats.sizes import has_tokens
from ..formats.types import conform, merge_schemas
from ..index.pieces import Piece, files_behind, read_together
from ..index.source_index import SourceIndex
from ..options import CorpusOptions
from ..order.chunks import Stretch
from ..order.line import Line, Slot
from ..parallel import on_cluster

T = TypeVar("T")

_LEAST_PIECES, _MOST_PIECES, _READ_BYTES = 64, 512, 128 << 20  # Of each source.
_SLICE_BYTES, _MOST_SLICES = 1 << 20, 32  # The sample is in slices, each of all sizes of rows.
_ROUNDS = 4, 16, 32  # After so many slices, the stages stop if the result is good enough.
_ALL_SAMPLES_BYTES = 256 << 20
_GOOD_ERROR = 0.008
_CLASSES = 40  # Class `n` has the rows of 2**n bytes up to twice that.


class Measured(NamedTuple):
    """A source's columns and its number of tokens, after the corpus's stages."""

    schema: pa.Schema | None  # After the stages.
    tokens: int | None  # In one pass, if the rows have tokens by then.
    error: float = 0.0  # The standard error of `tokens`, as a share of it.
    is_exact: bool = False  # Whether `tokens` comes from the files' own records, and no sample.


class Sample(NamedTuple):
    """Rows of a source before any stage, from the smallest to the largest."""

    table: pa.Table
    origins: np.ndarray  # For each row, its piece and its place in that.
    source: Stretch
    spread: np.ndarray  # For each draw of a piece, the source's bytes that it stands for, by class.
    read: float  # The share of the source's pieces that were read.


class Samples:
    """The samples of a corpus's sources, kept so that a further stage need not read them again."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, Wanted, bool], Sample] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Samples, ()

    def of(self, index: SourceIndex, recipe: Recipe, options: CorpusOptions) -> Sample:
        key = index.name, recipe.wanted, bool(options.weights)
        sample = self._kept.get(key) or draw(index, recipe, options)
        with self._lock:
            kept = {other: each for other, each in self._kept.items() if other[1] == recipe.wanted}
            nbytes = sum(each.table.nbytes for each in (sample, *kept.values()))
            self._kept = kept | {key: sample} if nbytes <= _ALL_SAMPLES_BYTES else kept
        return sample


def draw(index: SourceIndex, recipe: Recipe, options: CorpusOptions) -> Sample:
    """Read pieces that are evenly spread over the files, so that a sorted source shows whole."""
    line = Line.of(index, None)
    pieces = int(index.units["pieces"].sum())
    draws = min(max(_READ_BYTES * pieces // index.nbytes, _LEAST_PIECES), _MOST_PIECES)
    if not options.weights:  # Only the columns are needed.
        draws = _LEAST_PIECES
    if pieces <= draws:
        picks = list(line.slots(0, line.length))
        weights = dict.fromkeys(picks, 1.0)
    else:
        offset = random_key(options.seed, index.name, "sample") % line.length
        places = ((offset + i * line.length) // draws for i in range(draws))
        picks = [next(line.slots(at, at + 1))._replace(cut=None) for at in places]
        weights = {pick: line.length / draws / _length(index, pick) for pick in picks}
    slices = _MOST_SLICES if options.weights else _ROUNDS[0]
    nbytes = min(slices * _SLICE_BYTES, _ALL_SAMPLES_BYTES // len(options.sources))
    hits = Counter(picks)
    share = max(nbytes, _ROUNDS[0] * _SLICE_BYTES) / index.nbytes

    distinct = list(hits)
    source = Stretch(index.name, index.schema, [index.piece(*pick) for pick in distinct])
    shares = [share * hits[pick] * weights[pick] for pick in distinct]
    keys = [random_key(options.seed, index.name, pick.unit, pick.piece) for pick in distinct]
    found = map_pieces(functools.partial(_draw_rows, recipe), source, recipe, options, shares, keys)
    tables, rows, spreads = zip(*found, strict=True)
    schema = recipe.reader(source).common_schema(tables)
    table = pa.concat_tables(conform(table, schema) for table in tables)
    origins = np.c_[np.repeat(range(len(rows)), list(map(len, rows))), np.concatenate(rows)]
    by_size = recipe.sizes_of(table).argsort(kind="stable")
    spread_of = dict(zip(hits, spreads, strict=True))
    spread = np.array([spread_of[pick] * weights[pick] for pick in picks])
    return Sample(take_rows(table, by_size), origins[by_size], source, spread, len(hits) / pieces)


def _length(index: SourceIndex, pick: Slot) -> float:
    unit = index.units[pick.unit]
    return float(max(unit["tokens" if index.counts_tokens else "nbytes"] / unit["pieces"], 1))


def map_pieces(
    function: Callable[..., T], source: Stretch, recipe: Recipe, options: CorpusOptions, *more: Any
) -> list[T]:
    """`function(piece, its rows, ...)` for each piece, with its item of each list in `more`."""
    given = {id(p): own for p, *own in zip(source.pieces, *more, strict=True)}
    groups = [sorted(group, key=lambda p: p.number) for group in read_together(source.pieces)]
    jobs = [(group, [given[id(piece)] for piece in group]) for group in groups]
    run = functools.partial(_map_group, function, recipe, source._replace(pieces=[]))
    label = f"Sampling {source.name}"
    results = on_cluster(run, jobs, options, label, lambda job: files_behind(job[0]))
    found = dict(zip(map(id, chain(*groups)), chain(*results), strict=True))
    return [found[id(piece)] for piece in source.pieces]


def _map_group(
    function: Callable[..., T], recipe: Recipe, source: Stretch, job: tuple[list[Piece], list[Any]]
) -> list[T]:
    pieces, more = job
    read = recipe.reader(source).of_unit(pieces)
    return [function(*each, *own) for each, own in zip(read, more, strict=True)]


def _draw_rows(
    recipe: Recipe, _: Piece, table: pa.Table, share: float, key: int
) -> tuple[pa.Table, np.ndarray, np.ndarray]:
    """A share of a piece's rows, their places in it, and its bytes in each class."""
    sizes = recipe.sizes_of(table)
    count = min(len(table), max(1, int(share * len(table) + key % 1000 / 1000)))
    rows = np.sort(permutation(len(table), key)[:count])
    return take_rows(table, rows), rows, np.bincount(_classes(sizes), sizes, _CLASSES)


def _classes(sizes: np.ndarray) -> np.ndarray:
    return np.log2(sizes).astype(np.int64)


def measure(sample: Sample, recipe: Recipe, options: CorpusOptions) -> Measured:
    sizes, spread = recipe.sizes_of(sample.table), sample.spread
    classes, count = _classes(sizes), _MOST_SLICES
    while count > _ROUNDS[0] and sizes.sum() <= count // 2 * _SLICE_BYTES:
        count //= 2
    is_whole = sample.read == 1 and sizes.sum() == spread.sum()
    if count == _ROUNDS[0] and (is_whole or not options.weights):  # Then one run tells all.
        classes, count = np.zeros_like(classes), 1
        spread = np.pad(spread.sum(axis=1, keepdims=True), ((0, 0), (0, _CLASSES - 1)))
    # In this order, any first few slices are evenly spaced among the rows.
    starts = sorted(range(count), key=lambda start: f"{start:08b}"[::-1])
    slices = [np.arange(start, len(sizes), count) for start in starts]
    run = functools.partial(_count_tokens, recipe, sample.source)
    label = f"Counting the tokens of {sample.source.name}"
    files = files_behind(sample.source.pieces)

    results: list[tuple[list[pa.Schema], np.ndarray]] = []
    for stop in sorted({min(stop, count) for stop in _ROUNDS}):
        jobs = [
            (take_rows(sample.table, rows), sample.origins[rows], classes[rows])
            for rows in slices[len(results) : stop]
        ]
        results += on_cluster(run, jobs, options, label, lambda _: files)
        schemas = [schema for found, _ in results for schema in found]
        schema = merge_schemas(schemas) if schemas else None
        if schema is not None and not has_tokens(schema, options.column):
            return Measured(schema, None)
        nbytes = [np.bincount(classes[rows], sizes[rows], _CLASSES) for rows in slices[:stop]]
        tokens = np.array([found for _, found in results])
        total, row_error, piece_error = estimate(tokens, np.array(nbytes), spread, sample.read)
        if not options.weights or (total and row_error <= _GOOD_ERROR):
            break
    return Measured(schema, total, float(np.hypot(row_error, piece_error)))


def _count_tokens(
    recipe: Recipe, source: Stretch, job: tuple[pa.Table, np.ndarray, np.ndarray]
) -> tuple[list[pa.Schema], np.ndarray]:
    """For one slice: the columns that the stages give, and the tokens in each class."""

    def place_of(origins: np.ndarray, row: int) -> str:
        piece, within = origins[row].tolist()
        return recipe.reader(source._replace(pieces=[source.pieces[piece]])).place_of(within)

    (table, origins, classes), schemas, tokens = job, [], np.zeros(_CLASSES)
    for number in np.unique(classes):
        rows = np.flatnonzero(classes == number)
        places = functools.partial(place_of, origins[rows])
        made = recipe.run_stages(take_rows(table, rows), source.name, places, recipe.stages)
        if len(made):
            schemas.append(made.schema.remove_metadata())
            if has_tokens(made.schema, recipe.wanted.tokens):
                tokens[number] = lengths_of(made[recipe.wanted.tokens]).sum()
    return schemas, tokens


def estimate(
    tokens: np.ndarray, nbytes: np.ndarray, spread: np.ndarray, read: float
) -> tuple[int, float, float]:
    """A source's tokens, and its relative errors from the choice of rows and that of pieces.

    `tokens` and `nbytes` have a row for each slice that was run, and a column for each class.
    """
    sampled, in_source = nbytes.sum(axis=0), spread.sum(axis=0)
    if not len(seen := np.flatnonzero(sampled)):
        return 0, 0.0, 0.0
    # A class with no row in the sample is taken to be like its neighbours.
    rates = np.interp(np.arange(_CLASSES), seen, tokens.sum(axis=0)[seen] / sampled[seen])
    if not (total := float(rates @ in_source)):
        return 0, 0.0, 0.0
    unsampled = np.maximum(0, in_source - sampled)
    reach = np.sqrt(in_source * unsampled) / np.maximum(1, sampled)
    residuals = (tokens - rates * nbytes) @ reach
    unknown = float((rates * in_source)[sampled == 0].sum()) / 2
    row_variance = float(residuals @ residuals) * len(tokens) / max(1, len(tokens) - 1) + unknown**2
    # Neighbouring pieces stand for a stretch of the files, so their differences show the error.
    stages = np.diff(spread @ rates)
    piece_variance = float(stages @ stages) / 2 * (1 - read)
    return round(total), row_variance**0.5 / total, piece_variance**0.5 / total
