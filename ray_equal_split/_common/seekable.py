"""The interface between the splitter and a corpus.

A corpus is a *seekable* stream: it can start at any of its chunks, without computing those before.
This file has all that the splitter knows of it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol


class ChunkSummary(NamedTuple):
    """What shows whether a chunk comes out the same."""

    rows: int  # That it shuffles. With one more or less, all its rows lie elsewhere.
    lengths: str  # A checksum of those rows' lengths.
    first_block: str  # A hash of its first block.


class BegunChunk(NamedTuple):
    """What a state holds of a chunk that has consumed rows. None is whatever it does not know."""

    number: int
    rows: int | None
    lengths: str | None
    first_block: str | None

    def fits(self, found: "BegunChunk") -> bool:
        return all(saved in (None, now) for saved, now in zip(self, found, strict=True))


class Consumed(NamedTuple):
    """Which rows of the begun chunks a state has consumed. Rows count from the epoch's start."""

    block: int  # Of the first of those chunks. The blocks before it are consumed.
    row: int  # That block's first.
    frontier: int  # Consumed are the rows before this one,
    pending: list[range]  # except these.
    step_rows: int  # The fewest that all ranks together take in a step.


class Change(NamedTuple):
    """What a phase of a run changes of a stream. None is whatever stays as it is."""

    weights: Mapping[str, float] | None = None
    max_length: int | None = None


class Seekable(Protocol):
    """Each epoch is a sequence of chunks, and any chunk can be made without those before it.

    One task makes a chunk, as at most `blocks_per_chunk` blocks. Some may be empty.
    """

    @property
    def moves_on(self) -> bool:
        """Whether `resumed` goes on after the chunks that were begun, and not within them."""

    @property
    def warning(self) -> str:
        """What the user should know of the change that `resumed` made, if anything."""

    @property
    def is_holdout(self) -> bool: ...

    @property
    def blocks_per_chunk(self) -> int: ...

    @property
    def summarize(self) -> Callable[[Any], ChunkSummary]:
        """A small function of a chunk's first block."""

    def check(self) -> None:
        """Raise if it cannot run as it is."""

    def warm_up(self) -> None:
        """Have workers begin to load what the chunks' tasks will need. It does not wait."""

    def file_hashes(self) -> list[bytes]:
        """One for each file that it reads, in order."""

    def is_remixed(self, epoch: int) -> bool:
        """Whether the epoch began with another mixture than it ends with."""

    def count_chunks(self, epoch: int, first: int) -> int:
        """How many chunks the epoch has from chunk `first` on."""

    def chunks(self, epoch: int, first: int, block: int = 0) -> Iterator[Any]:
        """The input of each chunk's task, from chunk `first` on.

        Of that chunk, only its first block and those from number `block` on are given out.
        """

    def check_split(self, method: str, options: dict[str, Any]) -> None:
        """Raise if this method of Ray's, with these options, would put a row on both its sides."""

    def describe(self, epoch: int, first: int) -> dict[str, Any]:
        """As JSON, all that decides the stream from this chunk on."""

    def changed(self, change: Change, is_past: bool = False) -> "Seekable":
        """The stream with other options, for `resumed` to go on with. Raises if it takes none such.

        A change that `is_past` comes from a state, and was checked when it was made.
        """

    def advice_on_other_rows(self, saved: dict[str, Any]) -> str:
        """What to do if the chunks of the stream that `saved` describes come out otherwise."""

    def resumed(
        self,
        saved: dict[str, Any],
        epoch: int,
        begun: int,
        *,
        remix: bool,
        check: bool,
        chunks: Sequence[BegunChunk] = (),
        consumed: Consumed | None = None,
        is_phase: bool = False,
    ) -> "Seekable":
        """The stream that goes on from `saved`, of whose epoch `begun` chunks have been begun.

        `saved` is from `describe`, and only the stream itself looks into it. The `chunks` are the
        begun ones that a resume needs. The change of a phase takes effect at the very next row.
        Raises a `ValueError` that names the difference if there is none.
        """
