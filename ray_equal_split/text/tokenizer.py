"""Tokenizes an Arrow table of examples: each row is parsed, rendered and encoded."""

import functools
import logging
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._common.arrow import take_rows
from .._common.checks import known_options
from .._common.names import LABELS, PART_LENGTHS, PROVENANCE
from .._common.runs import offsets_of
from .._common.tokenizers import PAIRS, holds_pairs, with_tokenizer
from .._common.warn import warn
from ..corpus.formats.sizes import row_sizes
from ..corpus.formats.types import RowError, concat
from .encode.encoder import Disagreement, Encoder, why_slow
from .encode.labels import Tokens, documents_to_tokens, to_tokens
from .encode.model import Model
from .errors import BadExample, BlankExample, LostReasoning, Undecided, UnknownKind
from .leftovers import Leftovers
from .options import TextOptions
from .parse.examples import Chat, Example, Parser, Text
from .parse.leftovers import Beside, is_text, matters
from .parse.values import parsed, python_values
from .render.renderer import Rendered, Renderer, render_text
from .stored import STORED_COLUMNS, TOKENS, is_known, passed_on

logger = logging.getLogger("ray_equal_split")

_BATCH_BYTES, _BATCH_ROWS = 2 << 20, 4096  # Of the rows that are Python objects at one time.
_FEW_ROWS = 8  # So few say little about the rest of a file.
_PER_PROCESS = ("_encoder", "_renderer")


