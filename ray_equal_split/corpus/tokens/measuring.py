"""Finds each source's columns and token count, from its files' records or else from a sample."""

import functools

from ..chunk.recipe import Recipe
from ..formats.sizes import has_tokens
from ..index.source_index import SourceIndex
from ..options import CorpusOptions
from ..parallel import side_by_side
from .counting import count, most_doubtful
from .sample import Measured, Samples, measure


def measure_all(
    indexes: dict[str, SourceIndex], recipe: Recipe, options: CorpusOptions, samples: Samples
) -> dict[str, Measured]:
    run = functools.partial(_measure, recipe, options, samples)
    found = side_by_side(run, indexes.values(), len(indexes) == 1)
    return dict(zip(indexes, found, strict=True))


def with_sure_shares(
    measured: dict[str, Measured],
    indexes: dict[str, SourceIndex],
    recipe: Recipe,
    options: CorpusOptions,
) -> dict[str, Measured]:
    while name := most_doubtful(measured, options):
        tokens, error = count(indexes[name], recipe, options)
        measured = measured | {name: measured[name]._replace(tokens=tokens, error=error)}
    return measured


def _measure(
    recipe: Recipe, options: CorpusOptions, samples: Samples, index: SourceIndex
) -> Measured:
    stated = int(index.sizes.sum()) if index.counts_tokens else None
    is_uncounted = stated is None and has_tokens(index.schema, options.column)
    if not (recipe.stages or (options.weights and is_uncounted)):
        return Measured(recipe.before_steps(index.name, index.schema), stated, is_exact=True)
    if stated is None or not all(stage.keeps_tokens(index.schema) for stage in recipe.stages):
        return measure(samples.of(index, recipe, options), recipe, options)
    small = options.changed(weights=None)  # The files' count holds, so only columns are needed.
    schema = measure(samples.of(index, recipe, small), recipe, small).schema
    return Measured(schema, stated, is_exact=True)
