"""Turns a table of packs into the tensors that a language model takes."""

import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from ray.data.collate_fn import ArrowBatchCollateFn

from .._common.checks import column_names, true_or_false, whole_number
from .._common.names import ATTENTION_MASK, GROUP_SIZES, IGNORED, LABELS, POSITION_IDS
from .._lazy import lazy_names
from .collating.attention import MaskForm, bounds_of, for_shared_prefixes
from .collating.choice import Choice
from .collating.columns import is_per_token, per_sequence, per_token
from .collating.layout import Grid, PackedSequences
from .collating.rope import GRIDS, RopeIndex
from .collating.scoring import Scoring
from .masks import Visibility, segment_ids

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

    `for_model` chooses the options that a model needs. The defaults suit most causal models.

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
        padding_column: The splitter's `padding_column`: packs marked in it are not scored. `"auto"`
            finds it.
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
        pad_to_multiple_of: Round the width of the rows up to a multiple of this.
        optional_columns: Inputs of the model that are added to the batch if the packs have them.
        mask_form: The kind of mask that the model takes, with its windows. `for_model` sets it.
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
    pad_to_multiple_of: int | None = None
    optional_columns: Sequence[str] = ()
    mask_form: MaskForm | None = None

    # These are no fields.
    _warned = frozenset[str]()
    _unscored_batches = 0
    _rope_index = None

    def __post_init__(self) -> None:
        whole_number("pad_token_id", self.pad_token_id, least=0)
        for name in ("pad_to", "pad_to_multiple_of"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        for name in ("extra_columns", "sequence_columns", "optional_columns"):
            column_names(name, getattr(self, name))
        for name in ("seq_idx", "plain_scalars", "causal"):
            true_or_false(name, getattr(self, name))
        self._rope_index = None if self.mrope is None else RopeIndex(self.mrope)
        if self.unpack and self.flatten:
            raise ValueError(
                "unpack=True gives each sequence a row, and flatten=True all one; pick one"
            )

    @classmethod
    def for_model(cls, model: Any, **options: Any) -> "PackedCollator":
        """The collator that gives this model the loss of its sequences run one by one.

        For a family that docs/feeding-a-model.md lists, the options follow from the config. Any
        other model is run on tiny packs, as by `check_isolation`, and gets the first layout that
        passes, or else a row for each sequence. The collator keeps no reference to the model.

        Args:
            model: A torch model, also a wrapped one, or a Transformers config. If it is sharded
                and of an unknown family, every rank must make this call.
            **options: Any of the collator's. They override the choice.
        """
        from .isolation import passes_check  # Which imports this module.

        chosen = Choice(model).options(lambda found: passes_check(model, cls(**found)))
        if chosen.get("unpack") and "unpack" not in options:  # No other layout is safe.
            options["flatten"] = False
        if options.get("unpack"):
            chosen["flatten"] = False
        return cls(**chosen | options)

    def __call__(self, batch: pa.Table) -> dict[str, Any]:  # type: ignore[override]
        if not isinstance(batch, pa.Table):
            raise TypeError(f"PackedCollator takes a pyarrow.Table, got {type(batch).__name__}")
        sequences = PackedSequences.of(batch)
        if POSITION_IDS in batch.column_names and POSITION_IDS not in self.extra_columns:
            sequences = sequences.cut_at_restarts(batch, self._warn)
        row = "the flattened batch" if self.flatten else "a sequence" if self.unpack else "a pack"
        grid = Grid.of(sequences, row, self.pad_to, self.pad_to_multiple_of)

        by_token, by_sequence = self._other_columns(batch, sequences.pack_tokens)
        tokens = per_token(batch, self.column, sequences.pack_tokens).astype(np.int64)
        own = {name: per_sequence(batch, name) for name in by_sequence}
        values: dict[str, Any] = {"input_ids": grid.spread(tokens, self.pad_token_id)}
        values |= self._attention(batch, grid)
        if self._rope_index:
            axes = grid.spread(self._rope_index(tokens, sequences.lengths, own), 0).permute(2, 0, 1)
            # The first of four axes is the one from which the model builds its mask.
            text = [] if self.unpack else [values[POSITION_IDS][None]]
            values[POSITION_IDS] = torch.cat([*text, axes])
        values[LABELS] = grid.spread(self._labels(batch, sequences, tokens), IGNORED)
        has_groups = GROUP_SIZES in batch.column_names and not self.unpack
        wants_starts = has_groups if self.seq_starts is None else self.seq_starts
        if wants_starts or sequences.shared is not None:
            values["seq_starts"] = torch.from_numpy(grid.starts)
        for name in by_token:
            values[name] = grid.spread(per_token(batch, name, sequences.pack_tokens), 0)
        return values | own

    def _attention(self, packs: pa.Table, grid: Grid) -> dict[str, Any]:
        """The entries that keep the sequences apart."""
        pack_tokens = grid.sequences.pack_tokens
        if grid.sequences.shared is not None:
            if self.unpack or self.seq_idx or self.mrope or not (self.causal and self.mask_form):
                raise ValueError(
                    "the packs come from share_prefix=True, which this collator cannot honour. "
                    "That takes PackedCollator.for_model(model), and a causal text model with only "
                    "eager attention, SDPA or FlexAttention; for any other, pack without it"
                )
            mask = for_shared_prefixes(grid, self.mask_form, self.plain_scalars)
            return {POSITION_IDS: grid.position_ids()} | mask

        values: dict[str, Any] = {}
        if not self.unpack:
            values = {POSITION_IDS: grid.position_ids()} | bounds_of(grid, self.plain_scalars)
            if self.seq_idx:
                values["seq_idx"] = segment_ids(values[POSITION_IDS]).int()
            if self.causal:
                return values
        is_real = np.ones(pack_tokens.sum(), np.int64)
        # An encoder's tokens could look ahead at padding within a sequence, so that is hidden too.
        if not self.causal and is_per_token(packs, ATTENTION_MASK, pack_tokens):
            is_real = (per_token(packs, ATTENTION_MASK, pack_tokens) != 0).astype(np.int64)
        real = grid.spread(is_real, 0)
        if self.unpack:
            return {ATTENTION_MASK: real}
        visible = Visibility.within_segments(values[POSITION_IDS], causal=False, real=real)
        return values | {ATTENTION_MASK: (self.mask_form or MaskForm()).mask(visible)}

    def _labels(
        self, packs: pa.Table, sequences: PackedSequences, tokens: np.ndarray
    ) -> np.ndarray:
        used = frozenset([*self.extra_columns, *self.sequence_columns])
        has_classes = LABELS in self.sequence_columns
        scoring = Scoring(
            self.causal, self.mask_column, self.padding_column, used, has_classes, self._warn
        )
        labels, repeats = scoring.labels(packs, sequences, tokens), scoring.repeats(packs)
        labels[np.repeat(repeats, sequences.pack_tokens)] = IGNORED
        if (labels != IGNORED).any() or has_classes:
            self._unscored_batches = 0
        elif not repeats.all():
            self._unscored_batches += 1
        if self._unscored_batches == _MOST_UNSCORED_BATCHES:
            self._warn(
                f"{_MOST_UNSCORED_BATCHES} batches in a row score no token, so the model learns "
                f"nothing from them; look at {scoring.sources(packs) or 'their lengths'}. A chat "
                "template with no generation tags gives a mask of zeros, and truncation can cut "
                "off every answer"
            )
        return labels

    def _other_columns(
        self, packs: pa.Table, pack_tokens: np.ndarray
    ) -> tuple[list[str], list[str]]:
        """The per-token and per-sequence columns to add. It warns of inputs that are left out."""
        by_token, by_sequence = list(self.extra_columns), list(self.sequence_columns)
        for name in self.optional_columns:
            if name in packs.column_names and name not in (*by_token, *by_sequence):
                (by_token if is_per_token(packs, name, pack_tokens) else by_sequence).append(name)
        unused = set(packs.column_names) - {*by_token, *by_sequence}
        if inputs := [name for name in _MODEL_INPUTS if name in unused]:
            self._warn(
                f"the packs have the columns {inputs}, which the model will not get; add them to "
                "sequence_columns, or drop them"
            )
        if self.mrope is None and not self.unpack and set(GRIDS) & set(by_sequence):
            self._warn(
                "a model that takes image grids places its patches on three axes, but the batch's "
                "positions have one; pass mrope=model.config"
            )
        name = "token_type_ids"
        has_types = name in unused and is_per_token(packs, name, pack_tokens)
        if has_types and per_token(packs, name, pack_tokens).any():
            self._warn(
                f"the packs have the column {name!r}, which the model will not get; add it to "
                "extra_columns, or drop it"
            )
        return by_token, by_sequence

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned |= {text}
            warnings.warn(text, stacklevel=4)
