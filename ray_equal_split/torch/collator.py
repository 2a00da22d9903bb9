"""Turns a table of packs into the tensors that a causal language model takes."""

import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from ray.data.collate_fn import ArrowBatchCollateFn

from .._arrow import is_list, lengths_of, values_of
from .._checks import column_names, whole_number
from .._lazy import lazy_names
from .._runs import offsets_of, ranges
from ..packing.arrow import columns
from ..packing.arrow.columns import (
    ATTENTION_MASK,
    GROUP_SIZES,
    IGNORED,
    LABELS,
    SEQ_ALIGN,
    SEQ_LENGTHS,
)

_LOSS_MASKS = ("assistant_masks", "completion_mask", "loss_mask")

__getattr__ = lazy_names(__name__, {"scored_tokens": "torch.scores"})  # Released from here.


@dataclass
class PackedCollator(ArrowBatchCollateFn):
    """A `collate_fn` for packs. `model(**batch)` gives the loss of the sequences run one by one.

    >>> packs = pa.table({"input_ids": [[5, 6, 7, 8, 9]], "seq_lengths": [[3, 2]]})
    >>> batch = PackedCollator(pad_to=7)(packs)
    >>> batch["position_ids"].tolist(), batch["labels"].tolist()
    ([[0, 1, 2, 0, 1, 0, 1]], [[-100, 6, 7, -100, 9, -100, -100]])

    Args:
        pad_token_id: Fills the padding. It may be a real token too: labels go by position.
        pad_to: The width of every row. By default, that of the batch's longest.
        flatten: Lay all packs end to end in one row, so that there is no padding.
        column: The column of token ids. It becomes `input_ids`.
        mask_column: A per-token column that is 0 or false where a token must not be scored,
            or a list of them. A token whose `attention_mask` is 0 is never scored.
        padding_column: The splitter's `padding_column`: packs marked in it are not scored. `pack`
            writes no plain boolean column, so `"auto"` takes the one that is there, if any.
        extra_columns: Per-token columns to add to the batch, padded with zeros.
        sequence_columns: Per-sequence columns to add, in the order of the sequences. Entries that
            are arrays, such as a row's `pixel_values`, are concatenated along their first axis.
        unpack: One sequence a row, padded, with an `attention_mask`. It suits any model.
        seq_starts: Add where each sequence starts, for `sequence_logprobs`. By default only for
            packs of groups.
    """

    pad_token_id: int = 0
    _: KW_ONLY
    pad_to: int | None = None
    flatten: bool = False
    column: str = "input_ids"
    mask_column: str | Sequence[str] | None = None
    padding_column: str | None = "auto"
    extra_columns: Sequence[str] = ()
    sequence_columns: Sequence[str] = ()
    unpack: bool = False
    seq_starts: bool | None = None

    _warned = False  # Of an unused mask. It is no field.

    def __post_init__(self) -> None:
        whole_number("pad_token_id", self.pad_token_id, least=0)
        if self.pad_to is not None:
            whole_number("pad_to", self.pad_to)
        for name in ("extra_columns", "sequence_columns"):
            column_names(name, getattr(self, name))
        if self.unpack and self.flatten:
            raise ValueError(
                "unpack=True gives each sequence a row, and flatten=True all one; pick one"
            )

    def __call__(self, batch: pa.Table) -> dict[str, Any]:  # type: ignore[override]
        if not isinstance(batch, pa.Table):
            raise TypeError(f"PackedCollator takes a pyarrow.Table, got {type(batch).__name__}")
        if SEQ_LENGTHS not in batch.column_names:
            raise ValueError(
                f"the batch has no column {SEQ_LENGTHS!r}, only {batch.column_names}; call pack() "
                "first, and keep the columns that it adds"
            )
        lengths = values_of(batch[SEQ_LENGTHS]).to_numpy().astype(np.int64)
        per_pack = lengths_of(batch[SEQ_LENGTHS])
        bounds = offsets_of(per_pack)
        pack_tokens = np.diff(offsets_of(lengths)[bounds])
        align = batch[SEQ_ALIGN].to_numpy() if SEQ_ALIGN in batch.column_names else 1
        positions = lengths + -lengths % np.repeat(np.broadcast_to(align, len(batch)), per_pack)
        if self.flatten or self.unpack:
            bounds = bounds[[0, -1]] if self.flatten else np.arange(len(lengths) + 1)
        shape, starts = self._place(positions, bounds)
        places = ranges(starts, lengths)

        def read(name: str) -> np.ndarray:
            return _per_token(batch, name, pack_tokens)

        def spread(values: np.ndarray, fill: int) -> torch.Tensor:
            out = np.full((shape[0] * shape[1], *values.shape[1:]), fill, values.dtype)
            out[places] = values
            return torch.from_numpy(out.reshape(*shape, *values.shape[1:]))

        tokens = read(self.column).astype(np.int64)
        has_labels = LABELS in batch.column_names and LABELS not in self.sequence_columns
        labels = (read(LABELS) if has_labels else tokens).astype(np.int64)
        labels[offsets_of(lengths)[:-1]] = IGNORED  # Or the sequence before would predict them.
        labels[np.repeat(self._repeats(batch), pack_tokens)] = IGNORED
        for name in self._masks(batch):
            labels[read(name) == 0] = IGNORED

        values: dict[str, Any] = {"input_ids": spread(tokens, self.pad_token_id)}
        if self.unpack:
            values["attention_mask"] = spread(np.ones_like(tokens), 0)
        else:
            values |= _isolation(starts, positions, shape)
        values[LABELS] = spread(labels, IGNORED)
        if (
            GROUP_SIZES in batch.column_names and not self.unpack
            if self.seq_starts is None
            else self.seq_starts
        ):
            values["seq_starts"] = torch.from_numpy(starts)
        values |= {name: spread(read(name), 0) for name in self.extra_columns}
        return values | {name: _per_sequence(batch, name) for name in self.sequence_columns}

    def _masks(self, batch: pa.Table) -> list[str]:
        """The masks to apply. One that says what to score, and was not named, gets a warning."""
        names, given = batch.column_names, self.mask_column
        masks = [given] if isinstance(given, str) else list(given or ())
        unused = [n for n in _LOSS_MASKS if n in names and n not in self.extra_columns]
        if given is None and unused and LABELS not in names and not self._warned:
            self._warned = True
            warnings.warn(
                f"the packs have the masks {unused}, but every token is scored; pass "
                f"mask_column={unused} to apply them, or mask_column=[] if that is intended",
                stacklevel=3,
            )
        is_flat = ATTENTION_MASK in names and is_list(batch[ATTENTION_MASK].type)
        is_flat = is_flat and not is_list(values_of(batch[ATTENTION_MASK]).type)
        per_token = (
            is_flat
            and lengths_of(batch[ATTENTION_MASK]).sum() == lengths_of(batch[self.column]).sum()
        )
        return masks + [ATTENTION_MASK] * bool(per_token)

    def _place(
        self, positions: np.ndarray, bounds: np.ndarray
    ) -> tuple[tuple[int, int], np.ndarray]:
        """The batch's shape, and where each sequence starts when its rows are laid end to end."""
        offsets = offsets_of(positions)
        needed = int(np.diff(offsets[bounds]).max(initial=0))
        rows, width = len(bounds) - 1, self.pad_to or needed
        if needed > width:
            what = (
                "the flattened batch" if self.flatten else "a sequence" if self.unpack else "a pack"
            )
            raise ValueError(f"{what} takes {needed:,} positions, more than pad_to={width}")
        shifts = np.arange(rows) * width - offsets[bounds[:-1]]
        return (rows, width), offsets[:-1] + np.repeat(shifts, np.diff(bounds))

    def _repeats(self, batch: pa.Table) -> np.ndarray:
        """For each pack, whether it is there only to fill up the split."""
        names = [] if self.padding_column is None else [self.padding_column]
        if self.padding_column == "auto":
            names = [field.name for field in batch.schema if pa.types.is_boolean(field.type)]
        if len(names) > 1:
            raise ValueError(f"any of {names} could mark padding; pass padding_column= or None")
        if not names:
            return np.zeros(len(batch), bool)
        columns.check_present(batch.column_names, names[0])
        return batch[names[0]].to_numpy().astype(bool)


