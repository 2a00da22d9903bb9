"""Reads files for the `plan` command, and keeps only the sizes of their rows."""

import ast
import re
import shlex
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa

from .._common.arrow import is_list, take_rows, values_of
from .._common.names import (
    ATTENTION_MASK,
    IGNORED,
    LABELS,
    LOSS_MASKS,
    PART_LENGTHS,
    SEQ_ALIGN,
    SEQ_LENGTHS,
)
from ..corpus import File, RowError, Wanted, read_tables
from ..corpus.formats import without_damage
from ..packing import Packer, PackOptions
from ..packing.arrow import columns, sizes_table
from ..text import BlankExample, ExampleTokenizer
from ..text.tokenizer import may_be_dropped

_ROW = "__row__"


class Rows:
    """Reads the files given to `plan`, and yields the sizes of their rows.

    It counts tokens and invalid examples on the way, and keeps the first `samples` rows whole. If
    it `skips` damage, `damage` names what it has left out.
    """

    def __init__(
        self,
        options: PackOptions,
        examples: ExampleTokenizer | None,
        samples: int = 0,
        skips: bool = False,
    ) -> None:
        self.tokens = self.scored = self.invalid = 0
        self.first_invalid, self.damage, self._skips = "", list[str](), skips
        self.samples: list[tuple[str, dict[str, Any]]] = []
        self._examples, self._samples = examples, samples
        # It always finds what could be shared. The options of the estimate say whether it is.
        self._packer = Packer(**asdict(replace(options, algorithm="ffd", share_prefix=True)))

    def sizes(self, file: File) -> Iterator[pa.Table]:
        try:
            for table in (self._tokenized if self._examples else self._as_stored)(file):
                sizes = self._packer.sizes(table)
                self.tokens += int(sizes.lengths.sum())
                self.scored += int(sizes.lengths.sum()) - _unscored(self._packer.prepare(table))
                yield sizes_table(sizes)
        except (TypeError, ValueError) as error:
            cause = str(error).removeprefix(f"{file.name}: ")
            cause = cause.replace('damaged="skip"', "--damaged skip")
            raise ValueError(f"{file.name}: {cause}") from error

    def _tables(self, file: File, wanted: Wanted) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """The file's sound rows, and their numbers in it."""
        first = 0
        for table in read_tables(file, wanted._replace(skips=self._skips)):
            numbered = table.append_column(_ROW, [np.arange(first, first + len(table))])
            sound, damage = without_damage(numbered)
            first, self.damage = first + len(table), self.damage + damage
            if len(sound):
                yield sound.drop_columns([_ROW]), sound[_ROW].to_numpy()

    def _as_stored(self, file: File) -> Iterator[pa.Table]:
        options = self._packer.options
        needed = options.column, *options.budgets
        known = (
            LABELS,
            PART_LENGTHS,
            ATTENTION_MASK,
            *LOSS_MASKS,
            SEQ_LENGTHS,
            SEQ_ALIGN,
        )
        missing, rows = set(needed), 0
        for table, _ in self._tables(file, Wanted((*needed, *known), options.column)):
            missing, rows = missing - set(table.column_names), rows + len(table)
            for name in set(needed) - set(table.column_names):  # JSON rows may lack a key.
                table = table.append_column(name, pa.nulls(len(table)))
            _check_tokens(table, options.column)
            yield table
        if rows and missing:
            names = next(self._tables(file, Wanted(None, options.column)))[0].column_names
            raise ValueError(
                f"there is no column {min(missing)!r}, only {names}; name it with --column, and "
                "for text pass --tokenizer"
            )

    def _tokenized(self, file: File) -> Iterator[pa.Table]:
        assert self._examples
        options = self._examples.options
        wanted = Wanted(None, self._packer.options.column, **self._examples.wanted)
        for number, (table, rows) in enumerate(self._tables(file, wanted)):
            names = {name.lower() for name in table.column_names}
            if not number and options.column and options.column.lower() not in names:
                columns.check_present(table.column_names, options.column)
            try:
                tokens, problems = self._examples.encode(table)
            except RowError as refusal:
                raise ValueError(f"row {rows[refusal.row]}: {as_flags(refusal.cause)}") from None
            invalid = {r: e for r, e in problems.items() if not isinstance(e, BlankExample)}
            for row, error in list(invalid.items())[:1]:
                cause = f"row {rows[row]}: {as_flags(str(error))}"
                if options.invalid == "error":
                    can_drop = may_be_dropped(error, len(table), len(tokens))
                    raise ValueError(f"{cause}.{' Or pass --invalid drop.' * can_drop}")
                self.first_invalid = self.first_invalid or f"{file.name}: {cause}"
            self.invalid += len(invalid)
            valid = np.delete(np.arange(len(table)), list(problems))
            shown = tokens[: self._samples - len(self.samples)].to_pylist()
            self.samples += (
                (f"{file.name}: row {rows[n]}", row) for n, row in zip(valid, shown, strict=False)
            )
            # A blank row stays, as an empty sequence.
            places = np.full(len(table), len(tokens))
            places[valid] = range(len(tokens))
            blank = pa.table([pa.nulls(1, kind) for kind in tokens.schema.types], tokens.schema)
            yield take_rows(pa.concat_tables([tokens, blank]), np.delete(places, list(invalid)))


def as_flags(advice: str) -> str:
    """The advice of a library error or warning, in the command's terms."""
    advice = re.sub(r"rename=\{'([^']*)': '([^']*)'\}", r"--rename \1=\2", advice)
    advice = re.sub(
        r"ignore=(\[.*?'\])",
        lambda found: " ".join(f"--ignore {shlex.quote(n)}" for n in ast.literal_eval(found[1])),
        advice,
    )
    return re.sub(
        r"""\b(column|chat_template|train_on|rename|ignore)=(?:["']([^"']*)["'])?""",
        lambda found: f"--{found[1].replace('_', '-')} {found[2] or ''}".rstrip(),
        advice.replace(", or pass a column on with keep=", ""),
    )


def _check_tokens(table: pa.Table, name: str) -> None:
    if not is_list(table[name].type) and (values := table[name].drop_null()):
        if isinstance(value := values[0].as_py(), str):
            raise ValueError(f"column {name!r} holds text; pass --tokenizer")
        raise ValueError(f"column {name!r} holds {value!r:.40}, not a list of token ids")
    columns.check_tokens(values_of(columns.tokens_of(table, name)), name)


def _unscored(table: pa.Table) -> int:
    if LABELS not in table.column_names or not is_list(table[LABELS].type):
        return 0
    return int(np.count_nonzero(values_of(table[LABELS]).to_numpy() == IGNORED))
