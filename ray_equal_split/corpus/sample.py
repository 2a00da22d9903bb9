"""Runs a corpus's steps on a seeded sample, to learn each source's columns and tokens.

Pieces from all over a source are read once. They show how its bytes are spread over rows of each
size, and give a sample of those rows. The steps run on ever more of the sample, until the tokens
for each byte are known well enough for each size. A filter on length then costs little accuracy.
"""

import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .._common.arrow import empty_table, lengths_of, take_rows
from .._common.progress import ProgressLine
from .chunk import Recipe
from .formats import Wanted, conform, merge_schemas, token_counts
from .index import SourceIndex
from .options import CorpusOptions
from .order import Stretch, permutation, random_key
from .parallel import map_on_cluster
from .parts import Part, PartReader, SourceParts

_LEAST_PIECES, _MOST_PIECES, _READ_BYTES = 64, 512, 128 << 20  # Of each source.
_SLICE_BYTES, _MOST_SLICES = 1 << 20, 32  # The sample is in slices, each of all sizes of rows.
_ROUNDS = 4, 16, 32  # After so many slices, the steps stop if the result is good enough.
_ALL_SAMPLES_BYTES = 256 << 20
_GOOD_ERROR = 0.008
_CLASSES = 40  # Class `n` has the rows of 2**n bytes up to twice that.


class Measured(NamedTuple):
    """A source's columns and its number of tokens, after the corpus's steps."""

    schema: pa.Schema | None  # After the steps.
    tokens: int | None  # In one pass, if the rows have tokens by then.
    error: float = 0.0  # The standard error of `tokens`, as a share of it.
    is_exact: bool = False  # Whether `tokens` comes from the files' own records, and no sample.


class Sample(NamedTuple):
    """Rows of a source before any step, from the smallest to the largest."""

    table: pa.Table
    origins: np.ndarray  # For each row, its part and its place in that.
    parts: list[Part]
    spread: np.ndarray  # For each draw of a piece, the source's bytes that it stands for, by class.
    read: float  # The share of the source's pieces that were read.


class Samples:
    """The samples of a corpus's sources, kept so that a further step need not read them again."""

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


def needs_sample(index: SourceIndex, recipe: Recipe, options: CorpusOptions) -> bool:
    has_tokens = token_counts(empty_table(index.schema), options.column) is not None
    return bool(recipe.steps or (options.weights and has_tokens and not index.counts_tokens))


def known_without_sample(index: SourceIndex, recipe: Recipe) -> Measured:
    tokens = int(index.sizes.sum()) if index.counts_tokens else None
    return Measured(recipe.before_steps(index.name, index.schema), tokens, is_exact=True)


def keeps_its_tokens(index: SourceIndex, recipe: Recipe) -> bool:
    """Whether the files' own count of tokens still holds after the steps."""
    return index.counts_tokens and all(step.keeps_tokens(index.schema) for step in recipe.steps)


