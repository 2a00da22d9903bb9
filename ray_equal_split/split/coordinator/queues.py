"""Where blocks wait for their splits. A block stays alive while something here names it.

There are three kinds of queues with the same methods. `EqualQueues` deal whole blocks,
`LaneQueues` let the splits go through one stream side by side, and `SharedQueue` is for
`equal=False`.
"""

from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ..._ray import Block
from ..budget import MOST_SPANS, Budget
from ..dealing.dealer import Deal
from ..dealing.lanes import Lanes
from ..messages import Span
from .cutouts import cutouts_of
from .spans import DealtBlocks


class _Queue:
    """Spans that several splits read. Each split has a cursor, and a span goes when all pass it.

    Attributes:
        cursors: For each split, the number of the first span that it may still need.
        spans: By number. Each has the cutouts of the shards that need it, if it has been cut.
    """

    def __init__(self, splits: Iterable[int]) -> None:
        self.cursors = dict.fromkeys(splits, 0)
        self.spans: dict[int, tuple[Span, Mapping[int, Span]]] = {}
        self._at = Counter(self.cursors.values())  # How many cursors lie at each span.
        self.bytes_before = {0: 0}
        self.first = self.end = 0

    def add(self, span: Span, cutouts: Mapping[int, Span] | None = None) -> None:
        self.spans[self.end] = span, cutouts or {}
        self.bytes_before[self.end + 1] = self.bytes_before[self.end] + span.nbytes
        self.end += 1

    @property
    def nbytes(self) -> int:
        return self.bytes_before[self.end] - self.bytes_before[self.first]

    def backlog(self, split: int) -> int:
        return self.bytes_before[self.end] - self.bytes_before[self.cursors[split]]

    def move(self, split: int, to: int) -> None:
        at, self.cursors[split] = self.cursors[split], to
        self._at[to] += 1
        self._leave(at)

    def drop(self, split: int) -> None:
        self._leave(self.cursors.pop(split))

    def _leave(self, at: int) -> None:
        self._at[at] -= 1
        while self.first < self.end and not self._at[self.first]:
            del self.spans[self.first], self.bytes_before[self.first], self._at[self.first]
            self.first += 1


class EqualQueues:
    """A queue of spans for each shard, filled by the dealing rule.

    Attributes:
        taken: How many rows each split has been sent.
    """

    def __init__(self, blocks: DealtBlocks, shards: Mapping[int, int], budget: Budget) -> None:
        """`shards` has the shard of each split."""
        self._blocks, self._budget, self.taken = blocks, budget, Counter[int]()
        self._shards, by_shard = dict(shards), defaultdict(list)
        for split, shard in shards.items():
            by_shard[shard].append(split)
        self._queues = {shard: _Queue(splits) for shard, splits in by_shard.items()}
        self._padding: dict[int, Iterator[Deal]] = {}

    @property
    def backlog(self) -> dict[int, int]:
        """The queued bytes of each split."""
        return {split: self._queues[shard].backlog(split) for split, shard in self._shards.items()}

    @property
    def largest_backlog(self) -> int:
        return max((queue.nbytes for queue in self._queues.values()), default=0)

    def add(self, blocks: Iterable[Block], last: bool) -> bool:
        """Deal `blocks`, and say if that was the end of the epoch's rows."""
        deals, last = self._blocks.deal(blocks, last)
        if last:
            self._padding = {shard: self._blocks.dealer.padding(shard) for shard in self._queues}
        for deal in (deal for deal in deals if deal.shard in self._queues):
            self._enqueue(deal)
        if deals or last:
            self._blocks.forget_released()
        return last

    def _enqueue(self, deal: Deal) -> None:
        for span, _ in self._blocks.spans(deal):
            self._queues[deal.shard].add(span)

    def has(self, split: int) -> bool:
        """Padding is made only as it is read, since `rows_per_split` can ask for any amount."""
        shard = self._shards[split]
        queue, padding = self._queues[shard], self._padding.get(shard)
        if queue.cursors[split] == queue.end and padding and (deal := next(padding, None)):
            self._enqueue(deal)
        return queue.cursors[split] < queue.end

    def take(self, split: int) -> list[Span]:
        queue, nbytes = self._queues[self._shards[split]], 0
        spans: list[Span] = []
        while nbytes < self._budget.reply and len(spans) < MOST_SPANS and self.has(split):
            spans.append(span := queue.spans[queue.cursors[split]][0])
            queue.move(split, queue.cursors[split] + 1)
            nbytes += span.nbytes
            self.taken[split] += len(span.rows)
        return spans

    def drop(self, split: int) -> None:
        shard = self._shards.pop(split)
        self._queues[shard].drop(split)
        if not self._queues[shard].cursors:
            del self._queues[shard]
        if not self._queues:
            self._blocks.clear()


