"""Decides how the rows of a split are made into batches for a model."""

from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import torch

from .._common.checks import check_fields, column_name, true_or_false, whole_number
from .._common.names import SEQ_LENGTHS, SEQ_SHARED
from .._common.repeats import rows_of
from ..split.consumer.iterator import SplitIterator
from .batching import Batcher, Collate, holds_tokens
from .breakdown import OWNER
from .checking.running import CannotTell, Runner
from .checking.verdict import Checked, marks_for
from .collator import PackedCollator
from .labels import UNKNOWN_LOSS
from .loader import check_split
from .ranks import ranks_in, summed
from .tensors import to_tensors
from .wrappers import device_of


@dataclass(eq=False)
class Feed:
    """The arguments that `Steps` and `validation_loss` share, and the `Batcher` that follows."""

    model: torch.nn.Module
    batch_size: int
    collate_fn: Collate | None
    group: Any
    check_isolation: bool
    by: str | None
    own_loss: bool = False
    modes: tuple[bool, ...] = (True, False)  # In which the model may be: training, or evaluation.
    batcher: Batcher | None = None
    _checked: Checked | None = None

    def __post_init__(self) -> None:
        check_fields(self, whole_number, "batch_size")
        check_fields(self, true_or_false, "own_loss", "check_isolation")
        self.by = None if self.by is None else column_name("by", self.by)

    def copies_of(self, split: SplitIterator) -> int:
        """How many ranks of the group read each shard."""
        check_split(split)
        ranks, shards = ranks_in(self.group), split.options.layout.shards
        if ranks % shards:
            raise ValueError(
                f"the data has {shards} shards, but there are {ranks} ranks to share a step; call "
                "init_process_group() first, or pass the data-parallel ranks as group="
            )
        return ranks // shards

    def batcher_for(self, table: pa.Table, steps: int = 0) -> Batcher:
        """For the step that has these rows. It may run the model, so all ranks call it together."""
        if self.batcher is None and SEQ_LENGTHS in table.column_names:
            switch = "Pass check_isolation=False to skip this check"
            how = self.collate_fn, self.check_isolation, switch
            shares = SEQ_SHARED in table.column_names
            self._checked = Checked(PackedCollator, self.model, *how, shares=shares)
        if self.batcher is None or (self._checked and self._checked.is_due(steps)):
            self.batcher = self._agreed(table)
        return self.batcher

    def _agreed(self, table: pa.Table) -> Batcher:
        """Ranks may round differently. If any has failed or chosen the safe layout, all do."""
        batcher, error = None, None
        try:
            batcher = self._own_verdict(table)
        except ValueError as refusal:
            error = refusal
        checked = self._checked
        is_unpacked = bool(checked and getattr(checked.collate, "unpack", False))
        flags = [bool(error), is_unpacked, bool(checked and not checked.is_final)]
        failed, unpacked, undecided = summed(flags, self.group, device_of(self.model))
        if failed or not batcher:
            raise error or ValueError("the model has failed its check on another rank")
        if checked:
            checked.is_final = not undecided
        if checked and unpacked and not is_unpacked:
            safe = PackedCollator.for_model(self.model, unpack=True)
            return replace(batcher, collate=self._for_steps(safe))
        return batcher

    def _own_verdict(self, table: pa.Table) -> Batcher:
        if self.collate_fn and not isinstance(self.collate_fn, PackedCollator):
            table = table.drop_columns([self.by] * (self.by in table.column_names))
            self.collate_fn(rows_of(table, 0, 1))  # Its own error says more than a failed check.
        if self._checked:
            self._checked.check()
        collate = self._checked.collate if self._checked else self._for_other_rows(table)
        marks = frozenset[str]() if self.own_loss else self._loss_marks(collate, table)
        return Batcher(self._for_steps(collate), self.batch_size, marks, self.own_loss, self.by)

    def _for_steps(self, collate: Collate) -> Collate:
        if isinstance(collate, PackedCollator):
            collate = collate.for_steps()
            collate.extra_columns = [*collate.extra_columns, *[OWNER] * bool(self.by)]
        elif self.by and self._checked:
            raise ValueError(
                "by= must know where each sequence of a pack lies in the batch, which only a "
                "PackedCollator tells; pass one as collate_fn, or leave that out"
            )
        return collate

    def _loss_marks(self, collate: Collate, table: pa.Table) -> frozenset[str]:
        if not self.check_isolation:
            return getattr(collate, "loss_marks", frozenset()) - {UNKNOWN_LOSS}
        run, rows = Runner(self.model), None if self._checked else rows_of(table, 0, 1)
        try:
            return frozenset().union(*(marks_for(run, collate, mode, rows) for mode in self.modes))
        except CannotTell as error:
            raise CannotTell(
                f"could not establish how the model's loss is weighted: {error}. Pass "
                'own_loss=True to Steps, and divide your sum by batch["num_items_in_batch"]. If '
                "the model divides its sum by that already, pass check_isolation=False"
            ) from error

    def _for_other_rows(self, table: pa.Table) -> Collate:
        if self.collate_fn or self.own_loss:
            return self.collate_fn or to_tensors
        way_out = "call pack() first" if holds_tokens(table) else "pass own_loss=True to Steps"
        raise ValueError(
            f"the rows have the columns {table.column_names}, so they are no packs of tokens; "
            f"{way_out}, or pass a collate_fn that makes the model's inputs and labels"
        )
