"""Counts a source's tokens on whole pieces, where a sample of rows leaves its share in doubt."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from .._common.arrow import lengths_of
from .._common.progress import ProgressLine
from .._common.runs import offsets_of
from .chunk import Recipe
from .index import SourceIndex
from .options import CorpusOptions
from .order import Stretch, permutation, random_key
from .parallel import map_on_cluster
from .parts import Part, PartReader, SourceParts
from .sample import Measured

_MOST_DOUBT = 0.01  # Of any share, at two standard errors.
_GOOD_ERROR = 0.01  # If every source's count is this good, so is every share.
_FIRST_PIECES = 64


def most_doubtful(measured: dict[str, Measured], options: CorpusOptions) -> str | None:
    """The source to count better, if any share may be off by over a point."""
    names = list(options.sources)
    if not options.weights or options.unit == "bytes":
        return None
    if any(measured[name].tokens is None for name in names):
        return None
    errors = np.array([measured[name].error for name in names])
    shares = np.array([[given[name] for name in names] for _, given in options.weights])
    own = (shares * errors) ** 2
    others = np.maximum(0, own.sum(axis=1, keepdims=True) - own)
    doubt = 2 * np.sqrt(own * (1 - shares) ** 2 + shares**2 * others).max()
    worst = int((own.max(axis=0) * (errors > _GOOD_ERROR)).argmax())
    return names[worst] if doubt > _MOST_DOUBT and errors[worst] > _GOOD_ERROR else None


def count(index: SourceIndex, recipe: Recipe, options: CorpusOptions) -> tuple[int, float]:
    """A source's tokens and their relative error, from twice as many pieces until that is small."""
    firsts = offsets_of(index.units["pieces"])
    order = permutation(int(firsts[-1]), random_key(options.seed, index.name, "count"))
    source = SourceParts(index.name, index.schema, False, [])
    tokens, lengths, error = list[int](), list[float](), 1.0
    done, line_length = 0, int(index.sizes.sum())
    while error > _GOOD_ERROR:
        by_unit = defaultdict(list)  # A unit is decoded once, however many of its pieces are drawn.
        for piece in order[done : (done := max(_FIRST_PIECES, 2 * done))].tolist():
            unit = int(firsts.searchsorted(piece, "right")) - 1
            by_unit[unit].append(index.part(Stretch(unit, piece - int(firsts[unit]), None)))
        sizes = index.sizes / index.units["pieces"]
        jobs = []
        for unit, parts in by_unit.items():
            parts.sort(key=lambda part: part.piece)
            jobs += [[p] for p in parts] if parts[0].known.reader.seeks_within_units else [parts]
            lengths += [sizes[unit]] * len(parts)
        found = map_on_cluster(
            functools.partial(_tokens_in, recipe, source),
            jobs,
            options.task_options,
            ProgressLine(f"Counted the tokens in {{:,}} of {len(jobs):,} more pieces."),
            lambda failed: (job[0].known.file.name for job in failed),
        )
        tokens += (each for job in found for each in job)
        rate, unread = sum(tokens) / sum(lengths), 1 - len(tokens) / len(order)
        spread = np.linalg.norm(np.array(tokens) - rate * np.array(lengths))
        error = float(unread**0.5 * (spread / sum(tokens) if rate else np.inf)) if unread else 0.0
    return round(rate * line_length), error


def _tokens_in(recipe: Recipe, source: SourceParts, jobs: Sequence[list[Part]]) -> list[list[int]]:
    def reader_of(parts: list[Part]) -> PartReader:
        own = source._replace(parts=parts)
        return PartReader(own, recipe.wanted, recipe.wanted, recipe.provenance)

    results = []
    for job in jobs:
        made = (
            recipe.run_steps(table, source.name, reader_of([part]).place_of, recipe.steps)
            for part, table in reader_of(job).of_unit(job)
        )
        column = recipe.wanted.tokens
        results.append([int(lengths_of(t[column]).sum()) if len(t) else 0 for t in made])
    return results
