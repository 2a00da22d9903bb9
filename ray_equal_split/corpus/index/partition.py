"""The index of one part of a source: its training rows, or its holdout."""

from dataclasses import dataclass

import numpy as np

from ..._common.runs import ranges
from ..formats.base import UNKNOWN, Unit
from ..options import CorpusOptions
from ..rules import NEWEST, Rules
from ..source import Source
from .holdout import held_before
from .pieces import Cut, Piece
from .source_index import SourceIndex, index_of


@dataclass(eq=False, repr=False, kw_only=True)
class PartIndex(SourceIndex):
    """Its `units` are the pieces that have rows of the part, each with the size of those rows.

    So the order, the mixture and the sample need know nothing of the other part, and the pieces
    that hold only its rows are never read.

    Attributes:
        whole: The index of both parts.
        origins: For each of `units`, the unit of `whole` that it lies in, and its place in that.
        is_mixed: For each of `units`, whether it has rows of the other part too.
    """

    whole: SourceIndex
    origins: np.ndarray
    is_mixed: np.ndarray
    is_holdout: bool

    def units_of(self, file: int) -> list[Unit]:
        return self.whole.units_of(file)

    def piece(self, unit: int, number: int, cut: Cut | None = None) -> Piece:
        held = self.held[int(self.file_of[unit])] if self.is_mixed[unit] else None
        whole_unit, place = self.origins[unit].tolist()
        return self.whole.piece(whole_unit, place, cut)._replace(
            held=held, is_holdout=self.is_holdout
        )


def index_part(
    name: str, source: Source, options: CorpusOptions, rules: Rules = NEWEST
) -> SourceIndex:
    """The index of the rows of a source that these options ask for. There may be none."""
    whole = index_of(name, source, options, rules)
    return _part_of(whole, options.part == "holdout") if options.holdout else whole


def _part_of(whole: SourceIndex, is_holdout: bool) -> PartIndex:
    counts = whole.units["pieces"]
    unit_of = np.repeat(np.arange(len(counts)), counts)
    piece = ranges(0 * counts, counts)
    units, file_of = whole.units[unit_of], whole.file_of[unit_of]

    # Each piece's first place in its file, and the one after its last. See `Reader.places`.
    by_bytes = np.array([known.reader.seeks_within_units for known in whole.files])[file_of]
    file_bytes = np.array([known.file.size for known in whole.files])[file_of]
    extent = np.where(by_bytes, file_bytes, units["rows"])
    starts, stops = (
        units["first_row"] + _share(extent, piece + n, units["pieces"]) for n in (0, 1)
    )
    held = np.zeros_like(starts)
    for file, runs in whole.held.items():
        own = slice(*file_of.searchsorted(np.array([file, file + 1], file_of.dtype)))
        held[own] = held_before(runs, stops[own]) - held_before(runs, starts[own])

    kept = held if is_holdout else stops - starts - held
    share = kept / np.maximum(1, extent)
    for name in ("nbytes", "tokens"):
        scaled = np.maximum(1, np.rint(units[name] * share))
        units[name] = np.where(units[name] == UNKNOWN, UNKNOWN, scaled)
    units["rows"], units["pieces"] = np.where(by_bytes, UNKNOWN, kept), 1
    chosen = kept > 0
    return PartIndex(
        *(whole.name, whole.paths, whole.schema, whole.files, units[chosen], file_of[chosen]),
        *(whole.first_rows, whole.held),
        whole=whole,
        origins=np.c_[unit_of, piece][chosen],
        is_mixed=(kept < stops - starts)[chosen],
        is_holdout=is_holdout,
    )


def _share(total: np.ndarray, part: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """`total * part // parts`, which could overflow."""
    return total // parts * part + total % parts * part // parts
