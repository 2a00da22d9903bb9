"""Where the tokens of some packs lie in a batch."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from ..._common.arrow import lengths_of, values_of
from ..._common.names import ATTENTION_MASK, POSITION_IDS, SEQ_ALIGN, SEQ_LENGTHS, SEQ_SHARED
from ..._common.runs import offsets_of, ranges, sums_of
from .columns import is_per_token, per_token


class PackedSequences(NamedTuple):
    """The sequences of a table of packs, in order."""

    pack_tokens: np.ndarray  # How many tokens each pack stores.
    lengths: np.ndarray  # How many real tokens each sequence stores.
    sizes: np.ndarray  # The positions that each takes, with the filler of `align`.
    bounds: np.ndarray  # The first sequence of each pack, and then their number.
    shared: np.ndarray | None  # The tokens that each takes from the one before it.
    kept: np.ndarray | None = None  # For each stored token, whether it is real, unless all are.

    @classmethod
    def of(cls, packs: pa.Table) -> "PackedSequences":
        if SEQ_LENGTHS not in packs.column_names:
            raise ValueError(
                f"the batch has no column {SEQ_LENGTHS!r}, only {packs.column_names}; call pack() "
                "first, and keep the columns that it adds"
            )
        lengths = values_of(packs[SEQ_LENGTHS]).to_numpy().astype(np.int64)
        per_pack = lengths_of(packs[SEQ_LENGTHS])
        bounds = offsets_of(per_pack)
        align = packs[SEQ_ALIGN].to_numpy() if SEQ_ALIGN in packs.column_names else 1
        filler = -lengths % np.repeat(np.broadcast_to(align, len(packs)), per_pack)
        shared = None
        if SEQ_SHARED in packs.column_names:  # A pack from another source may have none.
            shared = np.zeros_like(lengths)
            has_it = np.repeat(packs[SEQ_SHARED].is_valid().to_numpy(), per_pack)
            shared[has_it] = values_of(packs[SEQ_SHARED]).to_numpy()
        return cls(sums_of(lengths, per_pack), lengths, lengths + filler, bounds, shared)

    def values(self, packs: pa.Table, name: str) -> np.ndarray:
        """A per-token column's value for each real token."""
        values = per_token(packs, name, self.pack_tokens)
        return values if self.kept is None else values[self.kept]

    def without_padding(self, packs: pa.Table) -> "PackedSequences":
        """Tokens whose `attention_mask` is 0 become filler, after a sequence's real ones."""
        if not is_per_token(packs, ATTENTION_MASK, self.pack_tokens):
            return self
        kept = self.values(packs, ATTENTION_MASK) != 0
        if kept.all():
            return self
        if self.shared is not None:
            raise ValueError("packs that share prefixes cannot hold padding; pack with unpad=True")
        firsts = offsets_of(self.lengths)[:-1]
        kept[firsts[sums_of(kept, self.lengths) == 0]] = True  # Each needs one token.
        return self._replace(lengths=sums_of(kept, self.lengths), kept=kept)

    def cut_at_restarts(self, packs: pa.Table) -> "PackedSequences":
        """A row whose own `position_ids` go back to 0 holds several sequences."""
        offsets, given = offsets_of(self.lengths), np.zeros(0)
        if is_flat := is_per_token(packs, POSITION_IDS, self.pack_tokens):
            given = self.values(packs, POSITION_IDS).astype(np.int64)
        edges = np.union1d(offsets, np.flatnonzero(given == 0))
        jumps = np.flatnonzero(np.diff(given) != 1) + 1
        if not (is_flat and np.isin(jumps, edges).all()):
            raise ValueError(
                f"the column {POSITION_IDS!r} does not just count each sequence's tokens from 0, "
                "so it differs from the positions that the collator makes; drop it, or name it "
                "in extra_columns to use it as it is"
            )
        if len(edges) > len(offsets) and self.shared is not None:
            raise ValueError(
                f"the column {POSITION_IDS!r} divides sequences that share a prefix; drop it, or "
                "pack without share_prefix"
            )
        first_pieces = np.searchsorted(edges, offsets)
        pieces = np.diff(edges)
        sizes = pieces.copy()
        sizes[first_pieces[1:] - 1] += self.sizes - self.lengths
        return self._replace(lengths=pieces, sizes=sizes, bounds=first_pieces[self.bounds])


