"""Turns a table of packs into the tensors that a language model takes."""

import copy
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from ray.data.collate_fn import ArrowBatchCollateFn

from .._common.checks import check_fields, column_names, true_or_false, whole_number
from .._common.names import ATTENTION_MASK, GROUP_SIZES, IGNORED, LABELS, POSITION_IDS
from .._common.scalars import WithAside
from .._common.tokenizers import holds_pairs
from .checking.verdict import choose
from .collating.attention import MaskForm, bounds_of, for_shared_prefixes
from .collating.choice import MEDIA_INPUTS
from .collating.columns import is_per_token, per_sequence, per_token
from .collating.layout import Grid, PackedSequences
from .collating.rope import GRIDS, RopeIndex
from .collating.scoring import Scoring, Streak
from .labels import PAIRS, UNSHIFTED, marked
from .masks import Visibility, segment_ids
from .scores import shows_its_sequences


@dataclass
class PackedCollator(ArrowBatchCollateFn):
    """A `collate_fn` for packs. `model(**batch)` gives the loss of the sequences run one by one.

    A Transformers model needs `for_model`. The defaults are for a causal model of your own.

    >>> packs = pa.table({"input_ids": [[5, 6, 7, 8, 9]], "seq_lengths": [[3, 2]]})
    >>> batch = PackedCollator(pad_to=7)(packs)
    >>> batch["position_ids"].tolist(), batch["labels"].tolist()
    ([[0, 1, 2, 0, 1, 0, 1]], [[-100, 6, 7, -100, 9, -100, -100]])

    Args:
        pad_token_id: Fills the padding. It may be a real token too: labels go by position.
        pad_to: The width of every row. By default, that of the batch's longest.
        flatten: Lay all packs end to end in one row, so that there is no padding.
        column: The column of token ids. It becomes `input_ids`.
        mask_column: A per-token column that is 0 or false where a token is not in the loss,
            or a list of them. By default, the known masks that the packs have.
        padding_column: A boolean column of your own that keeps whole packs out of the loss. The
            splitter's padding rows need none.
        extra_columns: Per-token columns to add to the batch, padded with zeros.
        sequence_columns: Per-sequence columns to add, in the order of the sequences. Entries that
            are arrays, such as a row's `pixel_values`, are concatenated along their first axis.
        unpack: One sequence a row, padded, with an `attention_mask`. It suits any model.
        seq_starts: Add where each sequence starts, for `sequence_logprobs`. By default for
            packs of groups, and wherever a batch would not show that otherwise.
        seq_idx: Add each token's sequence number, for convolution and state-space kernels.
        plain_scalars: Give `use_cache` and `max_length_*` as Python values, which is faster.
        causal: False for an encoder: add a mask that looks both ways, and keep each sequence's
            first label.
        mrope: The config of a Qwen vision model, which takes positions on three axes.
        pad_to_multiple_of: Round the width of the rows up to a multiple of this.
        optional_columns: Inputs of the model that are added to the batch if the packs have them.
        mask_form: The kind of mask that the model takes, with its windows. `for_model` sets it,
            and those below.
        max_positions: Padding gets no position from this one on, unless a real token has it.
        loss_marks: How the model's loss differs from a sum over `num_items_in_batch`.
        longest_sequence: A longer one is refused, because it would change the rotary positions of
            the others in its batch. Pass `None` to `for_model` to accept that.
        with_positions: Under `unpack`, add `position_ids` all the same.
        aside_columns: Entries that the batch has, but that `model(**batch)` does not pass on.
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
    max_positions: int | None = None
    loss_marks: frozenset[str] = frozenset()
    longest_sequence: int | None = None
    with_positions: bool = False
    aside_columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        whole_number("pad_token_id", self.pad_token_id, least=0)
        check_fields(self, whole_number, "pad_to", "pad_to_multiple_of", "max_positions")
        check_fields(self, column_names, "extra_columns", "sequence_columns", "optional_columns")
        check_fields(self, true_or_false, "seq_idx", "plain_scalars", "causal")
        self._rope_index = None if self.mrope is None else RopeIndex(self.mrope)
        self._streak: Streak | None = Streak("batches")
        if self.unpack and self.flatten:
            raise ValueError(
                "unpack=True gives each sequence its own row, and flatten=True puts all "
                "sequences into one row; pick one"
            )

    @classmethod
    def for_model(cls, model: Any, **options: Any) -> "PackedCollator":
        """The collator that gives this model the loss of its sequences run one by one.

        The model is run on tiny packs, as by `check_isolation`, and gets the first layout that
        passes. If none does, each sequence gets a row of its own, and a warning says why. The
        collator keeps no reference to the model.

        Args:
            model: A torch model, also a wrapped one, or a Transformers config. If it is sharded,
                every rank must make this call. A config cannot be run, so it is judged by its
                family alone.
            **options: Any of the collator's. They override the choice.
        """
        return choose(cls, model, options, may_run=True).collator

    def for_probes(self, **changes: Any) -> "PackedCollator":
        """A copy with the same layout, for the check's packs, which have only tokens and labels."""
        other = self.for_steps()
        plain = {"column": "input_ids", "extra_columns": (), "sequence_columns": ()}
        unset = "pad_to", "pad_to_multiple_of", "mask_column", "padding_column", "longest_sequence"
        vars(other).update(plain | dict.fromkeys(unset) | changes)
        return other

    def for_steps(self) -> "PackedCollator":
        """A copy for a caller that itself refuses data with no target, by whole steps.

        How many batches in a row have none would depend on the batch size and on the rank.
        """
        other = copy.copy(self)
        other._streak = None
        return other

    def __call__(self, batch: pa.Table) -> dict[str, Any]:  # type: ignore[override]
        if not isinstance(batch, pa.Table):
            raise TypeError(f"PackedCollator takes a pyarrow.Table, got {type(batch).__name__}")
        sequences = PackedSequences.of(batch).without_padding(batch)
        if POSITION_IDS in batch.column_names and POSITION_IDS not in self.extra_columns:
            sequences = sequences.cut_at_restarts(batch)
        self._check_lengths(sequences)
        row = "the flattened batch" if self.flatten else "a sequence" if self.unpack else "a pack"
        grid = Grid.of(sequences, row, self.pad_to, self.pad_to_multiple_of, self.max_positions)

        by_token, by_sequence = self._other_columns(batch, sequences.pack_tokens)
        tokens = sequences.values(batch, self.column).astype(np.int64)
        own = {name: per_sequence(batch, name) for name in by_sequence}
        values: dict[str, Any] = {"input_ids": grid.spread(tokens, self.pad_token_id)}
        values |= self._attention(grid)
        if self._rope_index:
            axes = grid.spread(self._rope_index(tokens, sequences.lengths, own), 0).permute(2, 0, 1)
            # The first of four axes is the one from which the model builds its mask.
            text = [] if self.unpack else [values[POSITION_IDS][None]]
            values[POSITION_IDS] = torch.cat([*text, axes])
        values[LABELS] = grid.spread(self._labels(batch, sequences, tokens), IGNORED)
        if sequences.shared is not None or self._wants_starts(batch, values, grid):
            values["seq_starts"] = torch.from_numpy(grid.starts)
        marks = self.loss_marks | ({PAIRS} if holds_pairs(batch.schema, self.column) else set())
        values[LABELS] = marked(values[LABELS], marks if self.causal else marks | {UNSHIFTED})
        for name in by_token:
            values[name] = grid.spread(sequences.values(batch, name), 0)
        aside = frozenset(self.aside_columns) & {*own, *by_token}
        return WithAside(values | own, aside) if aside else values | own

    def _check_lengths(self, sequences: PackedSequences) -> None:
        shared = 0 if sequences.shared is None else sequences.shared
        longest = int((sequences.lengths + shared).max(initial=0))
        if self.longest_sequence and longest > self.longest_sequence:
            raise ValueError(
                f"a sequence has {longest:,} tokens. Beyond {self.longest_sequence:,}, this model "
                "switches its rotary positions for the whole batch, so the loss of shorter "
                "sequences would depend on the batch size. Pack with a max_length of at most "
                f"{self.longest_sequence:,}. If every row has such a long sequence, or you accept "
                "this, use PackedCollator.for_model(model, longest_sequence=None)"
            )

    def _wants_starts(self, packs: pa.Table, values: dict[str, Any], grid: Grid) -> bool:
        if self.seq_starts is not None or self.unpack:
            return bool(self.seq_starts)
        is_real = np.isin(grid.edges[:-1], grid.starts)
        return GROUP_SIZES in packs.column_names or not shows_its_sequences(values, is_real)

    def _attention(self, grid: Grid) -> dict[str, Any]:
        """The entries that keep the sequences apart."""
        if grid.sequences.shared is not None:
            if self.unpack or self.seq_idx or self.mrope or not (self.causal and self.mask_form):
                raise ValueError(
                    "the packs come from share_prefix=True, which this collator cannot honour. "
                    "They need PackedCollator.for_model(model), and a causal text model with "
                    "only eager attention, SDPA or FlexAttention. For any other model, pack "
                    "without share_prefix"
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
        real = grid.spread(np.ones(grid.sequences.lengths.sum(), np.int64), 0)
        if self.unpack:
            limit = grid.limit or grid.shape[1]
            if not (self.with_positions or (grid.shape[1] > limit and self.causal)):
                return {ATTENTION_MASK: real}
            positions = torch.arange(grid.shape[1]).clamp(max=limit - 1)
            return {ATTENTION_MASK: real, POSITION_IDS: positions.repeat(len(real), 1)}
        visible = Visibility.within_segments(values[POSITION_IDS], causal=False, real=real)
        return values | {ATTENTION_MASK: (self.mask_form or MaskForm()).mask(visible)}

    def _labels(
        self, packs: pa.Table, sequences: PackedSequences, tokens: np.ndarray
    ) -> np.ndarray:
        used = frozenset([*self.extra_columns, *self.sequence_columns])
        scoring = Scoring(self.causal, self.mask_column, self.padding_column, used)
        labels = scoring.labels(packs, sequences, tokens)
        repeats = scoring.repeats(packs)
        labels[np.repeat(np.repeat(repeats, np.diff(sequences.bounds)), sequences.lengths)] = (
            IGNORED
        )
        if self._streak and not repeats.all():
            has_target = bool((labels != IGNORED).any()) or LABELS in used
            self._streak.count(has_target, scoring.sources(packs) or "their lengths")
        return labels

    def _other_columns(
        self, packs: pa.Table, pack_tokens: np.ndarray
    ) -> tuple[list[str], list[str]]:
        """The per-token and per-sequence columns to add. No input of a model may be left out."""
        by_token = list(self.extra_columns)
        by_sequence = list(self.sequence_columns)
        for name in self.optional_columns:
            if name in packs.column_names and name not in (*by_token, *by_sequence):
                (by_token if is_per_token(packs, name, pack_tokens) else by_sequence).append(name)
        unused = set(packs.column_names) - {*by_token, *by_sequence}
        if inputs := [name for name in MEDIA_INPUTS if name in unused]:
            raise ValueError(
                f"the packs have the columns {inputs}, which the model will not get; add them to "
                "sequence_columns, or drop them"
            )
        is_own = POSITION_IDS in by_token or self.unpack
        if self.mrope is None and not is_own and set(GRIDS) & set(by_sequence):
            raise ValueError(
                "a model that takes image grids places its patches on three axes, but the batch's "
                "positions have one; pass mrope=model.config"
            )
        name = "token_type_ids"
        has_types = name in unused and is_per_token(packs, name, pack_tokens)
        if has_types and per_token(packs, name, pack_tokens).any():
            raise ValueError(
                f"the packs have the column {name!r}, which the model will not get; add it to "
                "extra_columns, or drop it"
            )
        return by_token, by_sequence