class LaneQueues:
    """One queue of the whole stream, of which a split is sent only the spans that hold its rows.

    Finding such a span is a binary search, so the work for one split does not grow with the number
    of splits.

    Attributes:
        taken: For each split, the row of the stream up to which it has been sent what it needs.
    """

    def __init__(
        self, blocks: DealtBlocks, shards: Mapping[int, int], budget: Budget, lanes: Lanes
    ) -> None:
        self._blocks, self._shards, self._budget, self._lanes = blocks, dict(shards), budget, lanes
        self._queue, self.taken = _Queue(shards), Counter[int]()
        self._stops: list[int] = []  # The row after each span that is queued.
        self._queued = self._dealt = 0  # Rows. They differ only while padding is still to be made.
        self._padding: Iterator[Deal] = iter(())

    @property
    def backlog(self) -> dict[int, int]:
        """The bytes of the stream that are held for each split."""
        return {split: self._queue.backlog(split) for split in self._shards}

    @property
    def largest_backlog(self) -> int:
        return self._queue.nbytes

    def add(self, blocks: Iterable[Block], last: bool) -> bool:
        """Deal `blocks`, and say if that was the end of the epoch's rows."""
        deals, last = self._blocks.deal(blocks, last)
        dealer = self._blocks.dealer
        self._dealt = dealer.level - dealer.first_level
        if last:
            self._padding = dealer.padding(0)
        if deals:  # They follow each other. As one deal, they give one span for each block.
            self._enqueue(Deal(0, range(deals[0].rows.start, deals[-1].rows.stop)))
            self._blocks.forget_released()
        return last

    def _enqueue(self, deal: Deal) -> None:
        del self._stops[: len(self._stops) - len(self._queue.spans)]
        for span, block in self._blocks.spans(deal):
            span = replace(span, place=self._queued, dealt=self._dealt)
            cutouts = cutouts_of(span, block, self._lanes) if self._budget.has_network else None
            self._queue.add(span, cutouts)
            self._queued += len(span.rows)
            self._stops.append(self._queued)

    def has(self, split: int) -> bool:
        next_row = self._lanes.finder(self._shards[split], self._dealt)
        return next_row(self.taken[split]) < self._dealt

    def _span_at(self, row: int) -> int:
        return self._queue.end - len(self._stops) + bisect_right(self._stops, row)

    def take(self, split: int) -> list[Span]:
        """Spans up to the budget for the split's own rows, and up to that for whole blocks."""
        queue, budget, shard = self._queue, self._budget, self._shards[split]
        next_row, dealt = self._lanes.finder(shard, self._dealt), self._dealt
        reach = queue.bytes_before[queue.cursors[split]] + budget.reply * self._lanes.layout.shards
        row, spans, fetched = next_row(self.taken[split]), list[Span](), 0
        while row < dealt and len(spans) < MOST_SPANS and fetched < budget.fetch:
            while row >= self._queued:
                self._enqueue(next(self._padding))
            number = self._span_at(row)
            if spans and queue.bytes_before[number] >= reach:
                break
            span, cutouts = queue.spans[number]
            span = cutouts[shard] if cutouts else span
            spans.append(span)
            fetched += span.block_bytes
            row = next_row(span.place + len(span.rows))
        self.taken[split] = row
        queue.move(split, self._span_at(row))
        return spans

    def drop(self, split: int) -> None:
        del self._shards[split]
        self._queue.drop(split)
        if not self._shards:
            self._blocks.clear()


class SharedQueue:
    """First come, first served: one block for each request, from the split's node if possible."""

    largest_backlog = 0

    def __init__(self, nodes: Sequence[str]) -> None:
        self._nodes = nodes
        self.backlog: dict[int, int] = {}
        self.taken = Counter[int]()
        self._blocks: dict[str | None, deque[Block]] = defaultdict(deque)

    def add(self, blocks: Iterable[Block], last: bool) -> bool:
        for block in blocks:
            self._blocks[block.node].append(block)
        return last

    def has(self, split: int) -> bool:
        return bool(self._blocks)

    def take(self, split: int) -> list[Span]:
        if not self._blocks:
            return []
        node = self._nodes[split] if self._nodes else None
        if node not in self._blocks:
            node = next(iter(self._blocks))
        block = self._blocks[node].popleft()
        if not self._blocks[node]:
            del self._blocks[node]
        self.taken[split] += block.rows
        return [Span(block.ref, block.rows, block.nbytes, range(block.rows))]

    def drop(self, split: int) -> None:
        pass  # Nothing is held for one split alone.
