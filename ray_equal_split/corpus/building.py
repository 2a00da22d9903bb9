"""Builds a corpus from its options, and runs the checks that come before training starts."""

from dataclasses import replace
from typing import Any

from .._common.seekable import Change
from .._common.warn import warn
from .advice import layout_warnings, repeat_warnings
from .chunk.recipe import Recipe
from .chunk.stages import Ending, Stage
from .corpus import Corpus
from .formats.base import Wanted
from .formats.types import merge_schemas
from .index.checks import check_sources
from .index.partition import index_part
from .index.source_index import SourceIndex
from .options import CorpusOptions
from .order.mixture import Era, PassSize
from .parallel import side_by_side
from .tokens.measuring import measure_all, with_sure_shares
from .tokens.sample import Measured, Samples


def index_sources(
    options: CorpusOptions, has_transform: bool = False
) -> tuple[CorpusOptions, dict[str, SourceIndex]]:
    """Each source's index, and the options without the sources that hold out no row."""
    sources = options.sources
    found = side_by_side(lambda n: index_part(n, sources[n], options), sources, len(sources) == 1)
    indexes = {index.name: index for index in found if len(index.units)}
    if empty := [name for name in sources if name not in indexes]:
        if options.part == "train" or not indexes:
            change = "lower" if options.part == "train" else "raise"
            raise ValueError(
                f"at holdout={options.holdout}, the sources {empty} have too few rows to give any "
                f"to part={options.part!r}; {change} holdout"
            )
        warn(
            f"At holdout={options.holdout}, the sources {empty} have too few rows to hold any out, "
            "so the validation has no row of theirs. Raise holdout to include them."
        )
        options = options.changed(sources={name: sources[name] for name in indexes})
    check_sources(indexes, options, has_transform)
    return options, indexes


def build(
    options: CorpusOptions,
    indexes: dict[str, SourceIndex],
    recipe: Recipe,
    samples: Samples | None = None,
) -> Corpus:
    """A new corpus over indexed sources."""
    samples, measured = samples or Samples(), {}
    if options.weights or len(indexes) > 1:
        measured = measure_all(indexes, recipe, options, samples)
        measured = with_sure_shares(measured, indexes, recipe, options)
    sizing = recipe.wanted._replace(as_written=frozenset(), rough=True)
    return assemble_corpus(options, indexes, recipe, sizing, measured, samples)


def assemble_corpus(
    options: CorpusOptions,
    indexes: dict[str, SourceIndex],
    recipe: Recipe,
    sizing: Wanted,
    measured: dict[str, Measured],
    samples: Samples,
) -> Corpus:
    sizes = {name: _pass_size(indexes[name], measured, options) for name in options.sources}
    era = Era.first(sizes, options.weights, options.tokens, options.chunk_bytes, options.max_passes)
    identities = {name: _identity(index, options) for name, index in indexes.items()}
    corpus = Corpus(options, indexes, recipe, sizing, measured, samples, era, [era], identities)
    merge_schemas([] if recipe.stages else corpus.schemas)  # A conflict is an error now.
    return corpus


def new_corpus(options: CorpusOptions, recipe: Recipe) -> Corpus:
    options, indexes = index_sources(options, has_transform=bool(recipe.stages))
    warn(*layout_warnings(indexes, options))
    corpus = build(options, indexes, recipe)
    warn(*_mixture_warnings(corpus).values())
    return corpus


def extended(corpus: Corpus, work: Stage | Ending, options: CorpusOptions) -> Corpus:
    """The corpus with more work for its tasks. After a stage, its tokens are counted anew."""
    if isinstance(work, Ending):
        if work.check:
            work.check(corpus)
        return replace(corpus, options=options, recipe=replace(corpus.recipe, ending=work))
    recipe = reading_for(work, corpus)
    recipe = replace(recipe, stages=(*recipe.stages, work))
    new = build(options, corpus.indexes, recipe, corpus.samples)
    said = _mixture_warnings(corpus)
    warn(*(text for topic, text in _mixture_warnings(new).items() if topic not in said))
    return new


def with_change(corpus: Corpus, change: Change, is_past: bool) -> Corpus:
    """The corpus as if the user had passed these values. Its eras stay, for a remix to go on from.

    If the change `is_past`, sources may have been added or removed since.
    """
    options, recipe, measured = corpus.options, corpus.recipe, corpus.measured
    if change.max_length is not None:
        if not recipe.ending:
            raise ValueError("max_length needs a corpus that pack() follows directly")
        ending = recipe.ending.under({"max_length": change.max_length})
        if ending.check and not is_past and change.max_length < recipe.ending.options["max_length"]:
            ending.check(corpus)
        recipe = replace(recipe, ending=ending)
    if (weights := change.weights) is not None:
        if is_past:
            weights = {name: weights.get(name, 0) for name in options.sources}
        options = options.with_weights(weights)
        measured = measured or measure_all(corpus.indexes, recipe, options, corpus.samples)
    indexes = {name: corpus.indexes[name] for name in options.sources}
    new = assemble_corpus(options, indexes, recipe, corpus.sizing, measured, corpus.samples)
    return replace(
        corpus, options=options, recipe=recipe, measured=measured, first_era=new.first_era
    )


def reading_for(stage: Stage, corpus: Corpus) -> Recipe:
    """The corpus's recipe, reading values in the form that `stage` wants.

    A transform before it gets them as usual, except numbers whose spelling would be lost.
    """
    recipe = corpus.recipe
    if recipe.stages:
        respelled = (name.lower() for index in corpus.indexes.values() for name in index.respelled)
        wanted = recipe.wanted._replace(as_written=stage.as_written.intersection(respelled))
    else:
        wanted = recipe.wanted._replace(verbatim=stage.verbatim, as_written=stage.as_written)
    return replace(recipe, wanted=wanted)


def without_tokens(measured: dict[str, Measured], options: CorpusOptions) -> list[str]:
    """The sources whose tokens the weights would count, if they had any."""
    if not options.weights or options.unit == "bytes":
        return []
    return [name for name in options.sources if measured[name].tokens is None]


def _pass_size(
    index: SourceIndex, measured: dict[str, Measured], options: CorpusOptions
) -> PassSize:
    name, length = index.name, int(index.sizes.sum())
    if not options.weights:
        return PassSize(length, index.nbytes, length if index.counts_tokens else 0)
    counts_bytes = options.unit == "bytes" or without_tokens(measured, options)
    tokens = index.nbytes if counts_bytes else measured[name].tokens or 0
    if not tokens and any(shares[name] for _, shares in options.weights):
        raise ValueError(
            f"source {name!r} gave no tokens in a sample of its rows, so it cannot fill its "
            "weight; check the transform, or give it the weight 0"
        )
    return PassSize(length, index.nbytes, tokens)


def _mixture_warnings(corpus: Corpus) -> dict[str, str]:
    """Of many repeats and of an early end, by topic."""
    found = repeat_warnings(corpus.first_era, corpus.options.unit)
    if not without_tokens(corpus.measured, corpus.options):
        return found
    # It cannot run before `tokenize` follows, which counts again.
    return {} if corpus.options.tokens else {k: v for k, v in found.items() if "source" in k}


def _identity(index: SourceIndex, options: CorpusOptions) -> dict[str, Any]:
    """What a state holds of a source. `resume.saved` describes the keys."""
    found = {**index.identity, "paths": index.paths, "line": index.line_digest(options)}
    if options.holdout:
        found["marks"] = " ".join(sorted({known.short_mark for known in index.files}))
    return found | {"length": int(index.sizes.sum()), "read_as": index.declared.to_json()}
