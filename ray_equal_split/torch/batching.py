"""Cuts a rank's rows of a step into batches, and counts what each of them adds to the loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import torch

from .._common.arrow import values_of
from .._common.names import SEQ_LENGTHS
from .._common.repeats import repeats_in, rows_of
from .breakdown import OWNER, Breakdown, Owners, real_tokens
from .collator import PackedCollator
from .labels import AVERAGES, OWN_TERM, UNSHIFTED, marks_of
from .weighting import as_dict, targets_in, without_marks, without_targets

Collate = Callable[[pa.Table], Any]


class Real(NamedTuple):
    """What a table holds, apart from its padding rows."""

    rows: int
    sequences: int  # As many as rows, unless those are packs.
    tokens: int | None  # If the rows are packs, or if there is none.

    @classmethod
    def of(cls, table: pa.Table) -> "Real":
        rows = int((~repeats_in(table)).sum())
        if SEQ_LENGTHS not in table.column_names:
            return cls(rows, rows, None if rows else 0)
        lengths = values_of(table[SEQ_LENGTHS][:rows])
        return cls(rows, len(lengths), pc.sum(lengths, min_count=0).as_py())


def without_padding(table: pa.Table, real: Real) -> pa.Table:
    """The real rows. If there is none it keeps one row, since every rank must run the model."""
    return rows_of(table, 0, real.rows or 1)


def holds_tokens(table: pa.Table) -> bool:
    return not {SEQ_LENGTHS, "input_ids"}.isdisjoint(table.column_names)


class Counted(NamedTuple):
    """A collated batch.

    Attributes:
        targets: Its labels that are in the loss, or None if it has no such labels.
        inputs: Its real tokens.
    """

    batch: dict[str, Any]
    real: Real
    targets: int | None
    inputs: int
    by: Breakdown | None

    @property
    def items(self) -> int:
        """What its loss is a sum or a mean over."""
        return self.real.sequences if self.targets is None else self.targets


@dataclass(frozen=True, eq=False)
class Batcher:
    """Makes batches of at most `size` rows. It holds no model, so any thread may use it.

    Attributes:
        marks: What is known of the model's loss. See `labels.py`.
        own_loss: Whether the user computes the loss.
        by: The column by which the figures are broken down.
    """

    collate: Collate
    size: int
    marks: frozenset[str]
    own_loss: bool
    by: str | None

    @property
    def is_mean(self) -> bool:
        return not self.marks.isdisjoint([AVERAGES, OWN_TERM])

    def __call__(self, table: pa.Table) -> list[Counted]:
        # A router's term depends on which rows share a batch, unless each is alone in its own.
        size = 1 if OWN_TERM in self.marks else self.size
        parts = (rows_of(table, at, at + size) for at in range(0, len(table), size))
        return list(map(self._counted, parts))

    def _counted(self, table: pa.Table) -> Counted:
        real, is_ours = Real.of(table), isinstance(self.collate, PackedCollator)
        # The user masks padding rows that are not tokens, and our collator gives them no target.
        counts_rows = self.own_loss and not holds_tokens(table)
        table = table if counts_rows or is_ours else without_padding(table, real)
        tokens = real_tokens(table[: real.rows])
        owners = Owners.of(table, self.by) if self.by else None
        if owners and is_ours:
            table = table.append_column(OWNER, owners.per_token(table))
        batch = as_dict(
            self.collate(table.drop_columns(self.by) if owners and not is_ours else table)
        )
        shifts = UNSHIFTED not in self.marks | marks_of(batch)
        targets = None if counts_rows else targets_in(batch, shifts)
        if not (real.rows or counts_rows):
            batch, targets = without_targets(batch), targets and 0
        breakdown = None
        if owners:
            codes = batch.pop(OWNER) if is_ours else torch.from_numpy(owners.codes)
            breakdown = Breakdown.of(owners, tokens, codes, batch if targets else {}, shifts)
        batch = batch if counts_rows else without_marks(batch, self.own_loss)
        return Counted(batch, real, targets, int(tokens.sum()), breakdown)
