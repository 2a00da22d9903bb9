"""Tokenizes an Arrow table of examples."""

import copy
import datetime
import functools
import json
import logging
import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from .._arrow import IGNORED, JSON, LABELS, PART_LENGTHS, take_rows, without_nulls
from .._checks import column_name, column_names, one_of
from .._runs import offsets_of
from ..corpus import PROVENANCE, RowError
from .examples import KNOWN_COLUMNS, Chat, Text, sequences_of
from .masks import ChatMasks, TextRange
from .messages import BadExample, Message, Refused, parsed
from .template import Template, with_date

logger = logging.getLogger("ray_equal_split")

_BATCH_ROWS = 256


@dataclass(frozen=True)
class TextOptions:
    """What `tokenize` and `ExampleTokenizer` have in common. `tokenize` describes each option."""

    column: str | None = None
    chat_template: str | None = None
    train_on: str = "assistant"
    keep: Sequence[str] = ()
    invalid: str = "error"
    today: datetime.date | None = None

    def __post_init__(self) -> None:
        if self.column is not None:
            column_name("column", self.column)
        one_of("train_on", self.train_on, ("assistant", "last", "all"))
        one_of("invalid", self.invalid, ("error", "drop"))
        object.__setattr__(self, "keep", column_names("keep", self.keep))
        if taken := sorted({"input_ids", LABELS, PART_LENGTHS} & set(self.keep)):
            raise ValueError(f"keep names {taken}, which tokenize writes itself")
        if not isinstance(self.chat_template, str | None):
            raise TypeError(f"chat_template must be Jinja text, not {self.chat_template!r}")
        if not isinstance(self.today, datetime.date | None):
            raise TypeError(f"today must be a datetime.date, not {self.today!r}")


class Rendered(NamedTuple):
    """One sequence as text."""

    text: str
    scored: list[TextRange] | None  # None is all of it.
    is_plain: bool  # It still needs the tokenizer's start and end tokens.


