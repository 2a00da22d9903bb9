"""Says which pieces one chunk holds: a *stretch*, or run of consecutive pieces, of each source."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..formats.base import Wanted
from ..index.pieces import Cut, Piece, files_behind
from .line import Parts, Remnant


class Stretch(NamedTuple):
    """The pieces that one chunk takes from one source."""

    name: str
    schema: pa.Schema  # Of its files.
    pieces: list[Piece]
    counts_tokens: bool = False
    span: tuple[int, int] = (0, 0)  # Where they lie on its line.
    remnant: Remnant | None = None  # If a remix has left only some of the pieces' rows unread.
    cut: Cut | None = None  # Which of those the chunk takes.

    def rows_among(self, count: int) -> np.ndarray:
        """Which to take of the `count` rows that the pieces give after a transform."""
        if not (self.remnant and self.cut):
            return np.arange(count)
        if count != self.remnant.rows:
            raise ValueError(
                f"some rows of source {self.name!r} that a remix left unread were "
                f"{self.remnant.rows:,}, and now come out as {count:,}. Use the saved job's "
                "transform, or pass remix=True to load_state_dict() to skip those rows"
            )
        return self.remnant.rows_in(self.cut)

    def parts_of(self, rows: np.ndarray, shift: int) -> Parts:
        """Which tokens to take of those `rows` that are only partly unread."""
        parts = self.remnant.parts if self.remnant else Parts.joined()
        return parts.where(np.isin(parts.rows, rows), shift)

    @property
    def is_local(self) -> bool:
        return self.pieces[0].known.file.is_local


class Chunk(NamedTuple):
    """All that a task needs to make one chunk: the pieces to read, and how to order their rows."""

    sources: list[Stretch]
    schemas: list[pa.Schema]  # Of all sources after the stages, also those with no piece here.
    key: int | None  # Of the rows' order. None keeps each source's.
    first_block: int  # Blocks between the very first and this one are not needed.
    sizing: Wanted  # As for `StretchReader`. It also has the rules of the order.
    passes: dict[str, float]  # How far each source has come at the chunk's end.
    kept: dict[str, str]  # See `Stage.kept`.
    packing: Mapping[str, Any] = {}  # The options of its ending, which a phase may have changed.

    @property
    def files(self) -> list[str]:
        return files_behind(piece for source in self.sources for piece in source.pieces)
