"""Builds a corpus from its options, with the checks and warnings that belong to the user's call."""

import warnings
from dataclasses import replace

from .advice import layout_warnings, repeat_warnings
from .checks import check_sources
from .chunk import Recipe
from .index import SourceIndex
from .options import CorpusOptions
from .partition import index_part
from .parts import side_by_side
from .steps import Step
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
            change = "lower" if options.part == "train" else "raise"
            raise ValueError(
                f"at holdout={options.holdout}, the sources {empty} have too few rows to give any "
                f"to part={options.part!r}; {change} holdout"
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
    recipe = reading_for(step, corpus)
    recipe = replace(recipe, steps=(*recipe.steps, step))
    extended = Corpus(options, corpus.indexes, recipe, corpus.samples)
    extended.warned = corpus.warned
    return _warn_of_mixture(extended, stacklevel=5)


def reading_for(step: Step, corpus: Corpus) -> Recipe:
    """The corpus's recipe, reading values in the form that `step` wants.

    A transform before it gets them as usual, except numbers whose spelling would be lost.
    """
    recipe = corpus.recipe
    if recipe.steps:
        respelled = (name.lower() for index in corpus.indexes.values() for name in index.respelled)
        wanted = recipe.wanted._replace(as_written=step.as_written.intersection(respelled))
    else:
        wanted = recipe.wanted._replace(verbatim=step.verbatim, as_written=step.as_written)
    return replace(recipe, wanted=wanted)


def _warn_of_mixture(corpus: Corpus, stacklevel: int) -> Corpus:
    """Warn of many repeats and of an early end. Returns the corpus."""
    found = repeat_warnings(corpus.first_era, corpus.options.unit)
    if corpus.without_tokens:  # It cannot run before `tokenize` follows, which counts again.
        found = {} if corpus.options.tokens else {k: v for k, v in found.items() if k != "end"}
    new = [text for topic, text in found.items() if topic == "end" or topic not in corpus.warned]
    corpus.warned |= set(found)
    for text in new:
        warnings.warn(text, stacklevel=stacklevel)
    return corpus
