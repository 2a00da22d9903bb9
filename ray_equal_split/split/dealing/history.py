"""A record of how one epoch was dealt, from which the position after any step can be read.

Each block goes to the shard with the fewest rows. So once every shard has consumed `k` rows, the
blocks that have been begun are the first ones of the stream, and each shard has about one of them
unfinished. That is why a position is small, and why it does not depend on how far the dealer has
run ahead of the ranks.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import takewhile

from .layout import Layout
from .position import Position, pop_rows


class History:
    """The dealer reports each decision to it, and `position` then answers for any step."""

    def open(self, layout: Layout, earlier: int, level: int, frontier: int) -> None:
        self._layout, self._earlier, self._first_level = layout, earlier, level
        self._blocks = [(-1, frontier)]  # (lowest load before the block, its end)
        self._deals: list[list[tuple[int, range]]] = [[] for _ in range(layout.shards)]
        self._ending: tuple[int, int, list[list[range]]] | None = None

    def block(self, lowest: int, stop: int) -> None:
        self._blocks.append((lowest, stop))

    def dealt(self, shard: int, load: int, rows: range) -> None:
        if not self._layout.interleave:
            self._deals[shard].append((load, rows))

    def close(
        self, lowest: int, level: int, queues: Sequence[Iterable[range]], dropped: Iterable[range]
    ) -> None:
        """Record the evened-out `queues` above `level`. Steps beyond `lowest` depend on them."""
        ending = [list(queue) for queue in queues]
        ending[-1] += dropped  # Nobody consumes these, and another layout may have room for them.
        self._ending = lowest, level, ending

    def forget_before(self, rows: int) -> None:
        """Drop what only positions before `position(rows)` need."""
        level = self._first_level + rows
        needed = bisect_left(self._blocks, level, key=lambda block: block[0]) - 1
        del self._blocks[1:needed]  # The first entry says where the dealer began.
        for deals in self._deals:
            del deals[: max(0, bisect_right(deals, level, key=lambda deal: deal[0]) - 1)]

    def position(self, rows: int) -> Position:
        """The position after each shard has consumed `rows` rows since the dealer's start."""
        level = self._first_level + rows
        frontier = self._blocks[-1][1]
        pending: Iterable[tuple[range, ...]] = ()
        if self._layout.interleave:
            frontier = min(frontier, self._blocks[0][1] + rows)
        elif self._ending and level > self._ending[0]:
            _, base, queues = self._ending
            pending = (_rest(queue, level - base) for queue in queues)
        else:
            frontier = self._blocks[bisect_left(self._blocks, level, key=lambda b: b[0]) - 1][1]
            pending = (_unread(deals, level, frontier) for deals in self._deals)
        return Position(self._layout, level, self._earlier, frontier, tuple(pending))


def _unread(deals: list[tuple[int, range]], level: int, frontier: int) -> tuple[range, ...]:
    if not deals:
        return ()
    first = max(0, bisect_right(deals, level, key=lambda deal: deal[0]) - 1)
    later = (deals[i][1] for i in range(first, len(deals)))
    return _rest(takewhile(lambda rows: rows.start < frontier, later), level - deals[first][0])


def _rest(queue: Iterable[range], consumed: int) -> tuple[range, ...]:
    rest = list(queue)
    pop_rows(rest, consumed)
    return tuple(rest)