def _isolation(
    starts: np.ndarray, positions: np.ndarray, shape: tuple[int, int]
) -> dict[str, torch.Tensor]:
    """What keeps the sequences apart. All are tensors, or Ray would move none to the device."""
    # A segment is a sequence with its filler, or all the padding of a row.
    edges = np.unique(np.r_[starts, starts + positions, np.arange(shape[0] + 1) * shape[1]])
    segments = np.diff(edges)
    cumulative = torch.from_numpy(edges.astype(np.int32))
    longest = torch.tensor(segments.max(initial=0))
    return {
        "position_ids": torch.from_numpy(ranges(0 * segments, segments).reshape(shape)),
        # Transformers finds the sequences in `position_ids` only while it keeps no cache,
        "use_cache": torch.tensor(False),
        # and under FlashAttention only in a single row, unless it is given their bounds.
        "cu_seq_lens_q": cumulative,
        "cu_seq_lens_k": cumulative,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _per_token(batch: pa.Table, name: str, pack_tokens: np.ndarray) -> np.ndarray:
    """The column's values for all packs, end to end."""
    columns.check_present(batch.column_names, name)
    column = batch[name]
    columns.check_all_rows_scored(name, column)
    if not is_list(column.type) or (lengths_of(column) != pack_tokens).any():
        raise ValueError(f"column {name!r} does not have a value for each token in {SEQ_LENGTHS!r}")
    values = values_of(column)
    columns.check_no_null(values, name)
    if name == LABELS:
        columns.check_labels(values)
    array = values.to_numpy()
    return np.stack(array) if array.dtype == object else array  # A vector for each token.


def _per_sequence(batch: pa.Table, name: str) -> torch.Tensor | list[Any]:
    """The column's entries for all packs, end to end. Those that are no numbers stay a list."""
    columns.check_present(batch.column_names, name)
    entries = lengths_of(batch[GROUP_SIZES if GROUP_SIZES in batch.column_names else SEQ_LENGTHS])
    if not is_list(batch[name].type) or (lengths_of(batch[name]) != entries).any():
        raise ValueError(
            f"column {name!r} does not have an entry for each sequence; if it is a list, name it "
            "in pack's per_sequence, and if it is per token, in extra_columns"
        )
    values, shape = values_of(batch[name]), [-1]
    if is_list(values.type):
        values = values_of(values)
    while is_list(values.type):
        if len(sizes := np.unique(lengths_of(values))) > 1:
            raise ValueError(
                f"the entries of column {name!r} differ in more than their first axis, so they "
                f"cannot be concatenated: {sizes[0]} and {sizes[-1]} along axis {len(shape)}"
            )
        values, shape = values_of(values), [*shape, int(sizes.max(initial=0))]
    if not (
        pa.types.is_integer(values.type)
        or pa.types.is_floating(values.type)
        or values.type == pa.bool_()
    ):
        return values_of(batch[name]).to_pylist()
    if values.null_count:
        raise ValueError(f"column {name!r} has a null, which no tensor can hold")
    return torch.tensor(values.to_numpy().reshape(shape if len(values) else [0, *shape[1:]]))
