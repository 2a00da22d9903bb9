"""A place inside an epoch, in terms of rows of the stream and never of blocks."""

from collections import deque
from dataclasses import dataclass

from .options import Layout


@dataclass(frozen=True)
class Position:
    """Consumed are all rows before `frontier`, except those in `pending`."""

    layout: Layout
    rows: int = 0  # Rows that each shard has consumed under this layout, padding included.
    earlier: int = 0  # Rows of the stream that were consumed under other layouts.
    frontier: int = 0
    pending: tuple[tuple[range, ...], ...] = ()  # For each shard, what it would read next.

    @property
    def stream_rows(self) -> int:
        return self.frontier - sum(len(rows) for hand in self.pending for rows in hand)


def pop_rows(hand: deque[range], count: int) -> list[range]:
    """Remove and return the first `count` rows of `hand`, or all if it has fewer."""
    taken = []
    while hand and count > 0:
        rows = hand.popleft()
        if len(rows) > count:
            hand.appendleft(rows[count:])
        taken.append(rows[:count])
        count -= len(rows)
    return taken
