"""Tokenizing as a stage of a Ray Dataset."""

import datetime
import functools
import hashlib
import json
import pickle
import warnings
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from ray.data import Dataset

from .. import _ray, corpus
from .._checks import known_options
from .parse import NESTED_COLUMNS
from .tokenizer import ExampleTokenizer, TextOptions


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
    **task_options: Any,
) -> Dataset:
    """A lazy Dataset of `input_ids`, and `labels` that score only what should be learned.

    The kind of each example follows from its columns: a document, a conversation, a prompt with its
    answer, or a preference pair. Behind `read_corpus` the work joins the reading tasks.

    Args:
        tokenizer: A Hugging Face name or folder, or a tokenizer.
        column: Settles which kind is meant, or names any column of text or of messages.
        chat_template: Jinja text, in place of the tokenizer's own.
        train_on: Score each `"assistant"` turn, only the `"last"`, or `"all"` tokens.
        keep: Columns to pass on.
        invalid: A bad example is an `"error"`, or `"drop"` leaves it out and logs that.
        today: The date for a template that writes one. By default, that of each run.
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
    )
    template = str(chat_template or examples.tokenizer.chat_template)
    if "strftime_now" in template and today is None:
        warnings.warn(
            "the chat template writes today's date into the text, so a resume on another day would "
            "find other tokens and be refused; pass today=datetime.date(...)",
            stacklevel=2,
        )
    vocabulary = json.dumps(sorted(examples.tokenizer.get_vocab().items()))
    options = {
        "tokenizer": _digest(vocabulary),
        "chat_template": _digest(template),
        **{"column": column, "train_on": train_on, "today": today and today.isoformat()},
    }
    # As bytes, so that a task unpickles the tokenizer only if its process has not yet.
    make = functools.partial(pickle.loads, pickle.dumps(examples))
    step = corpus.Step(
        "tokenize", make, options, verbatim=(*NESTED_COLUMNS, *filter(None, [column]))
    )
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


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
