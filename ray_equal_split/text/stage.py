"""Tokenizing as a stage of a Ray Dataset."""

import datetime
import functools
import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data import Dataset

from .. import _ray, corpus
from .._common.checks import known_options
from .._common.notices import Notices
from ..corpus.formats.text_reader import TextReader
from ..corpus.stage import corpus_in, rows_for
from .encode.model import digest
from .stored import TOKENS, check_tokenizer
from .tokenizer import ExampleTokenizer, TextOptions, unused_warning


def tokenize(
    ds: Dataset,
    tokenizer: Any,
    *,
    column: str | None = None,
    chat_template: str | None = None,
    train_on: str = "assistant",
    keep: Sequence[str] = (),
    invalid: str = "error",
    today: datetime.date | None = None,
    rename: Mapping[str, str] | None = None,
    ignore: Sequence[str] = (),
    split_special_tokens: bool = False,
    **task_options: Any,
) -> Dataset:
    """A lazy Dataset of `input_ids`, and `labels` that score only what should be learned.

    The kind of each example follows from its columns: a document, a conversation, a prompt with its
    answer, or a preference pair. A row that has `input_ids` instead is passed on, so one mixture
    can hold stored tokens and raw text. Behind `read_corpus` the work joins the reading tasks.

    Args:
        tokenizer: A Hugging Face name or folder, or a tokenizer.
        column: Settles which kind is meant, or names any column of text or of messages.
        chat_template: Jinja text, in place of the tokenizer's own.
        train_on: Score each `"assistant"` turn, only the `"last"`, or `"all"` tokens. `"each"`
            gives a sequence for each turn, as the model saw the conversation when it wrote that.
        keep: Columns to pass on.
        invalid: A bad example is an `"error"`, or `"drop"` leaves it out and logs that.
        today: The date for a template that writes one. By default, that of each run.
        rename: `{their name: ours}`, to read a column, a message's key or a role as one of ours.
        ignore: Columns and keys to leave out on purpose. Any other that is not used gets a warning.
        split_special_tokens: A special token's spelling in a document is plain text.
        **task_options: For the tasks, such as `num_cpus` or `memory`.
    """
    _ray.check_dataset(ds)
    known_options(task_options, list(TextOptions.__annotations__), _ray.task_option_names())
    examples = ExampleTokenizer(
        tokenizer,
        column=column,
        chat_template=chat_template,
        train_on=train_on,
        keep=keep,
        invalid=invalid,
        today=today,
        rename=rename,
        ignore=ignore,
        split_special_tokens=split_special_tokens,
    )
    template = str(chat_template or examples.tokenizer.chat_template)
    if "strftime_now" in template and today is None:
        warnings.warn(
            "the chat template writes today's date into the text, so a resume on another day would "
            "find other tokens and be refused; pass today=datetime.date(...)",
            stacklevel=2,
        )
    examples.log_encoder()
    options = {
        "tokenizer": examples.model.vocabulary_digest(),
        "chat_template": digest(template),
        **{"column": column, "train_on": train_on, "today": today and today.isoformat()},
        "rename": examples.options.rename or None,
        "ignore": sorted(examples.options.ignore) or None,
        "split_special_tokens": split_special_tokens or None,
    }
    step = corpus.Step(
        "tokenize",
        lambda: None,
        options,
        by_row=True,
        preloads=True,
        keeps_tokens=keeps_tokens(examples),
        **examples.wanted,
    )
    if corpus.is_corpus(ds):
        _look_at_corpus(ds, step, examples)
    ds, unused = _ray.private_copy(ds), _Unused(examples.unused)
    unused.attach(ds.context)
    # As bytes, so that a task unpickles the tokenizer only if its process has not yet.
    step = replace(step, make=functools.partial(_Work, pickle.dumps((examples, unused))))
    if corpus.is_corpus(ds):
        return corpus.extend(ds, step, task_options)

    def tokenize(table: pa.Table) -> pa.Table:
        return step(table)

    return ds.map_batches(
        tokenize,
        batch_size=None,
        batch_format="pyarrow",
        udf_modifying_row_count=True,
        **task_options,
    )


def _look_at_corpus(ds: Dataset, step: corpus.Step, examples: ExampleTokenizer) -> None:
    """Warn now of what some first rows show, so that nobody learns it from a job's log."""
    read, parser = corpus_in(ds), examples.parser
    indexes = read.indexes.items()
    for name, index in indexes:
        if _has_only_tokens(parser.columns, index.schema) and not read.recipe.steps:
            try:
                check_tokenizer(index.schema, examples.model)
            except ValueError as error:
                raise ValueError(f"source {name!r}: {error}") from None
    others = [name for name, index in indexes if not _holds_documents(index.schema, examples)]
    for glimpse in rows_for(ds, step, others):
        examples.look(glimpse.table)
    if examples.unused:
        warnings.warn(unused_warning(examples.unused), stacklevel=3)
    for name, index in indexes if read.recipe.steps else ():
        is_text = any(issubclass(known.reader, TextReader) for known in index.files)
        typed = (f.name for f in index.schema if f.type in (pa.float64(), pa.bool_()))
        if is_text and (respelled := list(filter(parser.reads, typed))):
            warnings.warn(
                f"the transform gets the columns {respelled} of source {name!r} as numbers or "
                "booleans, so tokenize learns 4 as 4.0, 3.10 as 3.1 and TRUE as True; save them as "
                "text in JSON or Parquet, or let tokenize follow read_corpus directly",
                stacklevel=3,
            )


def keeps_tokens(examples: ExampleTokenizer) -> Callable[[pa.Schema], bool]:
    """A test of whether rows with some columns are all passed on. It holds no tokenizer."""
    return functools.partial(_has_only_tokens, examples.parser.columns)


def _has_only_tokens(readable: frozenset[str], schema: pa.Schema) -> bool:
    return readable.isdisjoint(map(str.lower, schema.names))


def _holds_documents(schema: pa.Schema, examples: ExampleTokenizer) -> bool:
    name = examples.parser.document_column(schema.names)
    has_tokens = TOKENS in schema.names
    return (
        name == "text"
        and not has_tokens
        and schema.field(name).type in (pa.string(), pa.large_string())
    )


class _Unused(Notices):
    """Columns and keys that tasks have found unused."""

    kind = "unused"

    def sentences(self, names: Sequence[str], earlier: int) -> list[str]:
        return [unused_warning(names)]


class _Work:
    """The step as one process does it."""

    def __init__(self, pickled: bytes) -> None:
        self._examples, self._unused = pickle.loads(pickled)

    def preload(self) -> None:
        self._examples.preload()

    def __call__(self, table: pa.Table) -> pa.Table:
        return self.with_rows(table)[0]

    def with_rows(self, table: pa.Table) -> tuple[pa.Table, np.ndarray]:
        made = self._examples.valid_tokens(table)
        self._unused.tell(self._examples.unused)
        return made