@dataclass(frozen=True)
class Grid:
    """A batch of `shape`, in which each sequence has its start, with the rows laid end to end."""

    sequences: PackedSequences
    shape: tuple[int, int]
    starts: np.ndarray
    max_positions: int | None = None  # That padding may reach, unless a real token goes further.

    @classmethod
    def of(
        cls,
        sequences: PackedSequences,
        row: str,
        pad_to: int | None,
        multiple: int | None,
        max_positions: int | None,
    ) -> "Grid":
        """`row` says what one row holds: "a pack", "a sequence" or "the flattened batch"."""
        bounds = {
            "a pack": sequences.bounds,
            "a sequence": np.arange(len(sequences.lengths) + 1),
            "the flattened batch": sequences.bounds[[0, -1]],
        }[row]
        offsets = offsets_of(sequences.sizes)
        needed = int(np.diff(offsets[bounds]).max(initial=0))
        rows, width = len(bounds) - 1, pad_to or needed
        if needed > width:
            raise ValueError(f"{row} takes {needed:,} positions, more than pad_to={width}")
        width += -width % (multiple or 1)
        shifts = np.arange(rows) * width - offsets[bounds[:-1]]
        starts = offsets[:-1] + np.repeat(shifts, np.diff(bounds))
        return cls(sequences, (rows, width), starts, max_positions)

    def spread(self, values: np.ndarray, fill: int) -> torch.Tensor:
        """A tensor of the batch's shape, from a value for each token. The rest is `fill`."""
        out = np.full((self.shape[0] * self.shape[1], *values.shape[1:]), fill, values.dtype)
        out[self._places] = values
        return torch.from_numpy(out.reshape(*self.shape, *values.shape[1:]))

    @cached_property
    def _places(self) -> np.ndarray:
        return ranges(self.starts, self.sequences.lengths)

    @cached_property
    def edges(self) -> np.ndarray:
        """The bounds of the segments. One is a sequence with its filler, or a row's padding.

        Filler and padding begin a new one where their positions would pass the `limit`.
        """
        row_edges = np.arange(self.shape[0] + 1) * self.shape[1]
        edges = np.unique(np.r_[self.starts, self.starts + self.sequences.sizes, row_edges])
        if self.limit is None:
            return edges
        ends = edges[:-1] + self.limit - self._first_positions(edges)
        over = np.flatnonzero(ends < edges[1:])
        cuts = (np.arange(ends[segment], edges[segment + 1], self.limit) for segment in over)
        return np.sort(np.concatenate([edges, *cuts]))

    @cached_property
    def limit(self) -> int | None:
        """No position may be this high."""
        sequences = self.sequences
        longest = sequences.lengths + (0 if sequences.shared is None else sequences.shared)
        return self.max_positions and max(self.max_positions, int(longest.max(initial=0)))

    @cached_property
    def first_positions(self) -> np.ndarray:
        """The position of each segment's first token. It is 0 unless that goes on from a prefix."""
        return self._first_positions(self.edges)

    def _first_positions(self, edges: np.ndarray) -> np.ndarray:
        firsts = np.zeros(len(edges) - 1, np.int64)
        if self.sequences.shared is not None:
            firsts[edges.searchsorted(self.starts)] = self.sequences.shared
        return firsts

    def position_ids(self) -> torch.Tensor:
        positions = ranges(self.first_positions, np.diff(self.edges))
        return torch.from_numpy(positions.reshape(self.shape))
