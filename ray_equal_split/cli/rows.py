"""Reads files for the `plan` command, and keeps only the sizes of their rows."""

import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

from .._arrow import IGNORED, LABELS, PART_LENGTHS, is_list, take_rows, values_of
from ..corpus import File, Wanted, read_tables
from ..packing import Packer, PackOptions
from ..packing.arrow import columns, sizes_table
from ..text import NESTED_COLUMNS, BlankExample, ExampleTokenizer


class Rows:
    """It also counts tokens and invalid examples, and keeps the first `samples` rows whole."""

    def __init__(
        self, options: PackOptions, examples: ExampleTokenizer | None, samples: int = 0
    ) -> None:
        self.tokens = self.scored = self.invalid = 0
        self.first_invalid = ""
        self.samples: list[tuple[str, dict[str, Any]]] = []
        self._packer, self._examples, self._samples = Packer(**asdict(options)), examples, samples

    def sizes(self, file: File) -> Iterator[pa.Table]:
        try:
            for table in (self._tokenized if self._examples else self._as_stored)(file):
                sizes = self._packer.sizes(table)
                self.tokens += int(sizes.lengths.sum())
                self.scored += int(sizes.lengths.sum()) - _unscored(self._packer.prepare(table))
                yield sizes_table(sizes)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{file.name}: {str(error).removeprefix(f'{file.name}: ')}") from error

    def _as_stored(self, file: File) -> Iterator[pa.Table]:
        options = self._packer.options
        needed = options.column, *options.budgets
        known = (
            LABELS,
            PART_LENGTHS,
            columns.ATTENTION_MASK,
            columns.SEQ_LENGTHS,
            columns.SEQ_ALIGN,
        )
        missing, rows = set(needed), 0
        for table in read_tables(file, Wanted((*needed, *known), options.column)):
            missing, rows = missing - set(table.column_names), rows + len(table)
            for name in set(needed) - set(table.column_names):  # JSON rows may lack a key.
                table = table.append_column(name, pa.nulls(len(table)))
            _check_tokens(table, options.column)
            yield table
        if rows and missing:
            names = next(read_tables(file, Wanted(None, options.column))).column_names
            raise ValueError(
                f"there is no column {min(missing)!r}, only {names}; name it with --column, and "
                "for text pass --tokenizer"
            )

    def _tokenized(self, file: File) -> Iterator[pa.Table]:
        assert self._examples
        options, first = self._examples.options, 0
        verbatim = (*NESTED_COLUMNS, *filter(None, [options.column]))
        for table in read_tables(file, Wanted(None, self._packer.options.column, verbatim)):
            if not first and options.column:
                columns.check_present(table.column_names, options.column)
            tokens, problems = self._examples.encode(table)
            invalid = {r: e for r, e in problems.items() if not isinstance(e, BlankExample)}
            for row, error in list(invalid.items())[:1]:
                if options.invalid == "error":
                    raise ValueError(
                        f"row {first + row}: {_as_flags(error)}. Or pass --invalid drop."
                    )
                self.first_invalid = (
                    self.first_invalid or f"{file.name}: row {first + row}: {_as_flags(error)}"
                )
            self.invalid += len(invalid)
            valid = np.delete(np.arange(len(table)), list(problems))
            shown = tokens[: self._samples - len(self.samples)].to_pylist()
            self.samples += (
                (f"{file.name}: row {first + n}", row) for n, row in zip(valid, shown, strict=False)
            )
            # A blank row stays, as an empty sequence.
            places = np.full(len(table), len(tokens))
            places[valid] = range(len(tokens))
            blank = pa.table([pa.nulls(1, kind) for kind in tokens.schema.types], tokens.schema)
            yield take_rows(pa.concat_tables([tokens, blank]), np.delete(places, list(invalid)))
            first += len(table)


def _as_flags(error: Exception) -> str:
    """The advice of a library error, in the command's terms."""
    return re.sub(
        r"""\b(column|chat_template|train_on)=(?:["']([^"']*)["'])?""",
        lambda found: f"--{found[1].replace('_', '-')} {found[2] or ''}".rstrip(),
        str(error),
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
