"""Turns a table of packs into the tensors that a language model takes."""

import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from ray.data.collate_fn import ArrowBatchCollateFn

from .._common.arrow import lengths_of, values_of
from .._common.checks import column_names, true_or_false, whole_number
from .._common.names import (
    ATTENTION_MASK,
    GROUP_SIZES,
    IGNORED,
    LABELS,
    LOSS_MASKS,
    POSITION_IDS,
    SEQ_ALIGN,
    SEQ_LENGTHS,
)
from .._common.runs import offsets_of, ranges
from .._lazy import lazy_names
from .columns import is_per_token, per_sequence, per_token, repeats
from .masks import encoder_mask, segment_ids
from .rope import GRIDS, RopeIndex

# Without one of these a model runs all the same, on other input.
_MODEL_INPUTS = (
    "pixel_values",
    "pixel_values_videos",
    *GRIDS,
    "image_sizes",
    "input_features",
    "input_values",
)
_MOST_UNSCORED_BATCHES = 5  # In a row.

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
        seq_idx: Add each token's sequence number, for convolution and state-space kernels.
        plain_scalars: Give `use_cache` and `max_length_*` as Python values, which is faster.
        causal: False for an encoder: add a mask that looks both ways, and keep each sequence's
            first label.
        mrope: The config of a Qwen vision model, which takes positions on three axes.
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
    seq_idx: bool = False
    plain_scalars: bool = False
    causal: bool = True
    mrope: Any = None

    # These are no fields.
    _warned = frozenset[str]()
    _unscored_batches = 0
    _rope_index = None

    def __post_init__(self) -> None:
        whole_number("pad_token_id", self.pad_token_id, least=0)
        if self.pad_to is not None:
            whole_number("pad_to", self.pad_to)
        for name in ("extra_columns", "sequence_columns"):
            column_names(name, getattr(self, name))
        for name in ("seq_idx", "plain_scalars", "causal"):
            true_or_false(name, getattr(self, name))
        self._rope_index = None if self.mrope is None else RopeIndex(self.mrope)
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
        lengths, positions, bounds = self._cut_at_restarts(
            batch, pack_tokens, lengths, positions, bounds
        )
        if self.flatten or self.unpack:
            bounds = bounds[[0, -1]] if self.flatten else np.arange(len(lengths) + 1)
        shape, starts = self._place(positions, bounds)
        places = ranges(starts, lengths)

        def spread(values: np.ndarray, fill: int) -> torch.Tensor:
            out = np.full((shape[0] * shape[1], *values.shape[1:]), fill, values.dtype)
            out[places] = values
            return torch.from_numpy(out.reshape(*shape, *values.shape[1:]))

        self._check_unused(batch, pack_tokens)
        tokens = per_token(batch, self.column, pack_tokens).astype(np.int64)
        own = {name: per_sequence(batch, name) for name in self.sequence_columns}
        values: dict[str, Any] = {"input_ids": spread(tokens, self.pad_token_id)}
        if self.unpack:
            values[ATTENTION_MASK] = spread(np.ones_like(tokens), 0)
        else:
            values |= self._isolation(starts, positions, shape)
        if not self.causal:  # These tokens could look ahead at padding, so it has to be hidden.
            real = np.ones_like(tokens)
            if is_per_token(batch, ATTENTION_MASK, pack_tokens):
                real = (per_token(batch, ATTENTION_MASK, pack_tokens) != 0).astype(np.int64)
            values[ATTENTION_MASK] = spread(real, 0)
            if not self.unpack:
                values[ATTENTION_MASK] = encoder_mask(values[POSITION_IDS], values[ATTENTION_MASK])
        if self._rope_index:
            axes = spread(self._rope_index(tokens, lengths, own), 0).permute(2, 0, 1)
            # The first of four axes is the one from which the model builds its mask.
            text = [] if self.unpack else [values[POSITION_IDS][None]]
            values[POSITION_IDS] = torch.cat([*text, axes])
        values[LABELS] = spread(self._labels(batch, pack_tokens, tokens, lengths), IGNORED)
        has_groups = GROUP_SIZES in batch.column_names and not self.unpack
        if has_groups if self.seq_starts is None else self.seq_starts:
            values["seq_starts"] = torch.from_numpy(starts)
        values |= {n: spread(per_token(batch, n, pack_tokens), 0) for n in self.extra_columns}
        return values | own

    def _cut_at_restarts(
        self,
        batch: pa.Table,
        pack_tokens: np.ndarray,
        lengths: np.ndarray,
        positions: np.ndarray,
        bounds: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A row whose own `position_ids` go back to 0 holds several sequences."""
        if POSITION_IDS not in batch.column_names or POSITION_IDS in self.extra_columns:
            return lengths, positions, bounds
        offsets = offsets_of(lengths)
        given = np.zeros(0)
        if flat := is_per_token(batch, POSITION_IDS, pack_tokens):
            given = per_token(batch, POSITION_IDS, pack_tokens).astype(np.int64)
        edges = np.union1d(offsets, np.flatnonzero(given == 0))
        if not flat or not np.isin(np.flatnonzero(np.diff(given) != 1) + 1, edges).all():
            self._warn(
                f"the column {POSITION_IDS!r} does not just count each sequence's tokens, but the "
                "batch's positions do; drop it, or name it in extra_columns to use it as it is"
            )
        first_pieces, pieces = np.searchsorted(edges, offsets), np.diff(edges)
        filled = pieces.copy()
        filled[first_pieces[1:] - 1] += positions - lengths
        return pieces, filled, first_pieces[bounds]

    def _labels(
        self, batch: pa.Table, pack_tokens: np.ndarray, tokens: np.ndarray, lengths: np.ndarray
    ) -> np.ndarray:
        has_labels = LABELS in batch.column_names and LABELS not in self.sequence_columns
        labels = (per_token(batch, LABELS, pack_tokens) if has_labels else tokens).astype(np.int64)
        if self.causal:
            labels[offsets_of(lengths)[:-1]] = IGNORED  # Or the sequence before would predict them.
        elif LABELS not in batch.column_names:
            self._warn(
                "the packs have no 'labels', so each token is its own label, which an encoder "
                "can see; add that column, or mask the batch's input_ids yourself"
            )
        repeated = repeats(batch, self.padding_column)
        labels[np.repeat(repeated, pack_tokens)] = IGNORED
        given = self.mask_column
        masks = [given] if isinstance(given, str) else list(given or ())
        for name in masks + [ATTENTION_MASK] * is_per_token(batch, ATTENTION_MASK, pack_tokens):
            labels[per_token(batch, name, pack_tokens) == 0] = IGNORED

        if (labels != IGNORED).any() or LABELS in self.sequence_columns:
            self._unscored_batches = 0
        elif not repeated.all():
            self._unscored_batches += 1
        if self._unscored_batches == _MOST_UNSCORED_BATCHES:
            self._warn(
                f"{_MOST_UNSCORED_BATCHES} batches in a row score no token, so the model learns "
                f"nothing from them; look at {[LABELS] * has_labels + masks or 'their lengths'}. "
                "A chat template with no generation tags gives a mask of zeros, and truncation "
                "can cut off every answer"
            )
        return labels

    def _check_unused(self, batch: pa.Table, pack_tokens: np.ndarray) -> None:
        """Name the columns that would change what a batch means, and that it leaves out."""
        unused = set(batch.column_names) - {*self.extra_columns, *self.sequence_columns}
        masks = [name for name in LOSS_MASKS if name in unused]
        if masks and self.mask_column is None and not self._labels_obey(batch, pack_tokens, masks):
            self._warn(
                f"the packs have the masks {masks}, but tokens that they rule out are scored; "
                f"pass mask_column={masks} to apply them, or mask_column=[] if that is intended"
            )
        if inputs := [name for name in _MODEL_INPUTS if name in unused]:
            self._warn(
                f"the packs have the columns {inputs}, which the model will not get; add them to "
                "sequence_columns, or drop them"
            )
        if self.mrope is None and not self.unpack and set(GRIDS) & set(self.sequence_columns):
            self._warn(
                "a model that takes image grids places its patches on three axes, but the batch's "
                "positions have one; pass mrope=model.config"
            )
        name = "token_type_ids"
        has_types = name in unused and is_per_token(batch, name, pack_tokens)
        if has_types and per_token(batch, name, pack_tokens).any():
            self._warn(
                f"the packs have the column {name!r}, which the model will not get; add it to "
                "extra_columns, or drop it"
            )

    @staticmethod
    def _labels_obey(batch: pa.Table, pack_tokens: np.ndarray, masks: list[str]) -> bool:
        if not all(is_per_token(batch, name, pack_tokens) for name in (LABELS, *masks)):
            return False
        scored = per_token(batch, LABELS, pack_tokens) != IGNORED
        return all(per_token(batch, name, pack_tokens)[scored].all() for name in masks)

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned |= {text}
            warnings.warn(text, stacklevel=4)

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

    def _isolation(
        self, starts: np.ndarray, positions: np.ndarray, shape: tuple[int, int]
    ) -> dict[str, Any]:
        """What keeps the sequences apart."""
        # A segment is a sequence with its filler, or all the padding of a row.
        edges = np.unique(np.r_[starts, starts + positions, np.arange(shape[0] + 1) * shape[1]])
        segments = np.diff(edges)
        cumulative = torch.from_numpy(edges.astype(np.int32))
        position_ids = torch.from_numpy(ranges(0 * segments, segments).reshape(shape))
        longest = int(segments.max(initial=0))
        scalar: Any = (lambda value: value) if self.plain_scalars else torch.tensor
        values = {
            POSITION_IDS: position_ids,
            # Transformers finds the sequences in `position_ids` only while it keeps no cache,
            "use_cache": scalar(False),
            # and under FlashAttention only in a single row, unless it is given their bounds.
            "cu_seq_lens_q": cumulative,
            "cu_seq_lens_k": cumulative,
            "max_length_q": scalar(longest),
            "max_length_k": scalar(longest),
        }
        if self.seq_idx:
            values["seq_idx"] = segment_ids(position_ids).int()
        return values