def draw(index: SourceIndex, recipe: Recipe, options: CorpusOptions) -> Sample:
    """Read pieces that are evenly spread over the files, so that a sorted source shows whole."""
    line, pieces = index.line(None), int(index.units["pieces"].sum())
    draws = min(max(_READ_BYTES * pieces // index.nbytes, _LEAST_PIECES), _MOST_PIECES)
    if not options.weights:  # Only the columns are needed.
        draws = _LEAST_PIECES
    if pieces <= draws:
        picks = list(line.stretches(0, line.length))
        weights = dict.fromkeys(picks, 1.0)
    else:
        offset = random_key(options.seed, index.name, "sample") % line.length
        places = ((offset + i * line.length) // draws for i in range(draws))
        picks = [next(line.stretches(at, at + 1))._replace(cut=None) for at in places]
        weights = {pick: line.length / draws / _length(index, pick) for pick in picks}
    slices = _MOST_SLICES if options.weights else _ROUNDS[0]
    nbytes = min(slices * _SLICE_BYTES, _ALL_SAMPLES_BYTES // len(options.sources))
    hits, share = Counter(picks), max(nbytes, _ROUNDS[0] * _SLICE_BYTES) / index.nbytes

    by_unit = defaultdict(list)  # A unit is decoded once, however many of its pieces are drawn.
    for pick, count in hits.items():
        key = random_key(options.seed, index.name, pick.unit, pick.piece)
        by_unit[pick.unit].append((index.part(pick), share * count * weights[pick], key))
    jobs = []
    for found in by_unit.values():
        jobs += (
            [[each] for each in found] if found[0][0].known.reader.seeks_within_units else [found]
        )
    source = SourceParts(index.name, index.schema, False, [])
    progress = ProgressLine(
        f"Sampled {{:,}} of {len(jobs):,} pieces, to count tokens and find columns."
    )
    results = map_on_cluster(
        functools.partial(_draw_rows, recipe, source),
        jobs,
        options.task_options,
        progress,
        lambda failed: (job[0][0].known.file.name for job in failed),
    )
    tables, rows, spreads = zip(*(piece for result in results for piece in result), strict=True)
    schema = _reader(recipe, source).common_schema(tables)
    table = pa.concat_tables(conform(table, schema) for table in tables)
    origins = np.c_[np.repeat(range(len(rows)), list(map(len, rows))), np.concatenate(rows)]
    by_size = recipe.sizes_of(table).argsort(kind="stable")
    spread_of = dict(zip(hits, spreads, strict=True))
    spread = np.array([spread_of[pick] * weights[pick] for pick in picks])
    parts = [part for job in jobs for part, _, _ in job]
    return Sample(take_rows(table, by_size), origins[by_size], parts, spread, len(hits) / pieces)


def _length(index: SourceIndex, pick: Stretch) -> float:
    unit = index.units[pick.unit]
    return float(max(unit["tokens" if index.counts_tokens else "nbytes"] / unit["pieces"], 1))


def _reader(recipe: Recipe, source: SourceParts) -> PartReader:
    return PartReader(source, recipe.wanted, recipe.wanted, recipe.provenance)


def _draw_rows(
    recipe: Recipe, source: SourceParts, jobs: Sequence[list[tuple[Part, float, int]]]
) -> list[list[tuple[pa.Table, np.ndarray, np.ndarray]]]:
    """For each part: a share of its rows, their places in it, and its bytes in each class."""

    def drawn(
        job: list[tuple[Part, float, int]],
    ) -> Iterator[tuple[pa.Table, np.ndarray, np.ndarray]]:
        pieces = _reader(recipe, source).of_unit([part for part, _, _ in job])
        for (_, table), (_, share, key) in zip(pieces, job, strict=True):
            sizes = recipe.sizes_of(table)
            count = min(len(table), max(1, int(share * len(table) + key % 1000 / 1000)))
            rows = np.sort(permutation(len(table), key)[:count])
            yield take_rows(table, rows), rows, np.bincount(_classes(sizes), sizes, _CLASSES)

    return [list(drawn(job)) for job in jobs]


def _classes(sizes: np.ndarray) -> np.ndarray:
    return np.log2(sizes).astype(np.int64)


def measure(sample: Sample, index: SourceIndex, recipe: Recipe, options: CorpusOptions) -> Measured:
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
    source = SourceParts(index.name, index.schema, False, sample.parts)
    run = functools.partial(_count_tokens, recipe, source)

    results: list[tuple[list[pa.Schema], np.ndarray]] = []
    for stop in sorted({min(stop, count) for stop in _ROUNDS}):
        jobs = [
            (take_rows(sample.table, rows), sample.origins[rows], classes[rows])
            for rows in slices[len(results) : stop]
        ]
        results += map_on_cluster(
            run,
            jobs,
            options.task_options,
            ProgressLine(f"Counted the tokens in {{}} of {len(jobs)} parts of a sample."),
            lambda _: (part.known.file.name for part in sample.parts),
        )
        schemas = [schema for found, _ in results for schema in found]
        schema = merge_schemas(schemas) if schemas else None
        if schema is not None and token_counts(empty_table(schema), options.column) is None:
            return Measured(schema, None)
        nbytes = [np.bincount(classes[rows], sizes[rows], _CLASSES) for rows in slices[:stop]]
        tokens = np.array([found for _, found in results])
        total, row_error, piece_error = estimate(tokens, np.array(nbytes), spread, sample.read)
        if not options.weights or (total and row_error <= _GOOD_ERROR):
            break
    return Measured(schema, total, float(np.hypot(row_error, piece_error)))


def _count_tokens(
    recipe: Recipe, source: SourceParts, jobs: Sequence[tuple[pa.Table, np.ndarray, np.ndarray]]
) -> list[tuple[list[pa.Schema], np.ndarray]]:
    """For each slice: the columns that the steps give, and the tokens in each class."""

    def place_of(origins: np.ndarray, row: int) -> str:
        part, within = origins[row].tolist()
        return _reader(recipe, source._replace(parts=[source.parts[part]])).place_of(within)

    results = []
    for table, origins, classes in jobs:
        schemas, tokens = [], np.zeros(_CLASSES)
        for number in np.unique(classes):
            rows = np.flatnonzero(classes == number)
            places = functools.partial(place_of, origins[rows])
            made = recipe.run_steps(take_rows(table, rows), source.name, places, recipe.steps)
            if len(made):
                schemas.append(made.schema.remove_metadata())
                if token_counts(made, recipe.wanted.tokens) is not None:
                    tokens[number] = lengths_of(made[recipe.wanted.tokens]).sum()
        results.append((schemas, tokens))
    return results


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
    steps = np.diff(spread @ rates)
    piece_variance = float(steps @ steps) / 2 * (1 - read)
    return round(total), row_variance**0.5 / total, piece_variance**0.5 / total