class ExampleTokenizer:
    """Turns a table of examples into one of `input_ids` and `labels`. See `tokenize`.

    Attributes:
        dropped: How many examples `invalid="drop"` has left out.
        blank: How many blank documents have been left out.
        leftovers: What the latest table was refused for.
    """

    def __init__(self, tokenizer: Any, **options: Any) -> None:
        known_options(options, list(TextOptions.__annotations__))
        self.options = given = TextOptions(**options)
        self.model = Model(tokenizer)
        self.dropped = self.blank = 0
        self.leftovers = Leftovers(given)
        self._joins_prompts = given.join_prompt
        own, template = self.tokenizer.chat_template, given.chat_template
        if template and "{" not in template and not (isinstance(own, dict) and template in own):
            raise ValueError(f"chat_template must be the template's text, not a name: {template!r}")
        self._has_template = bool(template or own)
        self._has_seen_chats = False
        self._splits = given.split_special_tokens or self.model.splits_special_tokens
        self.parser = Parser(
            given.column, given.rename or {}, given.ignore, given.keep, self._has_template
        )

    @property
    def tokenizer(self) -> Any:
        """The Transformers tokenizer."""
        return self.model.tokenizer

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _PER_PROCESS}

    def __call__(self, table: pa.Table) -> pa.Table:
        return self.with_rows(table)[0]

    def with_rows(self, table: pa.Table) -> tuple[pa.Table, np.ndarray]:
        """The tokens and their rows. A bad example is raised or warned of, as `invalid` says."""
        tokens, problems = self.encode(table)
        bad = _without_blanks(problems)
        self._check_valid(table, bad, is_sample=False)
        for row, error in list(bad.items())[:1]:
            self.dropped += len(bad)
            warn(
                f"Tokenizing left out {len(bad):,} of {len(table):,} examples as invalid, "
                f"such as {_describe(table, row)}: {error}."
            )
        if blank := len(problems) - len(bad):
            self.blank += blank
            warn(f"Tokenizing left out {blank:,} of {len(table):,} rows, because they are blank.")
        return tokens, np.delete(np.arange(len(table)), list(problems))

    def _check_valid(self, table: pa.Table, bad: dict[int, BadExample], is_sample: bool) -> None:
        for row, error in bad.items() if self.options.invalid == "error" else ():
            if isinstance(error, UnknownKind):  # With all of the row, the advice is more exact.
                try:
                    self.parser.parse(_row_of(table.drop_columns(list(_provenance(table))), row))
                except UnknownKind as advised:
                    error = advised
            # Where all are bad, dropping them would leave nothing.
            is_unsure = len(table) < _FEW_ROWS and not (is_sample or isinstance(error, UnknownKind))
            way_out = ' Or pass invalid="drop".' if len(bad) < len(table) or is_unsure else ""
            raise RowError(row, f"{error}.{way_out}", _describe(table, row))

    def encode(self, table: pa.Table) -> tuple[pa.Table, dict[int, BadExample]]:
        """The valid examples' tokens, and what is wrong with each other row."""
        if not isinstance(table, pa.Table):
            raise TypeError(
                f"ExampleTokenizer takes a pyarrow.Table, got {type(table).__name__}; use "
                'tokenize(), or pass batch_format="pyarrow" to map_batches'
            )
        self.leftovers = Leftovers(self.options, self.parser.accepted)
        is_stored = self._are_stored(table)
        missing = [name for name in self.options.keep if name not in table.column_names]
        if missing and not (len(table) and is_stored.all()):
            raise ValueError(f"keep names {missing}, but the columns are {table.column_names}")
        made, problems = self._encode_or_pass_on(table, is_stored)
        if self.leftovers:
            row = self.leftovers.first_row
            raise RowError(row, self.leftovers.refusal(), _describe(table, row))
        names = dict.fromkeys([*self.options.keep, *_provenance(table)])
        kept = table.select([name for name in names if name not in missing])
        if problems:
            kept = take_rows(kept, np.delete(np.arange(len(table)), list(problems)))
        both = pa.table([*made.columns, *kept.columns], made.column_names + kept.column_names)
        has_pairs = self._gives_pairs(table) or (
            is_stored.any() and holds_pairs(table.schema, TOKENS)
        )
        metadata = self.model.metadata | ({PAIRS: b""} if has_pairs else {})
        return with_tokenizer(both, TOKENS, metadata), problems

    def _gives_pairs(self, table: pa.Table) -> bool:
        return self.options.train_on != "chosen" and self.parser.has_pairs(table.column_names)

    def _are_stored(self, table: pa.Table) -> np.ndarray:
        """For each row, whether it is passed on: it has token ids, and is no example.

        A row that is both is passed on only if its ids are known to be this tokenizer's. Otherwise
        they are left over.
        """
        if TOKENS not in table.column_names or TOKENS in self.options.ignore:
            return np.zeros(len(table), bool)
        is_stored = table[TOKENS].is_valid().to_numpy().copy()
        if is_known(table.schema, self.model):
            return is_stored
        readable = table.select(list(filter(self.parser.reads, table.column_names)))
        has_text = sum((column.is_valid().to_numpy() for column in readable.columns), False)
        both = np.flatnonzero(is_stored & (has_text > 0))
        for number, row in zip(both, self.parser.rows(take_rows(readable, both)), strict=True):
            is_stored[number] = not self.parser.is_example(row)
        if not is_stored[both].all():
            self.leftovers.beside_tokens += readable.column_names
        return is_stored

    def _encode_or_pass_on(
        self, table: pa.Table, is_stored: np.ndarray
    ) -> tuple[pa.Table, dict[int, BadExample]]:
        stored_rows = np.flatnonzero(is_stored)
        other_rows = np.flatnonzero(~is_stored)
        if not len(stored_rows):
            return self._encode_examples(table, other_rows)
        passed = self._passed_on(table, stored_rows)
        if not len(other_rows):
            return passed, {}
        made, problems = self._encode_examples(take_rows(table, other_rows), other_rows)
        rows = np.r_[stored_rows, np.setdiff1d(other_rows, list(problems))]
        return take_rows(concat([passed, made]), rows.argsort()), problems

    def _passed_on(self, table: pa.Table, rows: np.ndarray) -> pa.Table:
        stored = take_rows(table, rows) if len(rows) < len(table) else table
        # Text beside its tokens is what they were made of.
        texts = (f.name for f in table.schema if is_text(f.type) and not matters(f.name, 0))
        used = *STORED_COLUMNS, *texts, *filter(self.parser.reads, table.column_names)
        doubtful = self.parser.doubtful(stored, used, Beside.PROMPT)
        self.leftovers.add(int(rows[0]), "column", doubtful)
        try:
            return passed_on(stored, self.model)
        except RowError as error:
            row = int(rows[error.row])
            raise RowError(row, error.cause, _describe(table, row)) from None

    def _encode_examples(
        self, table: pa.Table, rows: np.ndarray
    ) -> tuple[pa.Table, dict[int, BadExample]]:
        """`rows` has the numbers by which to name the table's rows."""
        try:
            return self._encode(table, rows, fast=True)
        except Disagreement as error:
            warn(
                f"fastokens and Transformers gave other ids for {error.args[0]!r:.80}, so "
                f"Transformers has encoded these {len(table):,} rows",
            )
            return self._encode(table, rows, fast=False)

    def look(self, table: pa.Table) -> None:
        """Raise what encoding this table would, but only add to the `leftovers`."""
        is_stored = self._are_stored(table)
        if is_stored.any():
            self._passed_on(table, np.flatnonzero(is_stored))
        rows = np.flatnonzero(~is_stored)
        examples = take_rows(table, rows).drop_columns(list(_provenance(table)))
        self._check_valid(table, _without_blanks(self._render(examples, rows)[2]), is_sample=True)

    def accept(self) -> None:
        """Decide for good that what `look` has let pass is harmless, whatever later rows hold."""
        self.parser.accepted |= self.leftovers.passed
        self._joins_prompts |= self.leftovers.has_joined_prompt

    def preload(self) -> None:
        """Load the encoder now, and the chat template too if a conversation has been seen."""
        _ = self._encoder, self._has_seen_chats and self._renderer

    def log_encoder(self) -> None:
        """Say which encoder is in use. The slow one is worth a warning."""
        if reason := why_slow(self.model):
            warn(f"Tokenizing with Transformers, since the faster fastokens cannot: {reason}.")
        else:
            logger.info("Tokenizing with fastokens.")

    @functools.cached_property
    def _added_tokens(self) -> tuple[str, ...]:
        return tuple(self.model.added.values())

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.model, self._splits)

    @functools.cached_property
    def _renderer(self) -> Renderer:
        return Renderer(
            self.tokenizer, self.options, lambda token: self._encoder.can_be_text(token)
        )

    def _encode(
        self, table: pa.Table, rows: np.ndarray, fast: bool
    ) -> tuple[pa.Table, dict[int, BadExample]]:
        table = table.drop_columns(list(_provenance(table)))
        has_groups = self._gives_pairs(table) or self.options.train_on == "each"
        tables, problems = [], dict[int, BadExample]()
        for start, stop in _batches(table):
            batch = table[start:stop]
            if texts := self._documents(batch):
                tokens = documents_to_tokens(texts, self._encoder, fast)
                parts = [1] * len(texts)
            else:
                sequences, parts, bad = self._render(batch, rows[start:stop])
                tokens = to_tokens(sequences, self._encoder, fast)
                problems |= bad
            tables.append(_table_of(tokens, parts, has_groups))
        return pa.concat_tables(tables), problems

    def _documents(self, table: pa.Table) -> list[str] | None:
        """The rows' texts, if each row is a plain document. Those need no parsing one by one."""
        if not (name := self.parser.document_column(table.column_names)):
            return None
        column = table[name]
        if not is_text(column.type) or self.parser.doubtful(table, [name], Beside.DOCUMENT):
            return None
        if column.null_count or not pc.min(pc.binary_length(column)).as_py():
            return None
        texts = column.to_numpy().tolist()
        return None if self.parser.may_hold_chats(name, texts) else texts

    def _render(
        self, table: pa.Table, rows: np.ndarray
    ) -> tuple[list[Rendered], list[int], dict[int, BadExample]]:
        """The valid rows' sequences, how many each of them has, and the other rows' faults."""
        sequences, parts, problems = list[Rendered](), [], {}
        for number, row in zip(rows.tolist(), self.parser.rows(table), strict=True):
            try:
                example = self.parser.parse(row)
                self._note_leftovers(example, row, number)
                found = self._sides(example, number)
            except BadExample as error:
                problems[number] = error.with_traceback(None)
            except Undecided as error:
                raise RowError(number, str(error)) from None
            except RecursionError:
                problems[number] = BadExample("its values are nested too deeply")
            else:
                sequences += (rendered for side in found for rendered in side)
                parts.append(sum(map(len, found)))
        return sequences, parts, problems

    def _note_leftovers(self, example: Example, given: dict[str, Any], row: int) -> None:
        leftovers, first = self.leftovers, example.sequences[0]
        leftovers.passed.update(example.passed)
        for name in example.unused:
            has_answer = isinstance(first, Chat) or first.prompt
            if has_answer and name.lower() == "label" and isinstance(given[name], bool):
                leftovers.add_verdict(row, name)
            else:
                leftovers.add(row, "column", [name])
        for each in example.sequences:
            if isinstance(each, Chat):
                leftovers.passed.update(key.name for key in each.unknown if not key.matters)
            elif each.column and each.prompt and each.answer and self._has_template:
                self._note_seam(each, row)

    def _note_seam(self, text: Text, row: int) -> None:
        """A prompt that runs straight into its answer was more likely meant as a user's message."""
        prompt, answer, tokens = text.prompt, text.answer, self._added_tokens
        is_marked = prompt.endswith(tokens) or answer.startswith(tokens)
        if prompt[-1].isspace() or answer[0].isspace() or is_marked:
            self.leftovers.has_joined_prompt = True
        elif not self._joins_prompts:
            self.leftovers.add_glued_prompt(row, text.column, prompt[-20:] + answer[:20])

    def _sides(self, example: Example, row: int) -> list[list[Rendered]]:
        """The rendered sequences of each side of a pair, or of the one example."""
        sides = example.sequences[: 1 if self.options.train_on == "chosen" else 2]
        try:
            found = [self._render_one(each, row) for each in sides]
        except LostReasoning:
            if not example.reasoning:
                raise
            raise Undecided(self.leftovers.about_lost_reasoning(example.reasoning)) from None
        if len(found) > 1 and any(len(side) > 1 for side in found):
            raise BadExample(
                'under train_on="each" a side of this pair would be several sequences; '
                'pass train_on="last" or "assistant"'
            )
        return found

    def _render_one(self, sequence: Text | Chat, row: int) -> list[Rendered]:
        if isinstance(sequence, Text):
            if not (sequence.answer or (sequence.prompt and self.model.ends)):
                raise BadExample("it has nothing to train on")
            rendered = [render_text(sequence, self.options.train_on)]
        elif self._splits:
            raise ValueError(
                "split_special_tokens is for documents and plain text: in a conversation it would "
                "split the chat template's own tokens too. Set it to False"
            )
        elif not self._has_template:
            raise BadExample(
                "it is a conversation, and the tokenizer has no chat template; pass "
                "chat_template=, or use the tokenizer of an instruction-tuned model"
            )
        else:
            self._has_seen_chats = True
            rendered, keys = self._renderer.render(sequence)
            self.leftovers.add(row, "key", keys)
        try:
            for text, _, _ in rendered:
                text.isascii() or text.encode()
        except UnicodeEncodeError as error:
            half = error.object[error.start]
            raise BadExample(f"its text has half of a character, {half!a}; remove it") from None
        return rendered


