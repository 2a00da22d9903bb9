"""Tokenizing as a stage of a Ray Dataset."""

import datetime
import functools
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
from ray.data import Dataset

from .. import _ray
from .._common.chance import hex_digest
from .._common.checks import column_names, known_options
from ..corpus.building import reading_for
from ..corpus.chunk.stages import Stage
from ..corpus.corpus import Corpus
from ..corpus.formats.types import RowError
from ..corpus.preview import preview
from ..corpus.stage import corpus_in, extend, is_corpus
from .options import UNSAID, TextOptions
from .parse.leftovers import Beside, is_harmless, is_text
from .parse.names import NESTED_COLUMNS
from .stored import check_tokenizer
from .tokenizer import ExampleTokenizer


def tokenize(
    ds: Dataset,
    tokenizer: Any,
    *,
    column: str | None = None,
    chat_template: str | None = None,
    train_on: str = UNSAID,
    keep: Sequence[str] = (),
    invalid: str = "error",
    today: datetime.date | None = None,
    rename: Mapping[str, str] | None = None,
    ignore: Sequence[str] = (),
    split_special_tokens: bool = False,
    join_prompt: bool = False,
    **task_options: Any,
) -> Dataset:
    """A lazy Dataset of `input_ids`, and `labels` for only the tokens that should be learned.

    The kind of each example follows from its columns: a document, a conversation, a prompt with its
    answer, or a preference pair. A row that has `input_ids` instead is passed on, so one mixture
    can hold stored tokens and raw text. Behind `read_corpus` the work joins the reading tasks.

    Args:
        tokenizer: A Hugging Face name or folder, or a tokenizer.
        column: Settles which kind is meant, or names any column of text or of messages.
        chat_template: Jinja text, in place of the tokenizer's own.
        train_on: Learn each `"assistant"` turn, only the `"last"`, or `"all"` tokens. `"each"`
            gives a sequence for each turn, as the model saw the conversation when it wrote that.
            `"chosen"` gives only that side of a pair. It must be given if the template drops the
            reasoning of earlier turns.
        keep: Columns to pass on.
        invalid: A bad example is an `"error"`, or `"drop"` leaves it out with a warning.
        today: The date for a template that writes one. By default, that of this call, which a
            corpus keeps over its resumes.
        rename: `{name in your data: known name}`, for a column, a message's key or a role.
        ignore: Columns and keys to leave out on purpose. Any other that matters and is not used
            is an error.
        split_special_tokens: A special token's spelling in a document is plain text.
        join_prompt: An answer continues a `prompt` as it stands, even with no space between them.
        **task_options: For the tasks, such as `num_cpus` or `memory`.
    """
    _ray.check_dataset(ds)
    known_options(task_options, list(TextOptions.__annotations__), _ray.task_option_names())
    if is_corpus(ds) and corpus_in(ds).options.provenance == "source":
        keep = [*column_names("keep", keep), "source"]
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
        join_prompt=join_prompt,
    )
    stage = stage_for(examples)
    if is_corpus(ds):
        look_at_corpus(corpus_in(ds), stage, examples)
    # As bytes, so that a task unpickles the tokenizer only if its process has not yet.
    stage = replace(stage, make=functools.partial(_unpickled, pickle.dumps(examples)))
    if is_corpus(ds):
        return extend(ds, stage, task_options)

    def tokenize(table: pa.Table) -> pa.Table:
        return stage(table)

    return ds.map_batches(
        tokenize,
        batch_size=None,
        batch_format="pyarrow",
        udf_modifying_row_count=True,
        **task_options,
    )


