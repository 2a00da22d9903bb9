"""What the splitter needs to know of a stream that can start in the middle."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol


class Seekable(Protocol):
    """Each epoch is a sequence of chunks, and any chunk can be made without those before it.

    One task makes a chunk, and gives it out as at most `blocks_per_chunk` blocks of like size.
    """

    @property
    def blocks_per_chunk(self) -> int: ...

    @property
    def summarize(self) -> Callable[[Any], str]:
        """A small function from a block to a hash, which shows if a chunk comes out the same."""

    def file_hashes(self) -> list[bytes]:
        """One for each file that it reads, in order."""

    def count_chunks(self, epoch: int, first: int) -> int:
        """How many chunks the epoch has from chunk `first` on."""

    def chunks(self, epoch: int, first: int, block: int = 0) -> Iterator[Any]:
        """The input of each chunk's task, from chunk `first` on.

        Of that chunk, only its first block and those from number `block` on are given out.
        """

    def describe(self, epoch: int, first: int) -> dict[str, Any]:
        """As JSON, all that decides the stream from this chunk on."""

    def resumed(
        self, saved: dict[str, Any], epoch: int, begun: int, *, remix: bool, check: bool
    ) -> "Seekable":
        """The stream that goes on from `saved`, of whose epoch `begun` chunks have been begun.

        Raises a `ValueError` that names the difference if there is none.
        """
