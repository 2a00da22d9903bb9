"""Breaks a step's tokens and loss down by a per-sequence column, such as `source`."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, pad

from .._common.arrow import is_list, lengths_of, values_of, whole
from .._common.names import ATTENTION_MASK, GROUP_SIZES, IGNORED, LABELS, SEQ_LENGTHS
from .._common.runs import sums_of
from .ranks import ranks_in
from .tensors import on_device

OWNER = "__owner__"  # A per-token column that the collator lays out as it does the tokens.

_KEEP = "name it in the keep= of tokenize"
_MOST_VALUES = 10_000
# The logits of which a float copy is held at one time. On a CPU that should fit the cache.
_LOGITS_AT_A_TIME = {"cpu": 2**19}
_LOGITS_AT_A_TIME_ON_A_GPU = 2**25


def real_tokens(table: pa.Table) -> np.ndarray:
    """The tokens of each sequence or group, without those whose `attention_mask` is 0."""
    lengths = _stored_tokens(table)
    mask = table[ATTENTION_MASK] if ATTENTION_MASK in table.column_names else None
    if mask is not None and is_list(mask.type) and len(values_of(mask)) == lengths.sum():
        return sums_of(values_of(mask).to_numpy() != 0, lengths)
    return lengths


def _stored_tokens(table: pa.Table) -> np.ndarray:
    names = table.column_names
    if SEQ_LENGTHS not in names:
        has_ids = "input_ids" in names and is_list(table["input_ids"].type)
        return lengths_of(table["input_ids"]) if has_ids else np.zeros(len(table), np.int64)
    lengths = values_of(table[SEQ_LENGTHS]).to_numpy().astype(np.int64)
    if GROUP_SIZES not in names:
        return lengths
    return sums_of(lengths, values_of(table[GROUP_SIZES]).to_numpy())


class Owners(NamedTuple):
    """Which value of the column each sequence of a table has.

    Attributes:
        values: The distinct ones.
        codes: For each sequence or group, the place of its value among those.
    """

    values: list[Any]
    codes: np.ndarray

    @classmethod
    def of(cls, table: pa.Table, by: str) -> "Owners":
        if by not in table.column_names:
            way_out = 'pass provenance="source" to read_corpus' if by == "source" else _KEEP
            raise ValueError(f"by={by!r} is none of the columns {table.column_names}; {way_out}")
        is_packed = SEQ_LENGTHS in table.column_names and is_list(table[by].type)
        column = whole(values_of(table[by]) if is_packed else table[by])
        given = column.to_pylist()
        is_plain = all(isinstance(value, str | int | None) for value in given)
        if not (is_plain and len(given) == len(_stored_tokens(table))):
            raise ValueError(
                f"by={by!r} must name a column with one text or whole number for each sequence, "
                f"but it has the type {table[by].type}"
            )
        places = {value: place for place, value in enumerate(dict.fromkeys(given))}
        return cls(list(places), np.array([places[value] for value in given], np.int64))

    def per_token(self, packs: pa.Table) -> pa.Array:
        """The column `OWNER` for these packs."""
        lengths = sums_of(values_of(packs[SEQ_LENGTHS]).to_numpy(), lengths_of(packs[SEQ_LENGTHS]))
        codes = np.repeat(self.codes, _stored_tokens(packs))
        return pa.LargeListArray.from_arrays(np.r_[0, lengths.cumsum()], codes)


class Breakdown(NamedTuple):
    """A batch by the values of the column.

    Attributes:
        inputs: The real tokens of each value.
        targets: Those in the loss.
        owners: For each position of the output, the place of its value.
        labels: For each position of the output, what it must predict.
    """

    values: list[Any]
    inputs: list[int]
    targets: list[int]
    owners: torch.Tensor
    labels: torch.Tensor

    @classmethod
    def of(
        cls, owners: Owners, tokens: np.ndarray, codes: torch.Tensor, batch: Any, shifts: bool
    ) -> "Breakdown":
        """`tokens` are those of the real sequences, and `codes` those of the rows or positions."""
        labels = batch.get(LABELS)
        if not torch.is_tensor(labels) or labels.is_floating_point():
            labels = torch.full_like(codes, IGNORED)
        if len(labels) != len(codes):
            raise ValueError("by= needs a collate_fn that gives each row of data a row of labels")
        labels = labels.as_subclass(torch.Tensor).long()
        codes = codes.reshape(*codes.shape, *[1] * (labels.dim() - codes.dim())).expand_as(labels)
        if shifts and labels.dim() > 1:
            labels, codes = pad(labels[:, 1:], (0, 1), value=IGNORED), codes.roll(-1, 1)
        count = len(owners.values)
        inputs = np.bincount(owners.codes[: len(tokens)], tokens, count).astype(np.int64)
        targets = torch.bincount(codes[labels != IGNORED], minlength=count)
        return cls(owners.values, inputs.tolist(), targets.tolist(), codes, labels)

    @torch.no_grad()
    def losses(self, logits: torch.Tensor) -> torch.Tensor:
        """The summed cross-entropy of each value. It copies only a few of the logits at a time."""
        logits = logits.full_tensor() if hasattr(logits, "full_tensor") else logits
        labels, owners = (on_device(each, logits.device) for each in (self.labels, self.owners))
        if labels.dim() == 1:
            logits, labels = logits[None], labels[None]
        most = _LOGITS_AT_A_TIME.get(logits.device.type, _LOGITS_AT_A_TIME_ON_A_GPU)
        size = max(1, most // logits.shape[-1])
        losses = [
            cross_entropy(some.float(), wanted, reduction="none")
            # A soft prompt comes before the tokens.
            for row, own in zip(logits[:, -labels.shape[1] :], labels, strict=True)
            for some, wanted in zip(row.split(size), own.split(size), strict=True)
        ]
        sums = torch.zeros(len(self.values), device=logits.device)
        return sums.index_add_(0, owners.flatten(), torch.cat(losses))


def logits_in(output: Any) -> torch.Tensor | None:
    return output.get("logits") if isinstance(output, dict) else getattr(output, "logits", None)


class Values:
    """The values of the column that any rank has seen so far, in the same order on all ranks.

    Ranks see different values in a step. With one list for all, they still sum tensors of one size.
    """

    def __init__(self, by: str) -> None:
        self.by, self.places = by, dict[Any, int]()

    def unknown(self, batches: Iterable[Breakdown]) -> set[Any]:
        return {value for batch in batches for value in batch.values} - self.places.keys()

    def learn(self, own: set[Any], group: Any, device: torch.device) -> None:
        """Every rank must call this, if any has found a new value."""
        found: list[Any] = [own] * ranks_in(group)
        if len(found) > 1:
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                dist.all_gather_object(found, own, group)
        for value in sorted(set().union(*found), key=repr):
            self.places.setdefault(value, len(self.places))
        if len(self.places) > _MOST_VALUES:
            raise ValueError(
                f"by={self.by!r} has over {_MOST_VALUES:,} different values, and each is counted "
                "in every step; name a column with fewer, such as a source or a task"
            )

    def places_of(self, batch: Breakdown) -> list[int]:
        return [self.places[value] for value in batch.values]