def stage_for(examples: ExampleTokenizer) -> Stage:
    given = examples.options
    template = str(given.chat_template or examples.tokenizer.chat_template)
    examples.log_encoder()
    options = {
        "tokenizer": examples.model.vocabulary_digest(),
        "chat_template": hex_digest(template),
        "column": given.column,
        "train_on": str(given.train_on),
        "today": given.today and given.today.isoformat(),
        "rename": given.rename or None,
        "ignore": sorted(given.ignore) or None,
        "split_special_tokens": given.split_special_tokens or None,
        "start token": "".join(examples.tokenizer.convert_ids_to_tokens(examples.model.starts)),
        "end token": examples.model.end_text,
    }
    is_dated = "strftime_now" in template and given.today is None
    return Stage(
        "tokenize",
        lambda **kept: examples,
        options,
        by_row=True,
        preloads=True,
        keeps_tokens=functools.partial(_has_only_tokens, examples.parser.columns),
        allows=functools.partial(_may_be_added, options),
        kept={"today": datetime.date.today().isoformat()} if is_dated else {},
        verbatim=(*NESTED_COLUMNS, *filter(None, [given.column])),
        as_written=examples.parser.columns,
    )


def _may_be_added(options: dict[str, Any], name: str, saved: Any) -> bool:
    """Whether an option differs from the saved one only by what an error may have asked for."""
    if name == "ignore":
        return set(saved or ()) <= set(options[name] or ())
    if name == "rename":
        return (saved or {}).items() <= (options[name] or {}).items()
    if name == "train_on":
        return (saved, options[name]) == ("assistant", "each")
    return saved is None and name in ("column", "today", "start token", "end token")


def look_at_corpus(read: Corpus, stage: Stage, examples: ExampleTokenizer) -> None:
    """Refuse now what some first rows show, so that nobody learns it in the middle of a job."""
    parser, has_transform = examples.parser, bool(read.recipe.stages)
    for name, index in read.indexes.items():
        if _has_only_tokens(parser.columns, index.schema) and not has_transform:
            try:
                check_tokenizer(index.schema, examples.model)
            except ValueError as error:
                raise ValueError(f"source {name!r}: {error}") from None
    respelled = [name for index in read.indexes.values() for name in index.respelled]
    # What a transform makes of a source is known only if it has been sampled.
    known: Mapping[str, Any] = read.measured if has_transform else read.indexes
    plain = {name for name, each in known.items() if each.schema and _is_plain(each.schema)}
    indexes = [index for name, index in read.indexes.items() if name not in plain]
    place = ""
    for glimpse in preview(indexes, reading_for(stage, read), read.options):
        if has_transform and respelled:
            _check_spelling(glimpse.table.schema, examples)
        try:
            examples.look(glimpse.table)
        except RowError as error:
            raise ValueError(f"{glimpse.place_of(error.row)}: {error.cause}") from None
        if examples.leftovers and not place:
            place = glimpse.place_of(examples.leftovers.first_row)
    if examples.leftovers:
        raise ValueError(f"{place}: {examples.leftovers.refusal()}")
    examples.accept()


def _check_spelling(schema: pa.Schema, examples: ExampleTokenizer) -> None:
    for field in schema:
        if field.type == pa.float64() and examples.parser.reads(field.name):
            raise ValueError(
                f"the transform gives the column {field.name!r} as numbers, so the file's 4 would "
                "be learned as 4.0, and its 3.10 as 3.1. If it only renames a column, let "
                "tokenize do that, with rename=. Otherwise make it give text"
            )


def _has_only_tokens(readable: frozenset[str], schema: pa.Schema) -> bool:
    return readable.isdisjoint(map(str.lower, schema.names))


def _is_plain(schema: pa.Schema) -> bool:
    """Whether its columns alone show that each row is a document with nothing left over."""
    fields = [field for field in schema if not is_harmless(field.name, Beside.DOCUMENT)]
    return [(field.name, is_text(field.type)) for field in fields] == [("text", True)]


def _unpickled(pickled: bytes, today: str | None = None) -> ExampleTokenizer:
    examples = pickle.loads(pickled)
    if today:
        examples.options = replace(examples.options, today=datetime.date.fromisoformat(today))
    return examples
