"""Decides which tokens of a batch are in the loss, or *scored*, and which labels they have."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..._common.arrow import is_mask
from ..._common.names import ATTENTION_MASK, IGNORED, LABELS, LOSS_MASKS, WEIGHT_ENDINGS
from ..._common.repeats import repeats_in
from ..._common.runs import offsets_of, sums_of
from ...packing.arrow.columns import check_present
from .columns import is_per_token
from .layout import PackedSequences

_OTHER_MASKS = (ATTENTION_MASK, "special_tokens_mask")  # They do not say what is scored.
_LONGEST_STREAK = 5  # Or half as many as have had a target, if that is more.


@dataclass
class Streak:
    """Refuses data in which many batches or steps in a row have no token in the loss."""

    unit: str
    scored: int = 0
    empty: int = 0  # Since the last one that had a target.

    def count(self, has_target: bool, suspects: object) -> None:
        self.scored += has_target
        self.empty = 0 if has_target else self.empty + 1
        if self.empty >= max(_LONGEST_STREAK, self.scored // 2):
            raise ValueError(
                f"{self.empty} {self.unit} in a row have no token in the loss, so the model "
                f"learns nothing from them; look at {suspects}. A chat template with no "
                "generation tags gives a mask of zeros, and truncation can cut off every answer"
            )


@dataclass(frozen=True)
class Scoring:
    """Makes labels by the collator's options of these names."""

    causal: bool
    mask_column: str | Sequence[str] | None
    padding_column: str | None
    used: frozenset[str]  # The columns that the batch has as they are.

    def sources(self, packs: pa.Table) -> list[str]:
        """The columns that say what is scored."""
        return [LABELS] * self._has_labels(packs) + self._masks(packs)

    def labels(self, packs: pa.Table, sequences: PackedSequences, tokens: np.ndarray) -> np.ndarray:
        """A label for each real token, also in packs that are repeats."""
        has_labels = self._has_labels(packs)
        firsts = offsets_of(sequences.lengths)[:-1]
        labels = (sequences.values(packs, LABELS) if has_labels else tokens).astype(np.int64)
        if has_labels and self.causal:
            _check_unshifted(labels, tokens, firsts, sequences.bounds)
        self._check_other_masks(packs, sequences)
        hides = [ATTENTION_MASK] * is_per_token(packs, ATTENTION_MASK, sequences.pack_tokens)
        for name in self._masks(packs) + hides:
            values = sequences.values(packs, name)
            is_weighted = values.dtype.kind == "f" and not np.isin(values, (0, 1)).all()
            if is_weighted and name not in self.used:
                raise ValueError(_weights_refused(name))
            labels[values == 0] = IGNORED

        shared = sequences.shared
        if shared is not None and (labels[firsts[shared > 0]] != IGNORED).any():
            raise ValueError(
                "the packs share prefixes that a mask kept out of the loss, but this collator "
                "would put them into the loss. Pass the mask that pack() went by as mask_column. "
                f"It is one of {LOSS_MASKS}"
            )
        if self.causal:
            labels[firsts] = IGNORED  # Or the sequence before would predict them.
        elif LABELS not in packs.column_names:
            raise ValueError(
                "the packs have no 'labels', so each token would be its own label, which an "
                "encoder can see. Mask some tokens before pack(), and give 'labels' their ids and "
                f"{IGNORED} elsewhere"
            )
        return labels

    def repeats(self, packs: pa.Table) -> np.ndarray:
        """For each pack, whether it is there only to fill up the split."""
        if self.padding_column in (None, "auto"):
            return repeats_in(packs)
        check_present(packs.column_names, str(self.padding_column))
        return packs[self.padding_column].to_numpy().astype(bool)

    def _has_labels(self, packs: pa.Table) -> bool:
        return LABELS in packs.column_names and LABELS not in self.used

    def _masks(self, packs: pa.Table) -> list[str]:
        if self.mask_column is None:
            return [name for name in LOSS_MASKS if name in packs.column_names]
        return [self.mask_column] if isinstance(self.mask_column, str) else list(self.mask_column)

    def _check_other_masks(self, packs: pa.Table, sequences: PackedSequences) -> None:
        known = (*LOSS_MASKS, *_OTHER_MASKS, *self.used)
        names = () if self.mask_column is not None else packs.column_names
        for name in (name for name in names if name not in known):
            is_weight = name.lower().endswith(WEIGHT_ENDINGS)
            is_suspect = is_weight or is_mask(name)
            if not (is_suspect and is_per_token(packs, name, sequences.pack_tokens)):
                continue
            values = sequences.values(packs, name)
            is_per_sequence = len(values) == len(sequences.lengths)  # Each has one token.
            if is_weight and not is_per_sequence and not np.isin(values, (0, 1)).all():
                raise ValueError(_weights_refused(name))
            if not values.all():
                raise ValueError(
                    f"the packs have the mask {name!r}. If the tokens that it rules out must stay "
                    f"out of the loss, pass mask_column={[*self._masks(packs), name]}. If it "
                    f"means something else, pass mask_column={self._masks(packs)}"
                )


def _weights_refused(name: str) -> str:
    return (
        f"the packs have the column {name!r}, which gives tokens other weights than 0 and 1, but a "
        f"model's loss counts each token once or not at all. Pass extra_columns=[{name!r}], and "
        "apply them in a loss of your own. If they do not matter, drop the column"
    )


def _check_unshifted(
    labels: np.ndarray, tokens: np.ndarray, firsts: np.ndarray, bounds: np.ndarray
) -> None:
    """Refuse a sequence whose labels are its next tokens, since the model shifts them itself."""
    is_scored = labels != IGNORED
    is_other = is_scored & (labels != tokens)
    if not is_other.any():
        return
    is_scored[firsts[1:] - 1] = is_scored[-1] = False  # A last token has no next one.
    is_next = is_scored & (labels == np.roll(tokens, -1))
    scored, nexts, others = (
        np.add.reduceat(f, firsts) for f in (is_scored, is_next, is_other & is_next)
    )
    fits = (scored == nexts) & (others > 0)
    # One label may fit by chance, unless its whole pack agrees. The batch must not matter.
    per_pack = np.diff(bounds)
    has_misfit = np.repeat(sums_of(scored != nexts, per_pack) > 0, per_pack)
    if (fits & ((scored > 1) | ~has_misfit)).any():
        raise ValueError(
            "the labels are shifted already: each is the token after its own, and the model would "
            f"shift them again. Move them back before pack(), as in [{IGNORED}, *labels[:-1]]"
        )
