"""The dealing rule: which shard gets which row.

Rows are named by their place in the stream, so every run of rows is a `range`. Each shard has a
queue of *pending* rows and a *load*, the count of all rows dealt to it. A block goes whole to the
shard with the smallest load. Rows are released only up to the *level*, a count that every load has
reached, so all shards have always been released the same number of rows. Rows above the level can
still move to another shard, which is how the end of the stream is evened out.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..._common.runs import ceil_div
from ..errors import SplitError, StateError
from .history import History
from .layout import Layout
from .position import Position, pop_rows


class Deal(NamedTuple):
    """Rows of the stream that a shard is to read, for good. They are repeats if `padding`."""

    shard: int
    rows: range
    padding: bool = False


class Dealer:
    """Deals one epoch: block sizes go in, final deals come out, in each shard's reading order.

    >>> dealer = Dealer(Layout(shards=2))
    >>> [deal.rows for deal in dealer.add(4) + dealer.add(5) + dealer.even_out()]
    [range(0, 2), range(2, 4), range(4, 6), range(6, 8)]

    `start` is where a resumed epoch goes on; its blocks are added from `first_row` on.
    `homes` pairs shards with nodes. Blocks are cut until every shard has `first_batch` rows. An
    interleaved layout comes as `Lanes.merged`.
    """

    def __init__(
        self,
        layout: Layout,
        start: Position | None = None,
        homes: Iterable[tuple[int, str]] = (),
        first_batch: int = 1,
        history: History | None = None,
        first_row: int = 0,
    ) -> None:
        self.layout = layout
        self.start = start = start or Position(layout)
        self.earlier, self.level = start.consumed_under(layout)
        self.seen = self._first_row = first_row
        self.dropped = self.padded = 0
        self.limit: int | None = None
        self._most_rows: int | None = None  # Of the stream, over all shards.
        if layout.fixed_rows is not None:
            rest = max(0, layout.fixed_rows - self.earlier)
            self.limit = layout.share(rest)
            self._most_rows = layout.shards * self.limit
            if layout.epoch_rows is not None:
                self._most_rows = min(self._most_rows, rest)

        self._first_batch = ceil_div(first_batch, layout.multiple_of) * layout.multiple_of
        self.first_level = self.level
        self._frontier = start.frontier  # No row from here on has been dealt.
        self._blocks = 0
        self._tail: deque[int] = deque()  # Where the last blocks start: padding repeats their rows.
        self._pending: list[list[range]] = [[] for _ in range(layout.shards)]
        self._loads = [self.level] * layout.shards
        self._total, self._lowest = sum(self._loads), self.level
        self._heaps: dict[str | None, list[tuple[int, int]]] = defaultdict(list)
        for shard, node in sorted(set(homes)):
            self._heaps[node].append((0, shard))
        self._heaps[None] = [(0, shard) for shard in range(layout.shards)]

        self._history = history
        if history:
            history.open(layout, self.earlier, self.level, start.frontier)
        if start.layout == layout:
            for shard, queue in enumerate(start.pending):
                for rows in queue:
                    self._assign(shard, rows)
            self._lowest = min(self._loads)
        else:
            for rows in sorted(start.unread, key=lambda rows: rows.start):
                self._deal(rows)

    @property
    def full(self) -> bool:
        """Whether an epoch of fixed length needs no further block."""
        return self._room() == 0 and self.seen >= self.start.frontier

    def add(self, size: int, node: str | None = None, slack: float = 0) -> list[Deal]:
        """Deal the next block. A shard on `node` gets it unless it leads by over `slack` rows."""
        if not size:
            return []
        self._tail.append(self.seen)
        self.seen += size
        self._blocks += 1
        most_padding = self.layout.shards * self.layout.multiple_of
        while len(self._tail) > 1 and self.seen - self._tail[1] >= most_padding:
            self._tail.popleft()
        if self.seen < self.start.frontier:
            return []

        if rows := range(self._frontier, self.seen)[: self._room()]:
            self._frontier = rows.stop
            if self._history:
                self._history.block(self._lowest, rows.stop)
            self._deal(rows, node, slack)

        level = self._lowest // self.layout.multiple_of * self.layout.multiple_of
        level = level if self.limit is None else min(level, self.limit)
        # A release visits every shard, so it waits until it is worth half an average block each.
        eager = self.layout.interleave or self.level < self.first_level + self._first_batch
        half_a_block = (self.seen - self._first_row) / self._blocks / 2
        if level - self.level < (1 if eager else half_a_block):
            return []
        count, self.level = level - self.level, level
        return [
            Deal(shard, rows)
            for shard, queue in enumerate(self._pending)
            for rows in pop_rows(queue, count)
        ]

    def even_out(self) -> list[Deal]:
        """End the stream: give all shards the same count, drop the remainder, release the rest."""
        shards = self.layout.shards
        quota = self.layout.share(self._total)
        # Under a `global_batch` a short stream ends early, or whole steps would be padding.
        if self.limit is not None and not self.layout.global_batch:
            quota = self.limit
        real = min(self._total, shards * quota)
        if self.seen < self.start.frontier:
            raise StateError(
                f"the stream differs from the saved one: it ended after {self.seen:,} rows, "
                f"and the saved one had at least {self.start.frontier:,}"
            )
        if real < shards * quota and not (self.layout.pads and self.padding_pool):
            raise too_short(self.layout, self.seen)

        self._targets = targets = [
            real // shards + (shard < real % shards) for shard in range(shards)
        ]
        spare: list[range] = []
        for shard, queue in enumerate(self._pending):
            self._pending[shard] = pop_rows(queue, targets[shard] - self.level)
            spare += queue
        for queue, load, target in zip(self._pending, self._loads, targets, strict=True):
            queue += pop_rows(spare, target - load)
        if self._history:
            self._history.close(self._lowest, self.level, self._pending, spare)

        deals = [Deal(shard, rows) for shard, queue in enumerate(self._pending) for rows in queue]
        self._pending = [[] for _ in range(shards)]
        self.level = quota
        self.dropped = self._total - real + self.seen - self._frontier
        self.padded = shards * quota - real
        return deals

    @property
    def padding_pool(self) -> range:
        """The rows that padding repeats: those of the last blocks."""
        end = min(self.seen, self._frontier)
        return range(self._tail[0] if self._tail else end, end)

    def padding(self, shard: int) -> Iterator[Deal]:
        """The repeats that fill up a shard after `even_out`. There can be any number of them.

        Each slot repeats a row chosen by the slot alone, so a resumed epoch picks the same.
        """
        load, pool, shards = self._targets[shard], self.padding_pool, self.layout.shards
        while load < self.level:
            slot = self.earlier + load * shards + shard
            rows = pool[slot % len(pool) :: shards][: self.level - load]
            yield Deal(shard, rows, padding=True)
            load += len(rows)

    def held(self) -> Iterator[range]:
        """The rows that a later deal may name. Blocks outside them can go."""
        for queue in self._pending:
            yield from queue
        if self.layout.pads and self.padding_pool:
            yield self.padding_pool

    def _room(self) -> int | None:
        return None if self._most_rows is None else max(0, self._most_rows - self._total)

    def _deal(self, rows: range, node: str | None = None, slack: float = 0) -> None:
        shards, lowest = self.layout.shards, self._lowest
        if lowest < self._first_batch:  # Cut the first block, so that all shards start after it.
            while rows:
                shard = self._lightest()
                size = max(len(rows) // shards, self._first_batch - self._loads[shard], 1)
                self._assign(shard, rows[:size])
                rows, shards = rows[size:], max(1, shards - 1)
        else:
            shard = self._lightest(node if node in self._heaps else None)
            self._assign(shard if self._loads[shard] - lowest <= slack else self._lightest(), rows)
        self._lowest = self._loads[self._lightest()]

    def _assign(self, shard: int, rows: range) -> None:
        if self._history:
            self._history.dealt(shard, self._loads[shard], rows)
        self._pending[shard].append(rows)
        self._loads[shard] += len(rows)
        self._total += len(rows)

    def _lightest(self, node: str | None = None) -> int:
        """The shard with the smallest load. Loads only grow, so entries are renewed at the top."""
        heap = self._heaps[node]
        while heap[0][0] != self._loads[shard := heap[0][1]]:
            heapq.heapreplace(heap, (self._loads[shard], shard))
        return shard


def too_short(layout: Layout, rows: int) -> SplitError:
    return SplitError(
        f"the stream has {rows:,} rows, too few for {layout}; "
        + ('lower it, or pass remainder="pad"' if rows else "there is no row to repeat either")
    )
