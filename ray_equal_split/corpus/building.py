"""Builds a corpus from its options, with the checks and warnings that belong to the user's call."""

import warnings
from dataclasses import replace

import pyarrow as pa

from .._common.tokenizers import Metadata, tokenizer_metadata
from .advice import layout_warnings, repeat_warnings, share_warnings
from .chunk import Recipe, Step
from .formats.json import JsonLinesReader, JsonStreamReader
from .index import SourceIndex
from .options import CorpusOptions
from .partition import index_part
from .parts import side_by_side
from .stream import Corpus

_MESSAGE_KEYS = {"role", "from", "human"}
_CONVERSATIONS = {"messages", "conversations", "conversation"}


def index_sources(
    options: CorpusOptions, has_transform: bool = False
) -> tuple[CorpusOptions, dict[str, SourceIndex]]:
    """Each source's index, and the options without the sources that hold out no row."""
    sources = options.sources
    found = side_by_side(lambda n: index_part(n, sources[n], options), sources, len(sources) == 1)
    indexes = {index.name: index for index in found if len(index.units)}
    doubts = [text for index in found for text in index.doubts]
    if empty := [name for name in sources if name not in indexes]:
        cause = (
            f"at holdout={options.holdout}, the sources {empty} have too few rows to give any to "
            f"part={options.part!r}; {'lower' if options.part == 'train' else 'raise'} holdout"
        )
        if options.part == "train" or not indexes:
            raise ValueError(cause)
        doubts.append(cause)
        options = options.changed(sources={name: sources[name] for name in indexes})
    _check_columns(indexes, options)
    _check_tokenizers(indexes, options.column)
    if not (has_transform or options.columns):
        doubts += filter(None, map(_rows_under_a_key, indexes.values()))
    for text in doubts:
        warnings.warn(text, stacklevel=3)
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


def _check_columns(indexes: dict[str, SourceIndex], options: CorpusOptions) -> None:
    found = {name for index in indexes.values() for name in index.schema.names}
    if missing := [name for name in options.columns or () if name not in found]:
        raise ValueError(f"columns names {missing}, which no source has")
    for name, index in indexes.items():
        if not index.schema.names:
            cause = f"none of the columns {options.columns}" if options.columns else "no sound row"
            raise ValueError(f"source {name!r} has {cause}")


def _check_tokenizers(indexes: dict[str, SourceIndex], column: str) -> None:
    known: Metadata | None = None
    first = ""
    for name, index in indexes.items():
        if column in index.schema.names:
            try:
                known = tokenizer_metadata(index.schema.field(column), known)
            except ValueError as error:
                raise ValueError(
                    f"source {name!r} does not fit source {first!r}: {error}"
                ) from None
            first = first or name * bool(known)


def _rows_under_a_key(index: SourceIndex) -> str:
    """A warning if each file is one JSON object that seems to wrap its rows.

    If the whole source is one such object it is an error, since nobody trains on a single row.
    """
    index = getattr(index, "whole", index)
    is_json = all(known.reader in (JsonLinesReader, JsonStreamReader) for known in index.files)
    if not (is_json and index.rows == len(index.files)) or index.declared.field:
        return ""
    keys = [field.name for field in index.schema if _may_hold_rows(field)]
    if not keys or {"text", "input_ids", *_CONVERSATIONS} & set(index.schema.names):
        return ""
    text = (
        f"source {index.name!r}: {index.files[0].file.name} is a single JSON object, and so gives "
        f"one row. If its rows lie under a key, read it as Source({index.paths[0]!r}, "
        f"field={keys[0]!r}). If it is one row, name its keys with columns="
    )
    if len(index.files) == 1:
        raise ValueError(text)
    return text


def _may_hold_rows(field: pa.Field) -> bool:
    if not (pa.types.is_list(field.type) and pa.types.is_struct(item := field.type.value_type)):
        return False
    return _MESSAGE_KEYS.isdisjoint(inner.name.lower() for inner in item)
