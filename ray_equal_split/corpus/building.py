"""Builds a corpus from its options, with the checks and warnings that belong to the user's call."""

import warnings
from dataclasses import replace

from .advice import layout_warnings, repeat_warnings, share_warnings
from .checks import check_sources
from .chunk import Recipe, Step
from .index import SourceIndex
from .options import CorpusOptions
from .partition import index_part
from .parts import side_by_side
from .stream import Corpus


def index_sources(
    options: CorpusOptions, has_transform: bool = False
) -> tuple[CorpusOptions, dict[str, SourceIndex]]:
    """Each source's index, and the options without the sources that hold out no row."""
    sources = options.sources
    found = side_by_side(lambda n: index_part(n, sources[n], options), sources, len(sources) == 1)
    indexes = {index.name: index for index in found if len(index.units)}
    if empty := [name for name in sources if name not in indexes]:
        if options.part == "train" or not indexes:
            raise ValueError(
                f"at holdout={options.holdout}, the sources {empty} have too few rows to give any "
                f"to part={options.part!r}; {'lower' if options.part == 'train' else 'raise'} holdout"
            )
        options = options.changed(sources={name: sources[name] for name in indexes})
    check_sources(indexes, options, has_transform)
    return options, indexes


def new_corpus(options: CorpusOptions, indexes: dict[str, SourceIndex], recipe: Recipe) -> Corpus:
    for text in layout_warnings(indexes, options):
        warnings.warn(text, stacklevel=3)
    return _warn_of_mixture(Corpus(options, indexes, recipe), stacklevel=4)


def with_step(corpus: Corpus, step: Step, options: CorpusOptions) -> Corpus:
    """The corpus with one more step, after which its tokens are counted anew."""
    recipe = reading_for(step, corpus.recipe)
    recipe = replace(recipe, steps=(*recipe.steps, step))
    extended = Corpus(options, corpus.indexes, recipe, corpus.samples)
    extended.warned = corpus.warned
    return _warn_of_mixture(extended, stacklevel=5)


def reading_for(step: Step, recipe: Recipe) -> Recipe:
    """Only the first step can say in which form it wants the files' values."""
    wanted = recipe.wanted._replace(verbatim=step.verbatim, as_written=step.as_written)
    return recipe if recipe.steps else replace(recipe, wanted=wanted)


def _warn_of_mixture(corpus: Corpus, stacklevel: int) -> Corpus:
    """Warn of doubtful shares, of many repeats and of an early end. Returns the corpus."""
    found = repeat_warnings(corpus.first_era)
    if corpus.counts_bytes:  # `tokenize` may yet follow. If it does not, the first run logs these.
        found = {} if corpus.options.tokens else {k: v for k, v in found.items() if k != "end"}
    new = [text for topic, text in found.items() if topic == "end" or topic not in corpus.warned]
    corpus.warned |= set(found)
    for text in [*share_warnings(corpus.measured, corpus.options), *new]:
        warnings.warn(text, stacklevel=stacklevel)
    return corpus
