"""How the trainers make a batch of a table, whichever collator the user has given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..._common.arrow import is_list, lengths_of, values_of
from ..._common.names import (
    GROUP_SIZES,
    LOSS_MASKS,
    PART_LENGTHS,
    POSITION_IDS,
    SEQ_LENGTHS,
    SEQ_SHARED,
)
from ..._common.repeats import repeat_columns
from ..collator import PackedCollator
from ..loader import refuse_packs

NO_ULYSSES = (
    "DeepSpeed's Ulysses sequence parallelism cannot take packs from the Trainer: its loader cuts "
    "every tensor as rows x width, and it drops the mask that keeps sequences apart. Train on rows "
    "that are not packed, or use shard_batch in a loop of your own"
)


@dataclass
class RowCollator:
    """Gives a table to a collator of rows. If the user has passed none, packs get one of ours.

    Attributes:
        find_own: Makes ours. That may run the model, so `choose` waits until it is wrapped.
    """

    collator: Callable[[list[dict[str, Any]]], Any]
    find_own: Callable[[], PackedCollator] | None
    shares_rows: bool
    has_ulysses: bool
    own: PackedCollator | None = None

    def choose(self, table: pa.Table) -> None:
        if self.find_own and SEQ_LENGTHS in _as_packs(table[:1]).column_names:
            self.own, self.find_own = self.find_own(), None

    def __call__(self, table: pa.Table) -> Any:
        self.choose(table)
        if self.own:
            table = _as_packs(table.drop_columns(repeat_columns(table.schema)))
        if SEQ_LENGTHS not in table.column_names:
            return self.collator(table.to_pylist())
        if self.has_ulysses:
            raise ValueError(NO_ULYSSES)
        if self.own:
            return self.own(table)
        if SEQ_SHARED in table.column_names:
            raise ValueError(
                "the packs come from share_prefix=True, which the data_collator cannot honour; "
                "leave it out, or pass PackedCollator.for_model(model)"
            )
        batch = self.collator(table.to_pylist())
        sequences = len(values_of(table[SEQ_LENGTHS]))
        tokens = batch.get("input_ids") if hasattr(batch, "get") else None
        if tokens is not None and len(tokens) < sequences:
            if self.shares_rows:
                refuse_packs(PackedCollator())
            if POSITION_IDS not in batch or (batch[POSITION_IDS] == 0).sum() < sequences:
                raise ValueError(
                    "the data_collator makes no position_ids for packs that start anew in each "
                    "sequence, so the sequences would see each other; leave out data_collator, "
                    "or pass PackedCollator.for_model(model)"
                )
        return batch


def _as_packs(table: pa.Table) -> pa.Table:
    """Rows with groups or masks, which a stock collator would not honour, as a pack each."""
    names = table.column_names
    has_tokens = "input_ids" in names and is_list(table["input_ids"].type)
    if SEQ_LENGTHS in names or not has_tokens or {PART_LENGTHS, *LOSS_MASKS}.isdisjoint(names):
        return table
    parts = table[PART_LENGTHS].to_pylist() if PART_LENGTHS in names else [None] * len(table)
    lengths = [
        own or [n] for own, n in zip(parts, lengths_of(table["input_ids"]).tolist(), strict=True)
    ]
    table = table.append_column(GROUP_SIZES, [[[len(own)] for own in lengths]])
    return table.append_column(SEQ_LENGTHS, [lengths])
