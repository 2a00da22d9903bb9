"""Where blocks wait for their splits. A block stays alive while something here names it."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ..._common.runs import nth_share
from ..._ray import Block
from ..budget import MOST_SPANS, Budget
from ..dealing.dealer import Deal, Dealer
from ..messages import Span

_MOST_LEAD = 16  # Blocks by which locality may put a shard ahead of the others.


class _Queue:
    """The spans of one shard. Each of its splits has a cursor, and a span goes when all pass."""

    def __init__(self, splits: Iterable[int]) -> None:
        self.cursors = dict.fromkeys(splits, 0)
        self._at = Counter(self.cursors.values())  # How many cursors lie at each span.
        self._spans: dict[int, Span] = {}
        self._bytes_before = {0: 0}
        self._first = self.end = 0

    def add(self, spans: Iterable[Span]) -> None:
        for span in spans:
            self._spans[self.end] = span
            self._bytes_before[self.end + 1] = self._bytes_before[self.end] + span.nbytes
            self.end += 1

    def backlog(self, split: int) -> int:
        return self._bytes_before[self.end] - self._bytes_before[self.cursors[split]]

    def pop(self, split: int) -> Span:
        at = self.cursors[split]
        span, self.cursors[split] = self._spans[at], at + 1
        self._at[at + 1] += 1
        self._leave(at)
        return span

    def drop(self, split: int) -> None:
        self._leave(self.cursors.pop(split))

    def _leave(self, at: int) -> None:
        self._at[at] -= 1
        while self._first < self.end and not self._at[self._first]:
            del self._spans[self._first], self._bytes_before[self._first], self._at[self._first]
            self._first += 1


class EqualQueues:
    """A queue of spans for each shard, filled by the dealing rule."""

    def __init__(
        self, dealer: Dealer, shards: Mapping[int, int], budget: Budget, cuts_per_block: int
    ) -> None:
        """`shards` has the dealer's shard of each split."""
        self._dealer, self._budget, self._cuts = dealer, budget, cuts_per_block
        self._shards, by_shard = dict(shards), defaultdict(list)
        for split, shard in shards.items():
            by_shard[shard].append(split)
        self._queues = {shard: _Queue(splits) for shard, splits in by_shard.items()}
        self._has_replicas = len(by_shard) < len(shards)
        self._padding: dict[int, Iterator[Deal]] = {}
        self._held: list[tuple[int, Block]] = []  # (first row, block) for rows not yet released.

    @property
    def backlog(self) -> dict[int, int]:
        """The queued bytes of each split."""
        return {split: self._queues[shard].backlog(split) for split, shard in self._shards.items()}

    def add(self, blocks: Iterable[Block], last: bool) -> bool:
        """Deal `blocks`, and say if that was the end of the epoch's rows."""
        dealer, cuts = self._dealer, self._cuts
        deals: list[Deal] = []
        for block in blocks:
            self._held.append((dealer.seen, block))
            for cut in range(cuts):
                start, stop = nth_share(block.rows, cut, cuts)
                deals += dealer.add(stop - start, block.node, self._slack(block))
            if dealer.full:
                break
        if last := last or dealer.full:
            deals += dealer.even_out()
            self._padding = {shard: dealer.padding(shard) for shard in self._queues}
        for deal in (deal for deal in deals if deal.shard in self._queues):
            self._queues[deal.shard].add(self._spans(deal))
        if deals or last or dealer.seen <= dealer.start.frontier:
            needed = {place for rows in dealer.held() for place in self._places(rows)}
            self._held = [self._held[place] for place in sorted(needed)]
        return last

    def has(self, split: int) -> bool:
        """Repeats are made only as they are read, since `rows_per_split` can ask for any number."""
        shard = self._shards[split]
        queue, padding = self._queues[shard], self._padding.get(shard)
        if queue.cursors[split] == queue.end and padding and (deal := next(padding, None)):
            queue.add(self._spans(deal))
        return queue.cursors[split] < queue.end

    def take(self, split: int) -> list[Span]:
        queue, nbytes = self._queues[self._shards[split]], 0
        spans: list[Span] = []
        while nbytes < self._budget.reply and len(spans) < MOST_SPANS and self.has(split):
            spans.append(queue.pop(split))
            nbytes += spans[-1].nbytes
        return spans

    def drop(self, split: int) -> None:
        shard = self._shards.pop(split)
        self._queues[shard].drop(split)
        if not self._queues[shard].cursors:
            del self._queues[shard]
        if not self._queues:
            self._held.clear()

    def _slack(self, block: Block) -> float:
        blocks = self._budget.lead / max(1, block.nbytes)
        return blocks if math.isinf(blocks) else min(blocks, _MOST_LEAD) * block.rows

    def _places(self, rows: range) -> range:
        """The places in `_held` of the blocks that `rows` may touch."""
        first = bisect_right(self._held, rows[0], key=lambda entry: entry[0] + entry[1].rows)
        return range(first, bisect_right(self._held, rows[-1], key=lambda entry: entry[0]))

    def _spans(self, deal: Deal) -> Iterator[Span]:
        rest, step = deal.rows, deal.rows.step
        for place in self._places(rest):
            offset, block = self._held[place]
            if rows := range(rest.start - offset, min(rest.stop - offset, block.rows), step):
                nbytes = block.nbytes * min(len(rows) * step, block.rows) // block.rows
                shared = len(rows) < block.rows or self._has_replicas
                shared &= self._budget.losable and block.is_in_store
                ref = block.ref_to_send()
                yield Span(ref, block.rows, rows, deal.padding, nbytes, shared, block.is_small)
                rest = rest[len(rows) :]


class SharedQueue:
    """First come, first served: one block for each request, from the split's node if possible."""

    def __init__(self, nodes: Sequence[str]) -> None:
        self._nodes = nodes
        self.backlog: dict[int, int] = {}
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
        ref, rows = block.ref_to_send(), range(block.rows)
        return [Span(ref, block.rows, rows, False, block.nbytes, small=block.is_small)]

    def drop(self, split: int) -> None:
        pass  # Nothing is held for one split alone.