def _without_blanks(problems: dict[int, BadExample]) -> dict[int, BadExample]:
    return {row: error for row, error in problems.items() if not isinstance(error, BlankExample)}


def _batches(table: pa.Table) -> Iterator[tuple[int, int]]:
    """The first row and the end of each batch. An empty table has one."""
    sizes = np.maximum(row_sizes(table, expanded=True), _BATCH_BYTES // _BATCH_ROWS)
    starts = np.flatnonzero(np.diff(offsets_of(sizes)[:-1] // _BATCH_BYTES)) + 1
    return pairwise([0, *starts.tolist(), len(table)])


def _table_of(tokens: Tokens, parts: list[int], has_groups: bool) -> pa.Table:
    bounds = offsets_of(np.array(parts, np.int64))
    offsets = pa.array(offsets_of(tokens.lengths)[bounds], pa.int32())
    made = {
        TOKENS: pa.ListArray.from_arrays(offsets, tokens.ids),
        LABELS: pa.ListArray.from_arrays(offsets, tokens.labels),
    }
    if has_groups:
        lengths = tokens.lengths.astype(np.int32)
        made[PART_LENGTHS] = pa.ListArray.from_arrays(bounds.astype(np.int32), lengths)
    return pa.table(made)


def _provenance(table: pa.Table) -> tuple[str, ...]:
    return PROVENANCE if set(PROVENANCE) <= set(table.column_names) else ()


def _row_of(table: pa.Table, row: int) -> dict[str, Any]:
    return {name: python_values(table[name][row : row + 1])[0] for name in table.column_names}


def _describe(table: pa.Table, row: int) -> str:
    """The row's place, and enough of its content to search for."""
    values, place = _row_of(table, row), f"row {row}"
    if _provenance(table):
        place = f"{values['source_file']}: row {values['source_row']}"
    shown = {
        n: parsed(v) for n, v in values.items() if v is not None and n not in _provenance(table)
    }
    return f"{place} ({shown!r:.120})"
