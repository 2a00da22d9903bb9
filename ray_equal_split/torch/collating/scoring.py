"""Which tokens of a batch are scored, and with which labels."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..._common.names import ATTENTION_MASK, IGNORED, LABELS, LOSS_MASKS, MARKS_REPEATS
from ..._common.runs import offsets_of
from ...packing.arrow.columns import check_present
from .columns import is_per_token, per_token
from .layout import PackedSequences

_PADDING_NAME = re.compile(r"(^|_)(pad|padded|padding|repeat|repeated|filler)($|_)", re.IGNORECASE)


@dataclass(frozen=True)
class Scoring:
    """Makes labels by the collator's options of these names."""

    causal: bool
    mask_column: str | Sequence[str] | None
    padding_column: str | None
    used: frozenset[str]  # The columns that the batch has as they are.
    has_class_labels: bool  # The column `labels` is per sequence, and takes the place of ours.
    warn: Callable[[str], None]

    def sources(self, packs: pa.Table) -> list[str]:
        """The columns that the user has given to say what is scored."""
        masks = [self.mask_column] if isinstance(self.mask_column, str) else self.mask_column
        return [LABELS] * self._has_labels(packs) + list(masks or ())

    def labels(self, packs: pa.Table, sequences: PackedSequences, tokens: np.ndarray) -> np.ndarray:
        """A label for each stored token, also in packs that are repeats."""
        pack_tokens, firsts = sequences.pack_tokens, offsets_of(sequences.lengths)[:-1]
        has_labels = self._has_labels(packs)
        labels = (per_token(packs, LABELS, pack_tokens) if has_labels else tokens).astype(np.int64)
        self._check_unused_masks(packs, pack_tokens)
        masks = self.sources(packs)[has_labels:]
        for name in masks + [ATTENTION_MASK] * is_per_token(packs, ATTENTION_MASK, pack_tokens):
            labels[per_token(packs, name, pack_tokens) == 0] = IGNORED

        if (shared := sequences.shared) is not None and (
            labels[firsts[shared > 0]] != IGNORED
        ).any():
            raise ValueError(
                "the packs share prefixes that were not to be scored, and this collator scores "
                f"them; name the mask that pack() went by, one of {LOSS_MASKS}, in mask_column"
            )
        if self.causal:
            labels[firsts] = IGNORED  # Or the sequence before would predict them.
        elif LABELS not in packs.column_names:
            self.warn(
                "the packs have no 'labels', so each token is its own label, which an encoder "
                "can see; add that column, or mask the batch's input_ids yourself"
            )
        return labels

    def repeats(self, packs: pa.Table) -> np.ndarray:
        """For each pack, whether it is there only to fill up the split."""
        name = (
            self._splitters_column(packs) if self.padding_column == "auto" else self.padding_column
        )
        if name is None:
            return np.zeros(len(packs), bool)
        check_present(packs.column_names, name)
        return packs[name].to_numpy().astype(bool)

    def _splitters_column(self, packs: pa.Table) -> str | None:
        """The splitter marks its column. A table that has lost the mark is judged by its names."""
        flags = [field for field in packs.schema if pa.types.is_boolean(field.type)]
        names = [field.name for field in flags if MARKS_REPEATS in (field.metadata or {})]
        if names:
            return names[0]
        names = [field.name for field in flags if _PADDING_NAME.search(field.name)]
        if len(names) > 1 or (len(flags) > 1 and not names):
            candidates = names or [field.name for field in flags]
            raise ValueError(
                f"any of {candidates} could mark padding; pass padding_column= or None"
            )
        if flags and not names:
            self.warn(
                f"the packs have the boolean column {flags[0].name!r}, which the splitter has not "
                "marked as its own, so every pack is scored; pass it as padding_column if it marks "
                "repeats, or else pass padding_column=None"
            )
        return names[0] if names else None

    def _has_labels(self, packs: pa.Table) -> bool:
        return LABELS in packs.column_names and not self.has_class_labels

    def _check_unused_masks(self, packs: pa.Table, pack_tokens: np.ndarray) -> None:
        masks = [
            name for name in LOSS_MASKS if name in packs.column_names and name not in self.used
        ]
        if masks and self.mask_column is None and not _labels_obey(packs, pack_tokens, masks):
            self.warn(
                f"the packs have the masks {masks}, but tokens that they rule out are scored; "
                f"pass mask_column={masks} to apply them, or mask_column=[] if that is intended"
            )


def _labels_obey(packs: pa.Table, pack_tokens: np.ndarray, masks: list[str]) -> bool:
    if not all(is_per_token(packs, name, pack_tokens) for name in (LABELS, *masks)):
        return False
    scored = per_token(packs, LABELS, pack_tokens) != IGNORED
    return all(per_token(packs, name, pack_tokens)[scored].all() for name in masks)
