"""A place inside an epoch, in terms of rows of the stream and never of blocks."""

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


def pop_rows(hand: list[range], count: int) -> list[range]:
    """Remove and return the first `count` rows of `hand`, or all if it has fewer."""
    whole = 0
    for rows in hand:
        if len(rows) > count:
            break
        count -= len(rows)
        whole += 1
    taken = hand[:whole]
    del hand[:whole]
    if hand and count > 0:
        taken.append(hand[0][:count])
        hand[0] = hand[0][count:]
    return taken