class ExampleTokenizer:
    """Turns a table of examples into one of `input_ids` and `labels`. See `tokenize`."""

    def __init__(self, tokenizer: Any, **options: Any) -> None:
        self.options = TextOptions(**options)
        self.tokenizer = tokenizer = load_tokenizer(tokenizer)
        self.dropped = 0  # Examples that `invalid="drop"` has left out.
        named = (isinstance(tokenizer.chat_template, dict) and tokenizer.chat_template) or {}
        if (given := self.options.chat_template) and "{" not in given and given not in named:
            raise ValueError(f"chat_template must be the template's text, not a name: {given!r}")
        self._has_template = bool(given or tokenizer.chat_template)
        self._masks: dict[tuple[str, str], ChatMasks] = {}
        with_specials, bare = (
            self._encode(["a"], specials)["input_ids"][0] for specials in (True, False)
        )
        start = with_specials.index(bare[0]) if bare else len(with_specials)
        self._starts, self._ends = with_specials[:start], with_specials[start + len(bare) :]
        if not self._ends and tokenizer.eos_token_id is not None:
            self._ends = [tokenizer.eos_token_id]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_masks": {}}

    def __call__(self, table: pa.Table) -> pa.Table:
        tokens, problems = self.encode(table)
        if problems and self.options.invalid == "error":
            row, error = next(iter(problems.items()))
            raise RowError(row, f'{error}. Or pass invalid="drop".', _describe(table, row))
        if problems:
            self.dropped += len(problems)
            row, error = next(iter(problems.items()))
            logger.warning(
                f"Tokenizing left out {len(problems):,} of {len(table):,} examples as invalid, "
                f"such as {_describe(table, row)}: {error}."
            )
        return tokens

    def encode(self, table: pa.Table) -> tuple[pa.Table, dict[int, BadExample]]:
        """The valid examples' tokens, and what is wrong with each other row. It logs nothing."""
        if not isinstance(table, pa.Table):
            raise TypeError(
                f"ExampleTokenizer takes a pyarrow.Table, got {type(table).__name__}; use "
                'tokenize(), or pass batch_format="pyarrow" to map_batches'
            )
        options, names = self.options, table.column_names
        if missing := [name for name in options.keep if name not in names]:
            raise ValueError(f"keep names {missing}, but the columns are {names}")
        problems: dict[int, BadExample] = {}
        batches, counts = [], []
        for first in range(0, len(table), _BATCH_ROWS):
            sequences: list[Rendered] = []
            for number, row in enumerate(self._rows(table[first : first + _BATCH_ROWS]), first):
                try:
                    found = [
                        self._render(s)
                        for s in sequences_of(row, options.column, self._has_template)
                    ]
                except BadExample as error:
                    problems[number] = error.with_traceback(None)
                    continue
                sequences += found
                counts.append(len(found))
            if sequences:
                batches.append(self._tokens(sequences))

        empty = np.zeros(0, np.int32)
        ids, labels, lengths = (np.concatenate([empty, *(b[i] for b in batches)]) for i in range(3))
        bounds = offsets_of(np.array(counts, np.int64)).astype(np.int32)
        offsets = pa.array(offsets_of(lengths)[bounds], pa.int32())
        made = {
            name: pa.ListArray.from_arrays(offsets, v)
            for name, v in (("input_ids", ids), (LABELS, labels))
        }
        if (
            "chosen" in names
            and "rejected" in names
            and options.column in (None, "chosen", "rejected")
        ):
            made[PART_LENGTHS] = pa.ListArray.from_arrays(bounds, lengths)
        kept = table.select(list(dict.fromkeys([*options.keep, *_provenance(table)])))
        if problems:
            kept = take_rows(kept, np.delete(np.arange(len(table)), list(problems)))
        return pa.table(made | dict(zip(kept.column_names, kept.columns, strict=True))), problems

    def _rows(self, table: pa.Table) -> list[dict[str, Any]]:
        """Columns that no kind of example uses are not converted: only their names matter."""
        columns = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            if name not in KNOWN_COLUMNS and name != self.options.column:
                if name not in _provenance(table):
                    columns[name] = [valid or None for valid in column.is_valid().to_pylist()]
            elif column.type == JSON:
                columns[name] = [text and json.loads(text) for text in column.to_pylist()]
            else:
                columns[name] = without_nulls(column.to_pylist())
        return [
            {name: values[row] for name, values in columns.items()} for row in range(len(table))
        ]

    def _render(self, sequence: Text | Chat) -> Rendered:
        train_on = self.options.train_on
        if isinstance(sequence, Text):
            text = sequence.prompt + sequence.answer
            if not text or not (sequence.answer or self._ends):
                raise BadExample("it has nothing to score")
            scored = (
                [(len(sequence.prompt), len(text))]
                if sequence.prompt and train_on != "all"
                else None
            )
            return Rendered(text, scored, is_plain=True)
        if not self._has_template:
            raise BadExample(
                "it is a conversation, and the tokenizer has no chat template; pass "
                "chat_template=, or use the tokenizer of an instruction-tuned model"
            )
        if not sequence.messages:
            raise BadExample("the conversation is empty")
        text, turns = self._masks_for(sequence).turns(sequence, find=train_on != "all")
        if train_on == "all":
            return Rendered(text, None, is_plain=False)
        scored = [
            turn
            for number, turn in turns.items()
            if number >= sequence.first_scored and sequence.messages[number].get("weight") != 0
        ][-1 if train_on == "last" else 0 :]
        if not any(start < stop for start, stop in scored):
            raise BadExample('it has no assistant turn to score; add one, or pass train_on="all"')
        return Rendered(text, scored, is_plain=False)

    def _masks_for(self, chat: Chat) -> ChatMasks:
        template = self.tokenizer.get_chat_template(self.options.chat_template, chat.tools)
        key = template, json.dumps(chat.options, sort_keys=True) if chat.options else ""
        if key not in self._masks:
            dated = with_date(template, self.options.today) if self.options.today else template
            render = functools.partial(_apply_template, self.tokenizer, dated, chat.options)
            self._masks[key] = ChatMasks(Template(render))
        return self._masks[key]

    def _encode(self, texts: list[str], specials: bool = False) -> Any:
        return self.tokenizer(
            texts, add_special_tokens=specials, return_attention_mask=False, verbose=False
        )

    def _tokens(self, sequences: list[Rendered]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids and labels of all sequences end to end, and their lengths."""
        encoded = self._encode([sequence.text for sequence in sequences])
        scored: list[tuple[int, int]] = []
        rows, at = [], 0
        for sequence, ids, encoding in zip(
            sequences, encoded["input_ids"], encoded.encodings, strict=True
        ):
            runs = [_tokens_in(encoding, len(ids), *chars) for chars in sequence.scored or ()]
            if sequence.is_plain:
                starts = [] if ids[: len(self._starts)] == self._starts else self._starts
                ends = [] if ids[len(ids) - len(self._ends) :] == self._ends else self._ends
                ids = [*starts, *ids, *ends]
                runs = [(len(starts) + first, len(ids)) for first, _ in runs]
            runs = [(0, len(ids))] if sequence.scored is None else runs
            scored += ((at + first, at + stop) for first, stop in runs)
            rows.append(ids)
            at += len(ids)
        tokens = np.fromiter(chain.from_iterable(rows), np.int32, at)
        labels = np.full(at, IGNORED, np.int32)
        for first, stop in scored:
            labels[first:stop] = tokens[first:stop]
        return tokens, labels, np.array(list(map(len, rows)), np.int32)


def _tokens_in(encoding: Any, count: int, start: int, stop: int) -> tuple[int, int]:
    """The first token that reaches into a range of characters, and the one after the last."""
    first = bisect_right(range(count), start, key=lambda token: encoding.token_to_chars(token)[1])
    return first, bisect_left(
        range(count), stop, key=lambda token: encoding.token_to_chars(token)[0]
    )


def _apply_template(
    tokenizer: Any,
    template: str,
    options: dict[str, Any],
    messages: list[Message],
    tools: Any = None,
    **how: Any,
) -> str:
    try:
        return tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=template, tokenize=False, **options, **how
        )
    except ImportError:
        raise
    except Exception as error:  # A template is a program, and fails in any way.
        raise Refused(
            f"the chat template refuses it ({type(error).__name__}: {error}); change the "
            "conversation, or pass another chat_template="
        ) from None


def load_tokenizer(tokenizer: Any) -> Any:
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _from_pretrained(os.fspath(tokenizer))
    elif processor_has := getattr(tokenizer, "tokenizer", None):  # A processor.
        template, tokenizer = tokenizer.chat_template, copy.copy(processor_has)
        tokenizer.chat_template = template or tokenizer.chat_template
    if not getattr(tokenizer, "is_fast", False):
        raise TypeError(
            "tokenizer must be a name, a folder, or one of Transformers' fast tokenizers, which "
            f"know where each token lies in the text; got {type(tokenizer).__name__}"
        )
    if getattr(tokenizer, "sanitize_control_tokens", False):
        raise ValueError(
            "a tokenizer with sanitize_control_tokens would split the chat template's own tokens "
            "too; set it to False"
        )
    return tokenizer


@functools.lru_cache(4)
def _from_pretrained(name: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise ValueError("tokenizing needs Transformers: pip install transformers jinja2") from None
    try:
        return AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the tokenizer {name!r}: {error}") from error


def _provenance(table: pa.Table) -> tuple[str, ...]:
    return PROVENANCE if set(PROVENANCE) <= set(table.column_names) else ()


def _describe(table: pa.Table, row: int) -> str:
    """The row's place, and enough of its content to search for."""
    (values,) = table[row : row + 1].to_pylist()
    place = f"row {row}"
    if _provenance(table):
        place = f"{values['source_file']}: row {values['source_row']}"
    shown = {
        name: parsed(value) for name, value in values.items() if name not in _provenance(table)
    }
    return f"{place} ({without_nulls(shown)!r:.120})"
