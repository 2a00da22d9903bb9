"""Turns a table of packs into the tensors that a causal language model takes."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import pyarrow as pa
import torch
from ray.data.collate_fn import ArrowBatchCollateFn

from .._arrow import is_list, lengths_of, values_of
from .._checks import whole_number
from .._runs import offsets_of, ranges
from ..packing.arrow import columns
from ..packing.arrow.columns import IGNORED, LABELS, SEQ_ALIGN, SEQ_LENGTHS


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
        mask_column: A per-token column that is 0 or false where a token must not be scored.
        padding_column: The splitter's `padding_column`: packs marked in it are not scored. `pack`
            writes no plain boolean column, so `"auto"` takes the one that is there, if any.
        extra_columns: Per-token columns to add to the batch, padded with zeros.
    """

    pad_token_id: int = 0
    _: KW_ONLY
    pad_to: int | None = None
    flatten: bool = False
    column: str = "input_ids"
    mask_column: str | None = None
    padding_column: str | None = "auto"
    extra_columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        whole_number("pad_token_id", self.pad_token_id, least=0)
        if self.pad_to is not None:
            whole_number("pad_to", self.pad_to)

    def __call__(self, batch: pa.Table) -> dict[str, torch.Tensor]:  # type: ignore[override]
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
        shape, starts = self._place(positions, bounds[[0, -1]] if self.flatten else bounds)
        places = ranges(starts, lengths)

        def read(name: str) -> np.ndarray:
            return _per_token(batch, name, pack_tokens)

        def spread(values: np.ndarray, fill: int) -> torch.Tensor:
            out = np.full((shape[0] * shape[1], *values.shape[1:]), fill, values.dtype)
            out[places] = values
            return torch.from_numpy(out.reshape(*shape, *values.shape[1:]))

        tokens = read(self.column).astype(np.int64)
        labels = (read(LABELS) if LABELS in batch.column_names else tokens).astype(np.int64)
        labels[offsets_of(lengths)[:-1]] = IGNORED  # Or the sequence before would predict them.
        labels[np.repeat(self._repeats(batch), pack_tokens)] = IGNORED
        if self.mask_column is not None:
            labels[read(self.mask_column) == 0] = IGNORED

        # A segment is a sequence with its filler, or all the padding of a row.
        edges = np.unique(np.r_[starts, starts + positions, np.arange(shape[0] + 1) * shape[1]])
        segments = np.diff(edges)
        cumulative = torch.from_numpy(edges.astype(np.int32))
        longest = torch.tensor(segments.max(initial=0))
        # Every value is a tensor, or Ray would move none of them to the device.
        return {
            "input_ids": spread(tokens, self.pad_token_id),
            "position_ids": torch.from_numpy(ranges(0 * segments, segments).reshape(shape)),
            "labels": spread(labels, IGNORED),
            **{name: spread(read(name), 0) for name in self.extra_columns},
            # Transformers finds the sequences in `position_ids` only while it keeps no cache,
            "use_cache": torch.tensor(False),
            # and under FlashAttention only in a single row, unless it is given their bounds.
            "cu_seq_lens_q": cumulative,
            "cu_seq_lens_k": cumulative,
            "max_length_q": longest,
            "max_length_k": longest,
        }

    def _place(
        self, positions: np.ndarray, bounds: np.ndarray
    ) -> tuple[tuple[int, int], np.ndarray]:
        """The batch's shape, and where each sequence starts when its rows are laid end to end."""
        offsets = offsets_of(positions)
        needed = int(np.diff(offsets[bounds]).max(initial=0))
        rows, width = len(bounds) - 1, self.pad_to or needed
        if needed > width:
            what = "the flattened batch" if self.flatten else "a pack"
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


def scored_tokens(batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """How many tokens the loss of a collated batch is over.

    >>> scored_tokens({"labels": torch.tensor([[-100, 6, 7, -100, 9]])})
    tensor(3)
    """
    return (batch["labels"] != IGNORED).sum()


def _per_token(batch: pa.Table, name: str, pack_tokens: np.ndarray) -> np.ndarray:
    """The column's values for all packs, end to end."""
    columns.check_present(batch.column_names, name)
    column = batch[name]
    if not is_list(column.type) or (lengths_of(column) != pack_tokens).any():
        raise ValueError(f"column {name!r} does not have a value for each token in {SEQ_LENGTHS!r}")
    values = values_of(column)
    columns.check_no_null(values, name)
    if name == LABELS:
        columns.check_labels(values)
    array = values.to_numpy()
    return np.stack(array) if array.dtype == object else array  # A vector for each token.
